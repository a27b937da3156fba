"""A GPU on the CPU, strict enough that what would fail on a real one fails here. It is for tests, and slow."""

from kernels_cuda.simulator.device import SimulatedGpu

__all__ = ["SimulatedGpu"]
