"""The layouts that kernels and their callers must agree on."""

from typing import Any, Protocol

LANES = 16
"""The values in a vector, and the rows in a tile of a repacked matrix: one row to a lane."""

SLICE = 32
"""The activations that share a scale."""

RECORD_BYTES = 48
"""One slice of quantized activations:

    | 32 int8 codes | float32 scale | sum of the first 16 values | sum of the last 16 | sum of all 32 |
"""

PANEL_BYTES_PER_COLUMN = 4 * LANES
"""The most that one column of a tile takes once it is unpacked."""

KEY_BLOCK = 32
"""Attention widens this many keys and values at a time. At a head size of 64 they fill half of a 32 KiB L1 cache."""

GEOMETRY_ROW = 9
"""The cells in a row of an element-wise kernel's geometry: eight axes, and an offset."""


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
    def code_range(self) -> tuple[int, int]: ...
    @property
    def groups(self) -> int: ...
    @property
    def has_offset(self) -> bool: ...
    @property
    def zero(self) -> int: ...


def pieces(recipe: Recipe) -> list[range]:
    """Tiles interleave their rows cell by cell, so that one load gives a cell of all 16 rows."""
    return [range(offset, offset + width) for offset, width in recipe.cells]


def attention_scratch_bytes(head_size: int, group: int) -> int:
    padded = -(-head_size // LANES) * LANES
    return 4 * (KEY_BLOCK * (2 * padded + LANES) + group * LANES * (2 * padded + 2) + 2 * LANES)
