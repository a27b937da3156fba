"""The launchers of the kernels that bring tokens and experts together."""

from typing import NamedTuple

import torch

from kernels_cuda import tuning
from kernels_cuda.launches import RawKernel, RawLaunch, across, repeating

_REPACKING_THREADS = 256


class TileOrder(NamedTuple):
    """Where the bytes of a tile lie in the same 16 rows as the host has them."""

    offsets: torch.Tensor  # of each unit, or -1 for padding
    unit: int  # the bytes that move together: 1, 2 or 4
    host_tile_bytes: int


def select_experts(
    output: torch.Tensor,
    length: torch.Tensor,
    scores: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    is_sigmoid: bool,
    groups: int,
    used_groups: int,
) -> RawLaunch:
    """Return the launch that chooses each token's experts."""
    (tokens, experts), used = scores.shape, output.shape[1]
    arguments = output, scores, *repeating(bias, scores), length, experts, used, int(is_sigmoid), groups, used_groups
    return RawLaunch(RawKernel("select_experts", (("EACH", -(-experts // 32)),)), (tokens,), 32, arguments)


def mix_experts(
    output: torch.Tensor,
    length: torch.Tensor,
    results: torch.Tensor,
    scores: torch.Tensor,
    ids: torch.Tensor,
    addend: torch.Tensor | None = None,
    *,
    gating: str,
    normalizes: bool,
    scale: float,
) -> RawLaunch:
    """Return the launch that sums each token's experts, and adds any addend."""
    tokens, used, width = results.shape
    flags = {"SOFTMAX": gating == "softmax", "SIGMOID": gating == "sigmoid", "NORMALIZES": normalizes}
    kernel = RawKernel("mix_experts", tuple((name, int(flag)) for name, flag in flags.items()))
    arguments = output, results, scores, ids, *repeating(addend, scores), length, scores.shape[1], used, width, scale
    return across(kernel, tokens, width, *arguments)


def route(output: torch.Tensor, length: torch.Tensor, ids: torch.Tensor, *, experts: int) -> RawLaunch:
    """Return the launch that sorts the pairs of a token and an expert into mmq's tiles."""
    arguments = output, ids, length, ids.shape[1], experts, len(output), output.shape[1] - 1
    return RawLaunch(RawKernel("route", (("MAX_EXPERTS", tuning.MAX_EXPERTS),)), (1,), 1024, arguments)


def merge_experts(
    output: torch.Tensor, length: torch.Tensor, hits: torch.Tensor, places: torch.Tensor, misses: torch.Tensor
) -> RawLaunch:
    """Return the launch that merges the GPU's results for cached experts with the CPU's for the others."""
    tokens, used, width = output.shape
    return across(RawKernel("merge_experts"), tokens * used, width, output, hits, places, misses, length, used, width)


def repack_experts(
    target: torch.Tensor,
    length: torch.Tensor,
    moves: torch.Tensor,
    arrived: torch.Tensor,
    cached: torch.Tensor,
    order: TileOrder,
) -> RawLaunch:
    """Return the launch that fills places of `target` from uploaded or cached experts, which are their rows."""
    tile_words = len(order.offsets) * order.unit // 4
    arguments = target, arrived, cached, order.offsets, moves, length
    sizes = order.unit, tile_words, order.host_tile_bytes, arrived.shape[1]
    grid = target.shape[1] // tile_words, len(moves)
    return RawLaunch(RawKernel("repack_experts"), grid, _REPACKING_THREADS, (*arguments, *sizes))
