"""The launchers of mat-vec and the other CUDA C kernels that read matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernels_cuda import layout, tuning
from kernels_cuda.launches import Argument, RawKernel, RawLaunch, across, flat, repeating
from kernels_cuda.layout import SLICE, TILE_ROWS, Recipe

PLACES = ("FIRST", "SECOND", "THIRD")
"""The macros that name the formats of fused matmuls."""

_RECORD_BYTES = 48
_MAX_PANEL_BYTES = 43 << 10  # of the 48 KiB that a kernel may declare
_MIN_THREADS = 64
_WIDEST_BLOCK = 256  # columns
_TILE = 64


class Matrix(NamedTuple):
    """A repacked matrix, or a stack of experts, in device memory."""

    tiles: torch.Tensor
    recipe: Recipe
    rows: int  # of one expert, in a stack of them
    columns: int

    @property
    def blocks(self) -> int:
        return layout.block_count(self.recipe, self.columns)

    @property
    def stored_rows(self) -> int:
        """The rows of all experts, with the padding of each one's last tile."""
        return len(self.tiles) // (self.blocks * layout.block_bytes(self.recipe))


class Matmul(NamedTuple):
    """One of the matmuls of a fused launch."""

    output: torch.Tensor
    matrix: Matrix
    addend: torch.Tensor | None = None


class Norm(NamedTuple):
    """An RMS norm of the activations."""

    weight: torch.Tensor
    epsilon: float


class Gate(NamedTuple):
    """An element-wise op that joins two matmuls, which then have the same output."""

    op: str
    first_option: float = 0.0
    second_option: float = 0.0


def get_rows(output: torch.Tensor, length: torch.Tensor, matrix: Matrix, indexes: torch.Tensor) -> RawLaunch:
    """Return the launch that dequantizes some rows of a repacked matrix."""
    arguments = output, matrix.tiles, indexes, length, indexes[0].numel(), matrix.columns, matrix.blocks
    return across(RawKernel("get_rows", recipe=matrix.recipe), indexes.numel(), matrix.blocks, *arguments)


def plain_matmul(output: torch.Tensor, matrix: Matrix, vectors: torch.Tensor) -> RawLaunch:
    """Return the launch that multiplies each stored row by `[columns, count]` vectors.

    It gives `count` sums, and then the row's sum of squares.
    """
    kernel = RawKernel("plain_matmul", (("VECTORS", vectors.numel() // matrix.columns),), matrix.recipe)
    arguments = output, matrix.tiles, vectors, matrix.stored_rows, matrix.columns, matrix.blocks
    return flat(kernel, matrix.stored_rows, *arguments)


def mat_vec(
    target: tuning.Target,
    matmuls: Sequence[Matmul],
    length: torch.Tensor,
    x: torch.Tensor,
    *,
    norm: Norm | None = None,
    gate: Gate | None = None,
    ids: torch.Tensor | None = None,
) -> RawLaunch:
    """Return the launch of up to three matmuls of the float32 activations `x`."""
    output, first, _ = matmuls[0]
    places = padded(matmuls)
    pairs, used = math.prod(output.shape[:-1]), 0 if ids is None else ids.shape[1]
    turns = sum(-(-place.matrix.rows // TILE_ROWS) for place in (places[:1] if gate else places))
    use = _narrowed(_settings(target, first.recipe), first.blocks, turns * max(used, 1))

    recipes = [place.matrix.recipe for place in places]
    defines: dict[str, str | int] = {"GATE": gate.op} if gate else {}
    for name, recipe in zip(PLACES, recipes, strict=True):
        defines[name] = f"{recipe.name},{_settings(target, recipe)['in_flight']}"
    panel_columns = _panel_columns(recipes, first.columns, use["threads"])
    defines |= {"THREADS": use["threads"], "PANEL_COLUMNS": panel_columns, "WIDE": int(first.columns > panel_columns)}
    defines |= {"RAGGED": int(first.columns % SLICE != 0), "PREFETCHED": use["prefetched"]}
    kernel = RawKernel("mat_vec", tuple(defines.items()), recipes[0], tuple(recipes[1:]))

    arguments = matmul_arguments(matmuls)
    arguments += x, length, first.columns, *((norm.weight, 1, norm.epsilon) if norm else (x, 0, 0.0))
    arguments += length if ids is None else ids, used, pairs // math.prod(x.shape[:-1]), *(gate or Gate(""))[1:]

    # One token fills the chip. Its blocks take equal numbers of turns, so that none is left to finish alone.
    turns_each = -(-turns * max(used, 1) // use["blocks"])
    return RawLaunch(kernel, (pairs, -(-turns // turns_each)), use["threads"], tuple(arguments))


def padded(matmuls: Sequence[Matmul]) -> list[Matmul]:
    """Return a matmul for each of a kernel's `PLACES`. An absent one has no rows."""
    output, first, _ = matmuls[0]
    return [*matmuls, *[Matmul(output, first._replace(rows=0))] * (len(PLACES) - len(matmuls))]


def matmul_arguments(matmuls: Sequence[Matmul]) -> list[Argument]:
    """Return the first arguments of a kernel for fused matmuls: each one's output, matrix, rows, addend and period."""
    return [
        argument
        for output, matrix, addend in padded(matmuls)
        for argument in (output, matrix.tiles, matrix.rows, *repeating(addend, output))
    ]


def _settings(target: tuning.Target, recipe: Recipe) -> tuning.Settings:
    use = target.choose("mat_vec", block_bytes=layout.block_bytes(recipe), slices=len(recipe.values))
    return {**use, "blocks": use["blocks_per_sm"] * target.multiprocessors}


def _narrowed(use: tuning.Settings, row_blocks: int, turns: int) -> tuning.Settings:
    """Return settings with more and smaller blocks if rows are so short, as an expert's, that threads would idle."""
    threads, blocks = use["threads"], use["blocks"]
    while threads > _MIN_THREADS and 2 * row_blocks <= threads // TILE_ROWS * use["in_flight"] and turns > blocks:
        threads, blocks = threads // 2, 2 * blocks
    return {**use, "threads": threads, "blocks": blocks}


def _panel_columns(recipes: Sequence[Recipe], columns: int, threads: int) -> int:
    """Return how many activations shared memory holds at once. No more than are needed, since the rest of it is L1."""
    slice_bytes = sum({_RECORD_BYTES if recipe.codes else 4 * SLICE for recipe in recipes})
    limit = _MAX_PANEL_BYTES // slice_bytes * SLICE // _WIDEST_BLOCK * _WIDEST_BLOCK
    step = SLICE * threads  # panels come in few sizes, so that most shapes share a kernel
    return min(limit, -(-columns // step) * step)


def batched_product(
    output: torch.Tensor, length: torch.Tensor, matrices: torch.Tensor, x: torch.Tensor, choices: torch.Tensor
) -> RawLaunch:
    """Return the launch of a batched matmul of plain float32 tensors."""
    batches, tokens, rows = output.shape
    arguments = output, matrices, x, choices, length, tokens, rows, x.shape[-1]
    return RawLaunch(RawKernel("batched_product"), (batches * -(-tokens // _TILE) * -(-rows // _TILE),), 256, arguments)


def solve_tri(output: torch.Tensor, length: torch.Tensor, triangles: torch.Tensor, right: torch.Tensor) -> RawLaunch:
    """Return the launch that solves lower triangular systems, with a warp for each column."""
    systems, size, columns = right.shape
    return RawLaunch(
        RawKernel("solve_tri"), (systems * columns,), 32, (output, triangles, right, length, size, columns)
    )
