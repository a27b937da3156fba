"""CPU kernels, written in numba over a small SIMD vocabulary, and the thread team that runs them.

`team`, `library`, `compiler_pool`, `sizes` and `target` are the face of the package and do not import numba. The rest
is imported only when a kernel is missing from the cache.
"""
