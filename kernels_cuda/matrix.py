"""Launches of the kernels that read a repacked matrix for one token, and of the one that prepares its activations."""

import math
from typing import NamedTuple

import torch

from kernels_cuda import layout
from kernels_cuda.launches import RawKernel, RawLaunch
from kernels_cuda.layout import SLICE, TILE_ROWS, Recipe
from kernels_cuda.rows import across, repeating

_MAT_VEC_THREADS = 256
_RECORD_BYTES = 48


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


def quantize(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor) -> RawLaunch:
    inner, columns = math.prod(x.shape[1:-1]), x.shape[-1]
    return across(RawKernel("quantize"), len(x) * inner, columns, output, x, length, inner, columns)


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
