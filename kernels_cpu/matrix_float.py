"""Matrices in a float format. A tile is `[columns, 16 rows]`, with its columns padded to a whole slice."""

from typing import Any

from kernels_cpu.arithmetic import four_zeros, lane_products
from kernels_cpu.decoder import column_decoder
from kernels_cpu.matrix import fetch_ahead, four_inputs, members_of, tile_count, write, write_four
from kernels_cpu.memory import store
from kernels_cpu.native import Pointer, Task, as_floats, inline, share
from kernels_cpu.simd import Floats
from kernels_cpu.sizes import LANES, SLICE, Recipe


@inline
def _padded(columns: int) -> int:
    return (columns + SLICE - 1) // SLICE * SLICE


def mat_vec(recipe: Recipe) -> Any:
    decode, column_bytes = column_decoder(recipe), LANES * recipe.cells[0][1]

    @inline
    def tile_product(weights: Pointer, values: Pointer, columns: int) -> Floats:
        first, second, third, fourth = four_zeros()  # four chains hide the latency of FMA
        for column in range(0, columns - 3, 4):
            here = weights + column * column_bytes
            fetch_ahead(here, 4 * column_bytes)
            first += decode(here) * values[column]
            second += decode(here + column_bytes) * values[column + 1]
            third += decode(here + 2 * column_bytes) * values[column + 2]
            fourth += decode(here + 3 * column_bytes) * values[column + 3]
        for column in range(columns // 4 * 4, columns):
            first += decode(weights + column * column_bytes) * values[column]
        return (first + second) + (third + fourth)

    @inline
    def kernel(
        task: Task, output: Pointer, residual: Pointer, period: int, matrix: Pointer, x: Pointer, length: Pointer,
        rows: int, columns: int, ids: Pointer, used: int, sharing: int,
    ) -> None:  # fmt: skip
        for pair in range(length[0] * max(used, 1)):
            first_tile, values = ids[pair] * tile_count(rows) if used else 0, x + pair // sharing * columns
            for tile in share(task, tile_count(rows)):
                weights = matrix + (first_tile + tile) * _padded(columns) * column_bytes
                write((output, residual, period, rows), pair, tile, tile_product(weights, values, columns))

    return kernel


def mat_mat(recipe: Recipe) -> Any:
    """Widens each tile once, into scratch, and multiplies that by four tokens at a time."""
    decode, column_bytes = column_decoder(recipe), LANES * recipe.cells[0][1]

    @inline
    def kernel(
        task: Task, output: Pointer, residual: Pointer, period: int, matrix: Pointer, x: Pointer, length: Pointer,
        rows: int, columns: int, route: Pointer, experts: int,
    ) -> None:  # fmt: skip
        panel, tiles = as_floats(task.scratch), tile_count(rows)
        for expert in range(max(experts, 1)):
            members = members_of(route, experts, expert, length[0])
            for tile in share(task, tiles if members.total else 0):
                weights = matrix + (expert * tiles + tile) * _padded(columns) * column_bytes
                for column in range(columns):
                    store(panel + column * LANES, decode(weights + column * column_bytes), LANES)
                for first in range(0, members.total, 4):
                    totals = lane_products(four_zeros(), panel, columns, four_inputs(x, columns, members, first), 1)
                    write_four((output, residual, period, rows), members, first, tile, totals)

    return kernel


def get_rows(recipe: Recipe) -> Any:
    decode, column_bytes = column_decoder(recipe), LANES * recipe.cells[0][1]

    @inline
    def kernel(task: Task, output: Pointer, matrix: Pointer, indexes: Pointer, length: Pointer, columns: int) -> None:
        lanes = as_floats(task.scratch)
        for token in share(task, length[0]):
            tile, lane = indexes[token] // LANES, indexes[token] % LANES
            for column in range(columns):
                store(lanes, decode(matrix + (tile * _padded(columns) + column) * column_bytes), LANES)
                output[token * columns + column] = lanes[lane]

    return kernel
