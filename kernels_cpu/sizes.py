"""The layouts that kernels and their callers must agree on."""

from functools import cache
from itertools import accumulate
from typing import Any, Protocol

from kernels_cpu.target import current_target

LANES = 16
"""The values in a vector, and the rows in a tile of a repacked matrix: one row to a lane."""

SLICE = 32
"""The activations that share a scale."""

WINDOW = 16
"""The bytes that are read from each row at once, where a matrix was not repacked."""

RECORD_BYTES = 48
"""One slice of quantized activations:

    | 32 int8 codes | float32 scale | sum of the first 16 values | sum of the last 16 | sum of all 32 |
"""

RECORD_WORDS = RECORD_BYTES // 4
SCALE, HALF_SUMS, SUM = 8, 9, 11  # where a record keeps them, in words

LARGEST_QUAD = 255
"""A quad is the codes 0, 1, 4 and 5 of each eight, or the other four. See `bounds_quads`."""

PANEL_BYTES_PER_COLUMN = 4 * LANES
"""The most that one column of a tile takes once it is unpacked."""

TOKEN_BLOCK = 16
"""The fewest tokens that a mat-mat gives to a task. It is also the height of an AMX tile."""

TOKENS_TO_UNPACK = 12
"""Reading and unpacking a tile takes about as long as multiplying it by so many tokens."""

BLOCK_KEYS = 36 if current_target().spare_vectors == 6 else 32
"""The keys in a block of attention. Four divides it, and so does `Target.spare_vectors`."""

SPLITS = 8
"""The most splits that attention cuts a token's keys into."""

PACK = 4
"""The most query heads that decode attention multiplies by a key at once."""

LOGIT_BLOCK = 128
"""The logits whose peak the sampler notes."""

PREPARE, DRAW = 1, 2
"""The sampler's stages, as bits."""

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
    def __hash__(self) -> int: ...


def block_bytes(recipe: Recipe) -> int:
    return sum(width for _, width in recipe.cells)


def bounds_quads(code_range: tuple[int, int]) -> bool:
    """Return whether activations must be scaled so that the magnitudes in each quad add up to `LARGEST_QUAD` at most.

    Where sums come in 16 bits, that lets one hold four products of 8-bit codes and not two, which saves a quarter of
    the multiplier's work. It adds 12% to the rounding error of normal activations, and 1 to 3% with heavy tails.
    """
    return current_target().sums_in_pairs and max(-code_range[0], code_range[1]) > 64


def pieces(recipe: Recipe) -> list[range]:
    """Return the byte ranges of a block that a tile interleaves.

    Tiles interleave their rows cell by cell, so that one load gives a cell of all 16 rows. A float format's block
    is one value here, so that a narrow matrix such as a LoRA's is not padded.
    """
    if not recipe.codes:
        return [range(recipe.cells[0][1])]
    return [range(offset, offset + width) for offset, width in map(recipe.cells.__getitem__, tile_offsets(recipe))]


@cache
def tile_offsets(recipe: Recipe) -> dict[int, int]:
    """Return where each cell lies in a tile's block.

    They are in order of first use, so that a mat-vec reads straight on.
    """
    routines = recipe.codes or recipe.values
    used = (cell for steps, _ in routines for operation, _, cell in steps if operation == "cell")
    order = list(dict.fromkeys([*used, *range(len(recipe.cells))]))
    return dict(zip(order, accumulate((LANES * recipe.cells[cell][1] for cell in order), initial=0), strict=False))


def strip_columns() -> int:
    """Return how many columns of a recurrent state advance together. Each of their vectors has two running sums."""
    return LANES * (4 if current_target().spare_vectors >= 8 else 2)


def prefill_scratch_bytes(head_size: int, group: int, tiles: int) -> int:
    """Return the scratch of one thread in prefill attention, for so many tiles of tokens and a GQA group's heads."""
    padded = -(-head_size // LANES) * LANES
    return 4 * (BLOCK_KEYS * (2 * padded + LANES) + tiles * LANES * (group * (3 * padded + 4) + 5))


def decode_scratch_bytes(head_size: int, heads: int) -> int:
    """Return the scratch of one thread in decode attention."""
    padded = -(-head_size // LANES) * LANES
    return 4 * (BLOCK_KEYS * (2 + 2 * heads + PACK + 2 * padded) + LANES + heads * 2 * LANES)
