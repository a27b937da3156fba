"""Launches of matrix products on the tensor cores, and of the kernels that prepare their activations."""

import math

import torch

from kernels_cuda import layout, tuning
from kernels_cuda.launches import RawKernel, RawLaunch, TritonKernel, TritonLaunch
from kernels_cuda.layout import SLICE, Recipe
from kernels_cuda.matrix import Matrix
from kernels_cuda.rows import repeating, whole_warps

_SCALE_HALVES = 64  # room for a token's scale after its halves, which keeps the rows on cache lines


def halves_width(recipe: Recipe, columns: int) -> int:
    """The halves that `stage_halves` writes for a token."""
    return -(-layout.block_count(recipe, columns) // 4) * 4 * SLICE * len(recipe.values) + _SCALE_HALVES


def stage_halves(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, *, slices: int) -> RawLaunch:
    inner, columns, stride = math.prod(x.shape[1:-1]), x.shape[-1], output.shape[-1]
    arguments = output, x, length, inner, columns, stride - _SCALE_HALVES, stride, slices
    return RawLaunch(RawKernel("stage_halves"), (len(x) * inner,), whole_warps(-(-columns // 8)), arguments)


def route_shape(pairs: int, experts: int) -> tuple[int, int]:
    """Of what `route` writes. A tile has room for an expert's fair share, and each expert may leave one part full."""
    capacity = min(128, max(16, 1 << (pairs // experts).bit_length()))
    return pairs // capacity + min(experts, pairs), 1 + capacity


def route(output: torch.Tensor, length: torch.Tensor, ids: torch.Tensor, *, experts: int) -> RawLaunch:
    arguments = output, ids, length, ids.shape[1], experts, len(output), output.shape[1] - 1
    return RawLaunch(RawKernel("route", (("MAX_EXPERTS", tuning.MAX_EXPERTS),)), (1,), 1024, arguments)


def mmq(
    chip: int,
    table: torch.Tensor,
    output: torch.Tensor,
    length: torch.Tensor,
    matrix: Matrix,
    x: torch.Tensor,
    *,
    residual: torch.Tensor | None = None,
    route: torch.Tensor | None = None,
) -> TritonLaunch:
    """`x` is what `stage_halves` gave, and `table` is what the format gathers from, as int32."""
    block_bytes, slices = layout.block_bytes(matrix.recipe), len(matrix.recipe.values)
    tokens = len(output) if route is None else route.shape[1] - 1
    facts = {"tokens": tokens, "slices": slices, "slice_bytes": block_bytes // slices, "routed": route is not None}
    tile = tuning.choose(chip, "mmq", **facts)
    sizes = ("BLOCK_BYTES", block_bytes), ("SLICES", slices), ("ROWS", tile["rows"]), ("TOKENS", tile["tokens"])
    schedule = (length, 1) if route is None else (route, output.shape[1] // x.shape[1])
    operands = matrix.tiles, table, x, *schedule, matrix.rows, matrix.blocks, x.shape[-1]
    grid = -(-len(output) // tile["tokens"]) if route is None else len(route), -(-matrix.rows // tile["rows"])
    kernel = TritonKernel(
        "mmq", (*sizes, ("ROUTED", int(route is not None))), tile["warps"], tile["stages"], matrix.recipe
    )
    return TritonLaunch(kernel, grid, (output, *repeating(residual, output), *operands))
