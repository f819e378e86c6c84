"""Runs kernels from inside an XLA executable, with no Python."""
