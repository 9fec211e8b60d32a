"""Blocks of memory, on a CUDA device or on the host."""
