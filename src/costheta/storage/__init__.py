"""Directories of memory-mapped files that are modified by atomic commits."""
