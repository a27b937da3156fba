"""The quantization parameters of each block format, as plain data.

`encoder.py` gives the method, and the devices' kernels follow it.

A value becomes `step * level + offset`, where a group of values shares the step and the offset. An entry here says
which levels there are, where the ends of a group land among them, and how the numbers are packed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Literal

import gguf
import numpy as np

from gpullm.quant.codec import block_values
from gpullm.quant.packing import Bytes, Numbers, base_three, halves, planes, six_bit_factors

Anchor = Literal["magnitude", "mean", "peak", "range"]
"""A group's two ends: zero and its largest magnitude, its mean magnitude, or the first value that has the largest
magnitude; or its lowest value and its highest. Only "range" has an offset."""

Target = tuple[float, float]
"""The levels on which the two ends land."""


@dataclass(frozen=True)
class Encoding:
    """The levels, search targets and byte layout with which one format is quantized."""

    name: str
    layout: Callable[[Numbers], Bytes]
    anchor: Anchor
    levels: Sequence[int]  # ascending
    targets: tuple[Target, ...]  # one is ggml's formula, and several are searched
    codes: Sequence[int]  # what is stored for each level
    group: int
    scale_type: Literal["F16", "E8M0", "E4M3"] = "F16"
    sub_scales: range = range(0)  # minimums have the same range
    sub_scale_zero: int = 0  # what is stored for a sub-scale of zero

    @property
    def values(self) -> int:
        """The block size."""
        return block_values(self.name)

    @property
    def searches(self) -> bool:
        """Whether several targets are tried."""
        return len(self.targets) > 1

    @cached_property
    def numbers(self) -> Numbers:
        """The indexes of a block's codes and scales."""
        return Numbers.of(self.values, self.values // self.group)

    @cached_property
    def packing(self) -> Bytes:
        """The terms that make up each byte of a block."""
        return self.layout(self.numbers)

    @cached_property
    def thresholds(self) -> tuple[float, ...]:
        """The position from which each level but the first is the nearest, with ties toward zero.

        It is empty if no level is skipped.
        """
        if isinstance(self.levels, range):
            return ()
        middles = np.array([low + high for low, high in pairwise(self.levels)], np.float32) / 2
        return tuple(np.where(middles > 0, np.nextafter(middles, np.inf), middles).tolist())

    @property
    def rounding(self) -> tuple[float, float, int]:
        """The constants `(below, above, lift)` that round a position to a level where there are no thresholds.

        The level is `trunc(position + (below if it is negative else above)) - lift`. That breaks ties as ggml does,
        which matters since they are common among weights that were once 16 bits wide.
        """
        if self.anchor == "magnitude":
            almost_half = 0.5 - 2**-25
            return -almost_half, almost_half, 0
        lift = -self.levels[0]
        return lift + 0.5, lift + 0.5, lift

    @property
    def largest_sub_scale(self) -> int:
        """The sub-scale with the largest magnitude, with its sign."""
        return max(self.sub_scales, key=abs)


ENCODINGS: dict[str, Encoding] = {}


def encoding(name: str, anchor: Anchor, levels: Sequence[int], targets: Iterable[Target], **details: Any) -> Any:
    """Register the decorated byte layout in `ENCODINGS`. `details` are further fields of `Encoding`."""

    def register(layout: Callable[[Numbers], Bytes]) -> None:
        defaults: dict[str, Any] = {"codes": range(len(levels)), "group": block_values(name)}
        ENCODINGS[name] = Encoding(name, layout, anchor, levels, tuple(targets), **defaults | details)

    return register


def to_levels(*levels: float) -> list[Target]:
    """Return the targets that put a group's far end on each of these levels."""
    return [(0, level) for level in levels]


def evenly(first: float, last: float, count: int) -> list[float]:
    """Return evenly spaced numbers."""
    return [first + (last - first) * index / (count - 1) for index in range(count)]


def around_both_ends(top: int, *overshoots: float) -> list[Target]:
    """Return the targets that overshoot the levels from 0 to `top` by each of these amounts at either end."""
    return [(-below, top + above) for below, above in product(overshoots, repeat=2)]


# One formula, and the same bytes as ggml's.


@encoding("Q8_0", "magnitude", range(-127, 128), to_levels(127), codes=range(-127, 128))
def q8_0(block: Numbers) -> Bytes:
    return halves(*block.steps) + planes(block.codes, 8)


@encoding("Q5_1", "range", range(32), to_levels(31))
def q5_1(block: Numbers) -> Bytes:
    return halves(*block.steps, *block.minimums) + planes(block.codes, 1, shift=4) + planes(block.codes, 4, run=16)


@encoding("Q5_0", "peak", range(-16, 16), to_levels(-16))
def q5_0(block: Numbers) -> Bytes:
    return halves(*block.steps) + planes(block.codes, 1, shift=4) + planes(block.codes, 4, run=16)


@encoding("Q4_1", "range", range(16), to_levels(15))
def q4_1(block: Numbers) -> Bytes:
    return halves(*block.steps, *block.minimums) + planes(block.codes, 4, run=16)


@encoding("Q4_0", "peak", range(-8, 8), to_levels(-8))
def q4_0(block: Numbers) -> Bytes:
    return halves(*block.steps) + planes(block.codes, 4, run=16)


@encoding("Q2_0", "magnitude", range(-1, 2), to_levels(1))
def q2_0(block: Numbers) -> Bytes:
    return halves(*block.steps) + planes(block.codes, 2)


@encoding("Q1_0", "mean", (-1, 1), to_levels(1))
def q1_0(block: Numbers) -> Bytes:
    return halves(*block.steps) + planes(block.codes, 1)


@encoding("TQ2_0", "magnitude", range(-1, 2), to_levels(1))
def tq2_0(block: Numbers) -> Bytes:
    return planes(block.codes, 2, run=32) + halves(*block.steps)


@encoding("TQ1_0", "magnitude", range(-1, 2), to_levels(1))
def tq1_0(block: Numbers) -> Bytes:
    first, second, last = block.codes[:160], block.codes[160:240], block.codes[240:]
    return base_three(first, run=32) + base_three(second, run=16) + base_three(last, run=4) + halves(*block.steps)


_FP4_LEVELS = tuple(sorted(set(gguf.quants.MXFP4.kvalues)))
_FP4_CODES = tuple(map(gguf.quants.MXFP4.kvalues.index, _FP4_LEVELS))


@encoding("MXFP4", "magnitude", _FP4_LEVELS, to_levels(8), codes=_FP4_CODES, scale_type="E8M0")
def mxfp4(block: Numbers) -> Bytes:
    return planes(block.steps, 8) + planes(block.codes, 4, run=16)


@encoding("NVFP4", "magnitude", _FP4_LEVELS, to_levels(12), codes=_FP4_CODES, scale_type="E4M3", group=16)
def nvfp4(block: Numbers) -> Bytes:
    return planes(block.steps, 8) + planes(block.codes, 4, run=8)


# Searched. The targets lie around the outermost levels, and reach further beyond them the fewer levels there are.

_SIX_BITS: dict[str, Any] = {"sub_scales": range(-32, 32), "sub_scale_zero": 32}
_IQ4_TARGETS = to_levels(*evenly(-142, -92, 11), *evenly(92, 124, 5))


@encoding("Q6_K", "peak", range(-32, 32), to_levels(*evenly(-32.4, -26.4, 16)), group=16, sub_scales=range(-128, 128))
def q6_k(block: Numbers) -> Bytes:
    codes = planes(block.codes, 4, run=64) + planes(block.codes, 2, run=32, shift=4)
    return codes + planes(block.steps, 8) + halves(block.scale)


@encoding("Q5_K", "range", range(32), around_both_ends(31, -0.7, -0.35, 0, 0.35), group=32, sub_scales=range(64))
def q5_k(block: Numbers) -> Bytes:
    codes = planes(block.codes, 1, run=32, shift=4) + planes(block.codes, 4, run=32)
    return halves(block.scale, block.minimum_scale) + six_bit_factors(block) + codes


@encoding("Q4_K", "range", range(16), around_both_ends(15, -0.55, -0.2, 0.1, 0.45), group=32, sub_scales=range(64))
def q4_k(block: Numbers) -> Bytes:
    return halves(block.scale, block.minimum_scale) + six_bit_factors(block) + planes(block.codes, 4, run=32)


@encoding("Q3_K", "peak", range(-4, 4), to_levels(*evenly(-4.8, -3.3, 6), 2.9, 3.4), group=16, **_SIX_BITS)
def q3_k(block: Numbers) -> Bytes:
    codes = planes(block.codes, 1, run=32, shift=2) + planes(block.codes, 2, run=32)
    return codes + planes(block.steps, 4, run=8) + planes(block.steps, 2, run=4, shift=4) + halves(block.scale)


@encoding("Q2_K", "range", range(4), around_both_ends(3, -0.2, 0.15, 0.5), group=16, sub_scales=range(16))
def q2_k(block: Numbers) -> Bytes:
    factors = planes([*block.steps, *block.minimums], 4, run=16)
    return factors + planes(block.codes, 2, run=32) + halves(block.scale, block.minimum_scale)


@encoding("IQ4_NL", "peak", gguf.quants.IQ4_NL.kvalues, _IQ4_TARGETS)
def iq4_nl(block: Numbers) -> Bytes:
    return halves(*block.steps) + planes(block.codes, 4, run=16)


@encoding("IQ4_XS", "peak", gguf.quants.IQ4_NL.kvalues, _IQ4_TARGETS, group=32, **_SIX_BITS)
def iq4_xs(block: Numbers) -> Bytes:
    sub_scales = planes(block.steps, 2, shift=4) + planes(block.steps, 4)
    return halves(block.scale) + sub_scales + planes(block.codes, 4, run=16)
