"""Read and write files, with one module for each format."""
