"""Launches of the kernels that read repacked matrices, and of those that prepare activations for them."""

import math
from typing import NamedTuple

import torch

from kernels_cuda import layout, tuning
from kernels_cuda.launches import RawKernel, RawLaunch, TritonKernel, TritonLaunch
from kernels_cuda.layout import SLICE, TILE_ROWS, Recipe
from kernels_cuda.rows import across, repeating, whole_warps

_MAT_VEC_THREADS = 256
_RECORD_BYTES = 48
_SCALE_HALVES = 64  # room for a token's scale after its halves, which keeps the rows on cache lines


class Matrix(NamedTuple):
    tiles: torch.Tensor
    recipe: Recipe
    rows: int  # of one expert, in a stack of them
    columns: int

    @property
    def blocks(self) -> int:
        return layout.block_count(self.recipe, self.columns)


def quantized_width(columns: int) -> int:
    """The bytes that `quantize` writes for a token."""
    return columns // SLICE * _RECORD_BYTES


def halves_width(recipe: Recipe, columns: int) -> int:
    """The halves that `stage_halves` writes for a token."""
    return -(-layout.block_count(recipe, columns) // 4) * 4 * SLICE * len(recipe.values) + _SCALE_HALVES


def quantize(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor) -> RawLaunch:
    inner, columns = math.prod(x.shape[1:-1]), x.shape[-1]
    return across(RawKernel("quantize"), len(x) * inner, columns, output, x, length, inner, columns)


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


def get_rows(output: torch.Tensor, length: torch.Tensor, matrix: Matrix, indexes: torch.Tensor) -> RawLaunch:
    arguments = output, matrix.tiles, indexes, length, matrix.columns, matrix.blocks
    return across(RawKernel("get_rows", recipe=matrix.recipe), len(output), matrix.blocks, *arguments)


def mat_vec(
    output: torch.Tensor,
    length: torch.Tensor,
    matrix: Matrix,
    x: torch.Tensor,
    *,
    residual: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
) -> RawLaunch:
    """`x` is what `quantize` gave, or for a float format the float32 activations themselves."""
    defines = ("THREADS", _MAT_VEC_THREADS), ("RAGGED", int(matrix.columns % SLICE != 0))
    operands = matrix.tiles, x.view(torch.uint8), length, matrix.rows, matrix.columns, matrix.blocks
    routing = (length, 0, 1) if ids is None else (ids, ids.shape[1], ids.shape[1] // x.shape[1])
    grid = math.prod(output.shape[:-1]), -(-matrix.rows // TILE_ROWS)
    kernel = RawKernel("mat_vec", defines, matrix.recipe)
    return RawLaunch(kernel, grid, _MAT_VEC_THREADS, (output, *repeating(residual, output), *operands, *routing))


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
    tile = tuning.mmq_tile(chip, tokens, block_bytes, slices, is_routed=route is not None)
    sizes = ("BLOCK_BYTES", block_bytes), ("SLICES", slices), ("ROWS", tile.other), ("TOKENS", tile.tokens)
    schedule = (length, 1) if route is None else (route, output.shape[1] // x.shape[1])
    operands = matrix.tiles, table, x, *schedule, matrix.rows, matrix.blocks, x.shape[-1]
    grid = -(-len(output) // tile.tokens) if route is None else len(route), -(-matrix.rows // tile.other)
    kernel = TritonKernel("mmq", (*sizes, ("ROUTED", int(route is not None))), tile.warps, tile.stages, matrix.recipe)
    return TritonLaunch(kernel, grid, (output, *repeating(residual, output), *operands))
