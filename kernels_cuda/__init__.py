"""CUDA kernels, and the two devices that run them: a GPU, and a simulator on the CPU.

The modules at this level turn tensors into launches, which are plain data. The kernels are CUDA C in `source/` and
Triton in `tiled/`. torch owns all memory; CuPy and Triton only compile, launch and replay.
"""
