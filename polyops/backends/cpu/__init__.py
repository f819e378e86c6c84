"""The CPU backend: numba kernels on explicit vectors."""
