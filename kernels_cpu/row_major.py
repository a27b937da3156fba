"""The way in which kernels read a matrix that was not repacked, but lies row by row as its file has it.

Sixteen rows take the same bytes in either layout. A kernel repacks one block of them at a time onto its stack, and then
runs the code that it has for a tile, so its results have the same bits. A last tile that is not full reads on into
whatever follows the matrix, so 16 more rows and a window must be readable. Those lanes are never stored.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kernels_cpu.native import Pointer, PointerType, emit_prefetch, inline, instruction
from kernels_cpu.simd import INT8, INT32, INT64, WORDS, filled, shuffled
from kernels_cpu.sizes import LANES, WINDOW, Recipe, tile_offsets
from kernels_cpu.target import current_target

Cells = Mapping[tuple[int, int], int]
"""For the offset and width of each cell in a row's block, where the 16 rows' cells lie in a tile's."""

_LINE = 64


def block_reader(recipe: Recipe, *, is_tiled: bool, prefetches: bool = False) -> Any:
    """Return `read(tile, block, row_bytes)`, which points to one block of a tile, repacked, until the next call.

    A float format's block is `WINDOW` bytes of each row. With `prefetches`, reading a row-major tile fetches the next.
    """
    size = LANES * sum(width for _, width in _cells(recipe))

    @inline
    def locate(tile: Pointer, block: int, row_bytes: int) -> Pointer:
        return tile + block * size

    @instruction(PointerType("uint8"))
    def repack(builder: Any, tile: Any, block: Any, row_bytes: Any) -> Any:
        buffer = cgutils.alloca_once(builder, ir.ArrayType(WORDS.llvm, -(-size // (4 * LANES))))
        target = builder.bitcast(buffer, INT8.as_pointer())
        first = builder.gep(tile, [builder.mul(block, INT64(size // LANES))])
        coming = builder.gep(tile, [builder.add(builder.mul(row_bytes, INT64(LANES)), builder.mul(block, INT64(size)))])
        emit_repacking(builder, recipe, target, first, row_bytes, coming if prefetches else None)
        return target

    return locate if is_tiled else repack


def emit_repacking(builder: Any, recipe: Recipe, target: Any, first: Any, row_bytes: Any, coming: Any = None) -> None:
    """Emit the repacking of one block of 16 rows, and meanwhile the prefetching of as many bytes that are `coming`."""
    cells = _cells(recipe)
    size = sum(width for _, width in cells)
    windows, rows = (
        _windows(cells, size),
        [builder.gep(first, [builder.mul(row_bytes, INT64(x))]) for x in range(LANES)],
    )
    for number, (start, held) in enumerate(windows.items()):
        for line in range(0, LANES * size if coming else 0, _LINE):  # little and often, as in `slices.block_product`
            if line * len(windows) // (LANES * size) == number:
                emit_prefetch(builder, builder.gep(coming, [INT64(line)]))
        words = _transposed(builder, [builder.gep(row, [INT64(start)]) for row in rows])
        for offset, width in held:
            word, byte = divmod(offset - start, 4)
            kind = ir.VectorType(ir.IntType(8 * width), LANES)
            cell = builder.trunc(builder.lshr(words[word], filled(WORDS.llvm, 8 * byte)), kind)
            place = builder.gep(target, [INT64(cells[offset, width])])
            builder.store(cell, builder.bitcast(place, kind.as_pointer()), align=1)


def _cells(recipe: Recipe) -> Cells:
    if recipe.codes:
        return {recipe.cells[cell]: place for cell, place in tile_offsets(recipe).items()}
    width = recipe.cells[0][1]
    return {(offset, width): LANES * offset for offset in range(0, WINDOW, width)}


def _windows(cells: Cells, size: int) -> dict[int, list[tuple[int, int]]]:
    """Return the cells by the start of the window that is read for them. No window leaves the block."""
    windows: dict[int, list[tuple[int, int]]] = {}
    for offset, width in sorted(cells):
        fitting = (start for start in windows if 0 <= offset - start < WINDOW and (offset - start) % 4 + width <= 4)
        start = next(fitting, offset + min(0, size - WINDOW - offset) // width * width)
        windows.setdefault(start, []).append((offset, width))
    return windows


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
