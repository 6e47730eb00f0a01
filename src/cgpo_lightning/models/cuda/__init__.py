"""Triton kernels for decoding on a GPU."""
