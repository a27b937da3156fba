"""The launchers of the kernels that reduce, sort, rotate, move or dequantize rows."""

import math
from collections.abc import Sequence

import torch

from kernels_cuda import layout
from kernels_cuda.launches import (
    C_TYPES,
    Argument,
    RawKernel,
    RawLaunch,
    across,
    element_types,
    flat,
    repeating,
    whole_warps,
)

_MAX_THREADS_IN_A_ROW = 1 << 20


def by_row(
    kernel: RawKernel, length: torch.Tensor, tensors: Sequence[Argument], x: torch.Tensor, *more: float
) -> RawLaunch:
    """Return a launch with one block for each row of `x`."""
    inner, width = math.prod(x.shape[1:-1]), x.shape[-1]
    return RawLaunch(kernel, (len(x) * inner,), whole_warps(-(-width // 4)), (*tensors, length, inner, width, *more))


def soft_max(
    output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, mask: torch.Tensor | None = None, *, scale: float
) -> RawLaunch:
    """Return the launch of a softmax of each row, whose mask's rows repeat."""
    return by_row(RawKernel("soft_max"), length, (output, x, *repeating(mask, x)), x, scale)


def hadamard(
    output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, signs: torch.Tensor, *, block_size: int
) -> RawLaunch:
    """Return the launch of a Walsh-Hadamard transform, with a thread for every four values."""
    threads = whole_warps(block_size // 4)
    kernel = RawKernel("hadamard", (("BLOCK_SIZE", block_size), ("THREADS", threads)))
    arguments = output, x, signs, length, math.prod(x.shape[1:-1]), x.shape[-1]
    return RawLaunch(kernel, (x.numel() // block_size,), threads, arguments)


def relative_bias(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, *others: torch.Tensor) -> RawLaunch:
    """Return the launch that computes attention's bias by distance."""
    (tokens, heads, size), width = x.shape, output.shape[-1]
    return across(RawKernel("relative_bias"), tokens * heads, width, output, x, *others, length, heads, size, width)


def depth_attention(
    output: torch.Tensor,
    length: torch.Tensor,
    x: torch.Tensor,
    blocks: torch.Tensor,
    query: torch.Tensor,
    *,
    epsilon: float,
) -> RawLaunch:
    """Return the launch of attention over each token's own earlier states."""
    return by_row(RawKernel("depth_attention"), length, (output, x, blocks, query), x, blocks.shape[1], epsilon)


def mix_streams(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, gates: torch.Tensor) -> RawLaunch:
    """Return the launch of the gated mean of each token's residual streams."""
    tokens, streams, width = x.shape
    return across(RawKernel("mix_streams"), tokens, width, output, x, gates, length, streams, width)


def add_to_streams(
    output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, y: torch.Tensor, gates: torch.Tensor
) -> RawLaunch:
    """Return the launch that adds a branch's result to each residual stream, through a gate."""
    tokens, streams, width = x.shape
    return across(RawKernel("add_to_streams"), tokens * streams, width, output, x, y, gates, length, streams, width)


def reduce(
    largest: bool, output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, *, factor: float = 1.0
) -> RawLaunch:
    """Return the launch that finds each row's `largest` value, or else its sum times `factor`."""
    kernel = RawKernel("reduce_rows", (("TARGET", C_TYPES[output.dtype]), ("LARGEST", int(largest))))
    return by_row(kernel, length, (output, x), x, factor)


def sort(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, *, descending: bool) -> RawLaunch:
    """Return the launch of an argsort or a top-k. An output that is narrower than `x` takes the largest values."""
    if output.shape == x.shape:
        return by_row(RawKernel("sort"), length, (output, x), x, -1 if descending else 1)
    return by_row(RawKernel("select_best"), length, (output, x), x, output.shape[-1])


def rope_table(
    table: torch.Tensor, length: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, *, magnitude: float
) -> RawLaunch:
    """Return the launch that computes each token's cosines and sines."""
    tokens, _, pairs = table.shape
    arguments = table, positions, frequencies, length, pairs, magnitude, positions.ndim - 1
    return across(RawKernel("rope_table"), tokens, pairs, *arguments)


def rotate(
    output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, table: torch.Tensor, *, neox: bool
) -> RawLaunch:
    """Return the launch that applies RoPE from a `rope_table`."""
    tokens, heads, size = x.shape
    arguments = output, x, table, table.shape[-1], length, heads, size, int(neox)
    return across(RawKernel("rotate"), tokens, heads * -(-size // 2), *arguments)


def copy_rows(
    target: torch.Tensor,
    length: torch.Tensor,
    source: torch.Tensor,
    indexes: torch.Tensor,
    addressing: tuple[int, int, int],
    *,
    scatters: bool,
) -> RawLaunch:
    """Return the launch of a gather or a scatter.

    The indexes pick the source's rows, or with `scatters` the target's.
    """
    kernel = RawKernel("copy_rows", (*element_types(target, source), ("SCATTERS", int(scatters))))
    width = (source if scatters else target).numel() // indexes.numel()
    return across(
        kernel, indexes.numel(), min(width, _MAX_THREADS_IN_A_ROW), target, source, indexes, length, *addressing, width
    )


def decode(recipe: layout.Recipe, output: torch.Tensor, length: torch.Tensor, source: torch.Tensor) -> RawLaunch:
    """Return the launch that dequantizes a tensor that is not repacked."""
    count = source.numel() // layout.block_bytes(recipe) if recipe.codes else source.numel()
    return flat(RawKernel("decode", recipe=recipe), count, output, source, length, count // len(output))
