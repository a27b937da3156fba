"""The one layout of a matrix on a GPU, which mat-vec, mmq and get_rows all read.

A block's cells are sorted, widest first, which aligns each of them. The result is cut into pieces of 16 bytes, then of
4, then the rest. A tile interleaves its 16 rows piece by piece, so each piece is one aligned load for a thread,
and neighbouring threads read neighbouring addresses. For Q4_0, whose block is a 2-byte scale and 16 bytes of codes:

    | codes of row 0 | ... | codes of row 15 | scale of row 0 | ... | scale of row 15 | the next block ...
"""

from itertools import accumulate
from typing import Any, Protocol

TILE_ROWS = 16
SLICE = 32


class Recipe(Protocol):
    """A traced weight format. A routine is `(steps, results)`, and a step is `(operation, operands, immediate)`."""

    @property
    def name(self) -> str: ...
    @property
    def cells(self) -> tuple[tuple[int, int], ...]: ...
    @property
    def values(self) -> tuple[Any, ...]: ...
    @property
    def codes(self) -> tuple[Any, ...]: ...
    @property
    def groups(self) -> int: ...
    @property
    def has_offset(self) -> bool: ...
    @property
    def code_range(self) -> tuple[int, int]: ...
    @property
    def zero(self) -> int: ...
    def __hash__(self) -> int: ...


def block_bytes(recipe: Recipe) -> int:
    return sum(width for _, width in recipe.cells)


def block_count(recipe: Recipe, columns: int) -> int:
    """Return the number of blocks in a row, of which the last may be padded."""
    return -(-columns // (SLICE * len(recipe.values)))


def piece_widths(recipe: Recipe) -> list[int]:
    """Return the bytes in each piece of a block."""
    size = block_bytes(recipe)
    assert size % 4 != 3, "the kernels load what follows the last whole word in one piece"
    return [16] * (size // 16) + [4] * (size % 16 // 4) + [size % 4] * (size % 4 > 0)


def pieces(recipe: Recipe) -> list[list[int]]:
    """Return for each piece the offsets of its bytes in a block as the file has it."""
    order = [offset + byte for offset, width in _sorted_cells(recipe) for byte in range(width)]
    widths = piece_widths(recipe)
    return [order[start : start + width] for start, width in zip(accumulate(widths, initial=0), widths, strict=False)]


def cell_places(recipe: Recipe) -> list[tuple[int, int, int]]:
    """Return for each cell the word of the sorted block that holds it, the bit at which it starts, and its mask."""
    cells = _sorted_cells(recipe)
    starts = dict(zip(cells, accumulate((width for _, width in cells), initial=0), strict=False))
    return [(starts[cell] // 4, starts[cell] % 4 * 8, 256 ** cell[1] - 1) for cell in recipe.cells]


def plain_loads(recipe: Recipe) -> tuple[int, list[list[int]]]:
    """Return the bytes in an aligned load, and the loads that make up each sorted word, for blocks as in a file."""
    unit = min(2, *(width for _, width in recipe.cells))
    order = [offset // unit for piece in pieces(recipe) for offset in piece[::unit]]
    return unit, [order[start : start + 4 // unit] for start in range(0, len(order), 4 // unit)]


def _sorted_cells(recipe: Recipe) -> list[tuple[int, int]]:
    return sorted(recipe.cells, key=lambda cell: -cell[1])
