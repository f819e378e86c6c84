"""The CUDA backends: numba.cuda kernels, and cuDNN."""
