"""Triton kernels, for work on the tensor cores. Importing one fixes whether Triton compiles it or interprets it."""
