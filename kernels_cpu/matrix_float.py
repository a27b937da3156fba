"""Kernels for matrices in a float format. A tile is `[columns, 16 rows]`."""

from typing import Any

from kernels_cpu.decoder import column_decoder
from kernels_cpu.matrix import AHEAD, panel_kernel, panel_multiplier, streaming_kernel
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, copy_bytes, inline, prefetch, share
from kernels_cpu.row_major import block_reader
from kernels_cpu.sizes import LANES, SLICE, WINDOW, Recipe
from kernels_cpu.target import current_target


@inline
def _width(columns: int) -> int:
    return columns


def mat_vec(recipe: Recipe, is_tiled: bool, streams: int) -> Any:
    """Return the matmul kernel for one token, which widens the weights as they stream past."""
    decode, column_bytes = column_decoder(recipe), LANES * recipe.cells[0][1]

    @inline
    def tile_products(totals: Pointer, starts: Pointer, values: Pointer, apart: int, columns: int) -> None:
        for column in range(columns):
            for stream in range(streams):
                here = starts[stream] + column * column_bytes
                if AHEAD:
                    prefetch(here + AHEAD)
                totals[stream] += decode(here) * values[column]

    read, width = block_reader(recipe, is_tiled=False), recipe.cells[0][1]
    in_block = WINDOW // width

    @inline
    def row_products(totals: Pointer, starts: Pointer, values: Pointer, apart: int, columns: int) -> None:
        for first in range(0, columns, in_block):
            for stream in range(streams):
                for line in range(0, LANES * WINDOW, 64):  # of the next tile
                    prefetch(starts[stream] + (columns + first) * column_bytes + line)
                block = read(starts[stream], first // in_block, columns * width)
                for column in range(in_block):
                    if first + column < columns:
                        totals[stream] += decode(block + column * column_bytes) * values[first + column]

    return streaming_kernel(tile_products if is_tiled else row_products, streams, SLICE * column_bytes, _width)


def panel_product(tokens: int) -> Any:
    """Return the inner loop of `matrix.panel_multiplier` for a float32 panel and so many tokens."""

    @inline
    def add(totals: Pointer, panel: Pointer, rows: Pointer, index: int, columns: int) -> None:
        for column in range(index * SLICE, min(columns, (index + 1) * SLICE)):
            weights = load(as_floats(panel) + column * LANES, LANES)
            for token in range(tokens):
                totals[token] += weights * rows[token][column]

    return add


def mat_mat(recipe: Recipe, is_tiled: bool) -> Any:
    """Return the matmul kernel for several tokens, which widens each tile once."""
    decode, column_bytes = column_decoder(recipe), LANES * recipe.cells[0][1]

    @inline
    def unpack(panel: Pointer, weights: Pointer, columns: int) -> None:
        for column in range(columns):
            store(as_floats(panel) + column * LANES, decode(weights + column * column_bytes), LANES)

    read, width = block_reader(recipe, is_tiled=False), recipe.cells[0][1]
    in_block = WINDOW // width

    @inline
    def unpack_rows(panel: Pointer, weights: Pointer, columns: int) -> None:
        for first in range(0, columns, in_block):
            block = read(weights, first // in_block, columns * width)
            unpack(panel + first * 4 * LANES, block, min(in_block, columns - first))

    multiply = panel_multiplier(panel_product, current_target().spare_vectors)
    return panel_kernel(unpack if is_tiled else unpack_rows, multiply, SLICE * column_bytes, _width)


def get_rows(recipe: Recipe, is_tiled: bool) -> Any:
    """Return the kernel that reads some rows of a matrix as float32."""
    decode, column_bytes = column_decoder(recipe), LANES * recipe.cells[0][1]

    @inline
    def kernel(
        task: Task, output: Pointer, matrix: Pointer, indexes: Pointer, length: Pointer, inner: int, columns: int
    ) -> None:
        lanes = as_floats(task.scratch)
        for row in share(task, length[0] * inner):
            tile, lane = indexes[row] // LANES, indexes[row] % LANES
            for column in range(columns):
                store(lanes, decode(matrix + (tile * columns + column) * column_bytes), LANES)
                output[row * columns + column] = lanes[lane]

    width = recipe.cells[0][1]

    @inline
    def row_major(
        task: Task, output: Pointer, matrix: Pointer, indexes: Pointer, length: Pointer, inner: int, columns: int
    ) -> None:
        for row in share(task, length[0] * inner):
            for column in range(0, columns, LANES):
                left = columns - column
                copy_bytes(task.scratch, matrix + (indexes[row] * columns + column) * width, min(left, LANES) * width)
                store(output + row * columns + column, decode(task.scratch), left)

    return kernel if is_tiled else row_major
