"""The sizes of the weight formats, and their dequantization with NumPy."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import gguf
import numpy as np

from gpullm.quant.algebra import Routine, Table
from gpullm.quant.descriptions import FORMATS
from gpullm.quant.format import SLICE, FloatFormat, Recipe

# Two types are newer than the `gguf` package.
TYPE_CODES = {dtype.name: dtype.value for dtype in gguf.GGML_QUANT_SIZES} | {"Q2_0": 42, "F8_E4M3": 43}
_SIZES = {dtype.name: sizes for dtype, sizes in gguf.GGML_QUANT_SIZES.items()} | {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}


@cache
def _words_of(table: Table, part: int) -> np.ndarray:
    return np.array(table, np.uint32)[:, part]


def _negate(word: np.ndarray, signs: np.ndarray, start: int) -> np.ndarray:
    is_negative = (signs[:, None] >> np.arange(start, start + 4, dtype=np.uint32) & 1).reshape(-1)
    return np.where(is_negative, -word.view(np.int8), word.view(np.int8)).view(np.uint32)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "word": np.uint32,
    "real": np.float32,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "multiply": np.multiply,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "lookup": lambda word, table: np.array(table, np.uint8)[word.view(np.uint8)].view(np.uint32),
    "negate": _negate,
    "gather": lambda word, table_and_part: _words_of(*table_and_part)[word],
    "signed_byte": lambda word, index: word.view(np.int8)[index::4].astype(np.float32),
    "unsigned_byte": lambda word, index: word.view(np.uint8)[index::4].astype(np.float32),
    "half": lambda word: word.astype(np.uint16).view(np.float16).astype(np.float32),
    "float": lambda word: word.view(np.float32),
    "real_multiply": np.multiply,
    "real_subtract": np.subtract,
}


def block_values(dtype: str) -> int:
    """Return a type's block size: the number of values that a row's length must be a multiple of."""
    return _SIZES[dtype][0]


def storage_bytes(dtype: str, shape: Sequence[int]) -> int:
    """Return the size of a tensor as GGUF stores it."""
    values, size = _SIZES[dtype]
    return math.prod(shape) // values * size


def evaluate(routine: Routine, recipe: Recipe, blocks: np.ndarray) -> list[np.ndarray]:
    """Run a routine on uint8 `[count, block bytes]`. A word is an array with one entry for each block."""
    values: list[np.ndarray] = []
    for operation, operands, immediate in routine.steps:
        if operation == "cell":
            offset, width = recipe.cells[immediate]
            values.append(blocks[:, offset : offset + width].view(f"<u{width}")[:, 0].astype(np.uint32))
        else:
            arguments = [values[index] for index in operands] + ([] if immediate is None else [immediate])
            values.append(_OPERATIONS[operation](*arguments))
    return [values[index] for index in routine.results]


@np.errstate(all="ignore")  # damaged scales give NaN or infinity, which is for the caller to judge
def decode(data: np.ndarray, dtype: str) -> np.ndarray:
    """Dequantize uint8 `[..., bytes]` to float32 `[..., values]`."""
    quant = FORMATS[dtype]
    recipe = quant.recipe
    if isinstance(quant, FloatFormat):
        # The steps for a slice's first value decode one cell, whatever the length of the row.
        steps, results = recipe.values[0]
        (decoded,) = evaluate(Routine(steps[: results[0] + 1], results[:1]), recipe, data.reshape(-1, quant.width))
    else:
        blocks = data.reshape(-1, _SIZES[dtype][1])
        decoded = np.empty((len(blocks), len(recipe.values), SLICE), np.float32)
        for start in range(0, len(blocks), 4096):  # keeps the temporaries in cache
            for index, routine in enumerate(recipe.values):
                decoded[start : start + 4096, index] = np.array(
                    evaluate(routine, recipe, blocks[start : start + 4096])
                ).T
    values, size = _SIZES[dtype]
    return decoded.reshape(*data.shape[:-1], data.shape[-1] // size * values)
