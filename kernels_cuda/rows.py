"""Launches of the kernels that work on one row at a time.

Here and in the other launchers, `length` is one int32 on the device: how many leading entries are in use.
"""

import math

import torch

from kernels_cuda.launches import C_TYPES, RawKernel, RawLaunch

_THREADS = 256


def across(kernel: RawKernel, rows: int, width: int, *arguments: torch.Tensor | int) -> RawLaunch:
    """One thread for each of `width` things in each row."""
    threads = min(_THREADS, whole_warps(width))
    return RawLaunch(kernel, (rows, -(-width // threads)), threads, arguments)


def whole_warps(threads: int) -> int:
    return min(1024, -(-threads // 32) * 32)


def repeating(other: torch.Tensor | None, stand_in: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A second operand and its number of rows. Zero rows mean that there is none, and that the pointer is not used."""
    return (stand_in, 0) if other is None else (other, math.prod(other.shape[:-1]))


def elementwise(op: str, output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, other: torch.Tensor) -> RawLaunch:
    inner, width = math.prod(x.shape[1:-1]), x.shape[-1]
    kernel = RawKernel("elementwise", (("COMBINE", op),))
    return across(kernel, len(x) * inner, width, output, x, *repeating(other, x), length, inner, width)


def reduction(
    name: str,
    output: torch.Tensor,
    length: torch.Tensor,
    x: torch.Tensor,
    other: torch.Tensor | None = None,
    **factor: float,
) -> RawLaunch:
    """`rms_norm` with its epsilon, or `soft_max` with its scale."""
    inner, width = math.prod(x.shape[1:-1]), x.shape[-1]
    (number,) = factor.values()
    arguments = output, x, *repeating(other, x), length, inner, width, number
    return RawLaunch(RawKernel(name), (len(x) * inner,), whole_warps(-(-width // 4)), arguments)


def copy(
    target: torch.Tensor,
    length: torch.Tensor,
    source: torch.Tensor,
    indexes: torch.Tensor | None = None,
    *,
    scatters: bool = False,
) -> RawLaunch:
    """The indexes pick the source's rows, or with `scatters` the target's."""
    types = ("TARGET", C_TYPES[target.dtype]), ("SOURCE", C_TYPES[source.dtype])
    kernel = RawKernel(
        "copy_rows", (*types, ("GATHERS", int(indexes is not None and not scatters)), ("SCATTERS", int(scatters)))
    )
    rows, width = len(source if scatters else target), math.prod(source.shape[1:])
    return across(kernel, rows, width, target, source, length if indexes is None else indexes, length, width)


def rope_table(
    table: torch.Tensor, length: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor
) -> RawLaunch:
    tokens, _, pairs = table.shape
    return across(RawKernel("rope_table"), tokens, pairs, table, positions, frequencies, length, pairs)


def rotate(
    output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, table: torch.Tensor, *, neox: bool
) -> RawLaunch:
    tokens, heads, size = x.shape
    arguments = output, x, table, table.shape[-1], length, heads, size, int(neox)
    return across(RawKernel("rotate"), tokens, heads * -(-size // 2), *arguments)
