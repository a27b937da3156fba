"""The grids and arguments that many launchers share.

In every launcher, `length` is one int32 on the device: how many leading entries are in use.
"""

import math

import torch

from kernels_cuda.launches import C_TYPES, Argument, RawKernel, RawLaunch

_THREADS = 256


def across(kernel: RawKernel, rows: int, width: int, *arguments: Argument) -> RawLaunch:
    """One thread for each of `width` things in each row."""
    threads = min(_THREADS, whole_warps(width))
    return RawLaunch(kernel, (rows, -(-width // threads)), threads, arguments)


def whole_warps(threads: int) -> int:
    return min(1024, -(-threads // 32) * 32)


def repeating(other: torch.Tensor | None, stand_in: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A second operand and its number of rows. Zero rows mean that there is none, and that the pointer is not used."""
    return (stand_in, 0) if other is None else (other, math.prod(other.shape[:-1]))


def flat(kernel: RawKernel, count: int, *arguments: Argument) -> RawLaunch:
    """One thread for each of so many things."""
    return RawLaunch(kernel, (-(-count // _THREADS),), _THREADS, arguments)


def element_types(target: torch.Tensor, source: torch.Tensor) -> tuple[tuple[str, str], ...]:
    return ("TARGET", C_TYPES[target.dtype]), ("SOURCE", C_TYPES[source.dtype])
