"""The CUDA back end: the exact kernels in Triton, with their matrix products on tensor cores."""
