"""The IQ2 and IQ3 formats' encodings, in which a run of 4 or 8 magnitudes is one point of a grid.

Only calibrated quantization writes them. A value's code is twice its point's index, plus one if it is negative, and
a sub-scale is stored as half of an odd number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
import numpy as np

from gpullm.quant.bit_fields import runs
from gpullm.quant.encodings import Encoding, evenly, to_levels
from gpullm.quant.packing import Bytes, Numbers, bit_stream, halves, planes


@dataclass(frozen=True, kw_only=True)
class GridEncoding(Encoding):
    """An encoding whose levels are the points of a grid, with a sign for each value."""

    unit: float  # the factor from the `gguf` package's grid to levels
    has_parity: bool  # whether every eight values have an even number of minuses, so that seven signs are stored

    @cached_property
    def points(self) -> np.ndarray:
        """The grid, as float32 `[points, 4 or 8]`."""
        quant = getattr(gguf.quants, self.name)
        quant.init_grid()
        return np.asarray(quant.grid, np.float32).reshape(quant.grid_shape) * np.float32(self.unit)


GRID_ENCODINGS: dict[str, GridEncoding] = {}

_TWO_BIT_TARGETS = tuple(to_levels(*evenly(4.0, 6.4, 5)))
_THREE_BIT_TARGETS = tuple(to_levels(*evenly(12.0, 17.0, 6)))


def _grid_encoding(name: str, group: int, *, unit: float, has_parity: bool) -> Any:
    def register(layout: Callable[[Numbers], Bytes]) -> None:
        targets = _TWO_BIT_TARGETS if name.startswith("IQ2") else _THREE_BIT_TARGETS
        details: dict[str, Any] = {"sub_scales": range(1, 32, 2), "unit": unit, "has_parity": has_parity}
        GRID_ENCODINGS[name] = GridEncoding(name, layout, "magnitude", range(1), targets, range(1), group, **details)

    return register


def _seven_signs(codes: Sequence[int]) -> list[tuple[int, int, int]]:
    return [(code, 0, 1) for unit in runs(codes, 8) for code in unit[:7]]


def _signs_and_sub_scale(codes: Sequence[int], step: int) -> Bytes:
    return bit_stream([*_seven_signs(codes), (step, 0, 4)])


@_grid_encoding("IQ3_S", 32, unit=1, has_parity=False)
def iq3_s(block: Numbers) -> Bytes:
    indexes = planes(block.codes[::4], 8, shift=1) + planes(block.codes[::4], 1, shift=9)
    return halves(block.scale) + indexes + planes(block.codes, 1) + planes(block.steps, 4)


@_grid_encoding("IQ3_XXS", 32, unit=1 / 4, has_parity=True)
def iq3_xxs(block: Numbers) -> Bytes:
    details = map(_signs_and_sub_scale, runs(block.codes, 32), block.steps)
    return halves(block.scale) + planes(block.codes[::4], 8, shift=1) + [byte for word in details for byte in word]


@_grid_encoding("IQ2_S", 16, unit=1 / 8, has_parity=False)
def iq2_s(block: Numbers) -> Bytes:
    low, high = planes(block.codes[::8], 8, shift=1), planes(block.codes[::8], 2, shift=9)
    return halves(block.scale) + low + planes(block.codes, 1) + high + planes(block.steps, 4)


@_grid_encoding("IQ2_XS", 16, unit=1 / 8, has_parity=True)
def iq2_xs(block: Numbers) -> Bytes:
    points = [field for unit in runs(block.codes, 8) for field in ((unit[0], 1, 9), *_seven_signs(unit))]
    return halves(block.scale) + bit_stream(points) + planes(block.steps, 4)


@_grid_encoding("IQ2_XXS", 32, unit=1 / 8, has_parity=True)
def iq2_xxs(block: Numbers) -> Bytes:
    groups = zip(runs(block.codes, 32), block.steps, strict=True)
    parts = [planes(codes[::8], 8, shift=1) + _signs_and_sub_scale(codes, step) for codes, step in groups]
    return halves(block.scale) + [byte for part in parts for byte in part]
