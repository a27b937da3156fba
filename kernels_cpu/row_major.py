"""The way in which kernels read a matrix that was not repacked, but lies row by row as its file has it.

Sixteen rows take the same bytes in either layout. A kernel transposes one block of them at a time, in registers or
onto its stack, and then runs the code that it has for a tile, so its results have the same bits. A last tile that is
not full reads on into whatever follows the matrix, so 16 more rows must be readable. Those lanes are never stored.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kernels_cpu.native import Pointer, PointerType, inline, instruction
from kernels_cpu.simd import INT8, INT32, INT64, WORDS, filled, shuffled
from kernels_cpu.sizes import LANES, WINDOW, Recipe, tile_offsets
from kernels_cpu.target import current_target

Cells = Mapping[tuple[int, int], int]
"""For the offset and width of each cell in a row's block, where the 16 rows' cells lie in a tile's."""


def block_reader(recipe: Recipe, *, is_tiled: bool) -> Any:
    """Return `read(tile, block, row_bytes)`, which points to one block of a tile, repacked, until the next call.

    A float format's block is `WINDOW` bytes of each row.
    """
    size = LANES * sum(width for _, width in _cells(recipe))

    @inline
    def locate(tile: Pointer, block: int, row_bytes: int) -> Pointer:
        return tile + block * size

    @instruction(PointerType("uint8"))
    def repack(builder: Any, tile: Any, block: Any, row_bytes: Any) -> Any:
        buffer = cgutils.alloca_once(builder, ir.ArrayType(WORDS.llvm, -(-size // (4 * LANES))))
        # LLVM would otherwise do without the buffer, and spill the same words to places that are not aligned.
        buffer.align, target = 64, _opaque(builder, builder.bitcast(buffer, INT8.as_pointer()))
        first = builder.gep(tile, [builder.mul(block, INT64(size // LANES))])
        emit_repacking(builder, recipe, target, first, row_bytes)
        return target

    return locate if is_tiled else repack


def emit_repacking(builder: Any, recipe: Recipe, target: Any, first: Any, row_bytes: Any) -> None:
    """Emit the repacking of one block of 16 rows."""
    load = cell_loader(builder, recipe, first, row_bytes)
    for (offset, width), place in sorted(_cells(recipe).items()):
        cell = load(offset, width)
        builder.store(cell, builder.bitcast(builder.gep(target, [INT64(place)]), cell.type.as_pointer()), align=1)


def cell_loader(builder: Any, recipe: Recipe, first: Any, row_bytes: Any) -> Callable[[int, int], Any]:
    """Return `load(offset, width)`, which gives a cell of one block of 16 rows. A window is read when it is needed."""
    starts = _window_starts(_cells(recipe))

    @cache
    def window(start: int) -> list[Any]:
        # Left alone, LLVM would keep 16 addresses and load every window before it transposes any, and spill them all.
        quad, step, rows = _opaque(builder, first), _opaque(builder, row_bytes), []
        for _ in range(LANES // 4):
            rows += [builder.gep(quad, [builder.add(builder.mul(step, INT64(row)), INT64(start))]) for row in range(4)]
            quad = _opaque(builder, builder.gep(quad, [builder.mul(step, INT64(4))]))
        return _transposed(builder, rows)

    def load(offset: int, width: int) -> Any:
        word, byte = divmod(offset - starts[offset], 4)
        shifted = builder.lshr(window(starts[offset])[word], filled(WORDS.llvm, 8 * byte))
        return builder.trunc(shifted, ir.VectorType(ir.IntType(8 * width), LANES))

    return load


def lines_of_next_tile(builder: Any, tile: Any, block: Any, row_bytes: Any, size: int) -> list[tuple[Any, int]]:
    """Return the cache lines to prefetch during a block of `size` bytes, each as an address and an offset from that.

    A tile's rows are read side by side, so the whole of it must have come. It is asked for in four streams, which on a
    Zen 3 reads Q8_0 a sixth faster than one.
    """
    along = builder.gep(tile, [builder.mul(block, INT64(size // 4))])
    streams = [builder.gep(along, [builder.mul(row_bytes, INT64(row))]) for row in range(LANES, 2 * LANES, LANES // 4)]
    return [(stream, offset) for offset in range(0, size // 4, 64) for stream in streams]


def _opaque(builder: Any, value: Any) -> Any:
    """Return the same address or integer, which LLVM can neither see through nor move."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def _cells(recipe: Recipe) -> Cells:
    if recipe.codes:
        return {recipe.cells[cell]: place for cell, place in tile_offsets(recipe).items()}
    width = recipe.cells[0][1]
    return {(offset, width): LANES * offset for offset in range(0, WINDOW, width)}


def _window_starts(cells: Cells) -> dict[int, int]:
    """Return for each cell's offset the start of a window in which it lies within a word. None leaves the block."""
    last, starts = sum(width for _, width in cells) - WINDOW, dict[int, int]()
    for offset, width in sorted(cells):
        fitting = (x for x in starts.values() if 0 <= offset - x < WINDOW and (offset - x) % 4 + width <= 4)
        starts[offset] = next(fitting, offset + min(0, last - offset) // width * width)
    return starts


def _transposed(builder: Any, rows: Sequence[Any]) -> list[Any]:
    """Return the four words at each of 16 addresses, with a row in each lane.

    The loads put each row into the right 128 bits of a register, so no shuffle has to cross from one such to another.
    """
    kind = ir.VectorType(INT32, WINDOW // 4)
    loaded = [builder.load(builder.bitcast(row, kind.as_pointer()), align=1) for row in rows]

    def joined(parts: Sequence[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
        return shuffled(builder, low, high, range(2 * low.type.count))

    def mixed(first: Any, second: Any, pattern: Sequence[int]) -> Any:
        return shuffled(builder, first, second, [start + at for start in range(0, len(rows), 4) for at in pattern])

    if current_target().uses_sve and len(rows) > 4:  # which has no such shuffles, so they are left to NEON
        quarters = [_transposed(builder, rows[at : at + 4]) for at in range(0, LANES, 4)]
        return [joined(parts) for parts in zip(*quarters, strict=True)]
    lanes = len(rows)
    a, b, c, d = (joined(loaded[row::4]) for row in range(4))
    words = []
    for at in (0, 2):
        pairs = [mixed(*two, (at, lanes + at, at + 1, lanes + at + 1)) for two in ((a, b), (c, d))]
        words += [mixed(pairs[0], pairs[1], (half, half + 1, lanes + half, lanes + half + 1)) for half in (0, 2)]
    return words
