"""The GPU data layout and scan. Importing a module here imports PyTorch and Triton."""
