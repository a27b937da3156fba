"""Kernels that move rows: by index, and out of their format."""

from typing import Any

from kernels_cpu.decoder import column_decoder, row_decoder
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, copy_bytes, inline, share
from kernels_cpu.sizes import LANES, SLICE, Recipe, block_bytes


def indexed(scatters: bool, converts: bool) -> Any:
    """Return the kernel that gathers or scatters rows of `width` elements, which without `converts` are bytes.

    Each leading entry has `inner` indexes. After each `run` of them, they count from `batch_rows` further on.
    """

    @inline
    def convert(output: Pointer, source: Pointer, width: int) -> None:
        for column in range(0, width, LANES):
            store(output + column, load(source + column, width - column), width - column)

    move = convert if converts else copy_bytes

    @inline
    def kernel(
        task: Task, output: Pointer, source: Pointer, indexes: Pointer, length: Pointer, inner: int, run: int,
        batch_rows: int, width: int,
    ) -> None:  # fmt: skip
        for row in share(task, length[0] * inner):
            chosen = indexes[row] + row // run * batch_rows
            move(output + (chosen if scatters else row) * width, source + (row if scatters else chosen) * width, width)

    return kernel


def decode_blocks(recipe: Recipe) -> Any:
    """Return the kernel that dequantizes blocks as a file has them. A leading entry has `inner` values."""
    decode, slices = row_decoder(recipe, is_tiled=False), len(recipe.codes)
    size = block_bytes(recipe)

    @inline
    def kernel(task: Task, output: Pointer, blocks: Pointer, length: Pointer, inner: int) -> None:
        for index in share(task, length[0] * inner // SLICE):
            low, high = decode(blocks + index // slices * size, 0, index % slices)
            store(output + index * SLICE, low, LANES)
            store(output + index * SLICE + LANES, high, LANES)

    return kernel


def decode_floats(recipe: Recipe) -> Any:
    """Return the kernel that widens a float format to float32."""
    decode, width = column_decoder(recipe), recipe.cells[0][1]

    @inline
    def kernel(task: Task, output: Pointer, cells: Pointer, length: Pointer, inner: int) -> None:
        total = length[0] * inner
        for vector in share(task, (total + LANES - 1) // LANES):
            left = total - vector * LANES
            copy_bytes(task.scratch, cells + vector * LANES * width, min(left, LANES) * width)  # not past the end
            store(output + vector * LANES, decode(task.scratch), left)

    return kernel
