"""A weight format: its description, and the plain data that kernels are generated from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count, islice
from typing import Any, NamedTuple

from gpullm.quant.algebra import Expression, Real, Routine, Word, trace

SLICE = 32
"""Kernels decode a block 32 values at a time, which is also the span of one activation scale."""


class Field(NamedTuple):
    """A run of little-endian cells in a block, each 1, 2 or 4 bytes wide. A description gets it as a list of words."""

    width: int
    cells: int


@dataclass(frozen=True)
class Group:
    """A group of 16 or 32 consecutive values: `scale * sub_scale * (code - zero) - minimum_scale * minimum`.

    `codes` has four one-byte codes to a word. `sub_scale` and `minimum` are whole numbers, kept apart from the block's
    float scales so that a kernel may sum several groups in integers. No format has both a zero and a minimum.
    """

    codes: Sequence[Word]
    scale: Real
    sub_scale: Real | None = None
    zero: int = 0
    minimum_scale: Real | None = None
    minimum: Real | None = None

    @cached_property
    def _step(self) -> Real:
        return self.scale * self.sub_scale if self.sub_scale else self.scale

    @cached_property
    def _floor(self) -> Real | None:
        return self.minimum_scale * self.minimum if self.minimum_scale and self.minimum else self.minimum_scale

    def values(self, *, signed: bool) -> Iterator[Real]:
        """Yield the expression for each dequantized value."""
        for code in (word.byte(index, signed=signed) for word in self.codes for index in range(4)):
            value = self._step * (code - self.zero if self.zero else code)
            yield value - self._floor if self._floor else value

    def affine(self) -> tuple[Real, ...]:
        """Return `(scale,)` or `(scale, offset)`, such that a value is `scale * code + offset`."""
        if self.zero:
            return self._step, self._step * -self.zero
        return (self._step, self._floor * -1) if self._floor else (self._step,)


class Recipe(NamedTuple):
    """All that a kernel package knows of a format. A float format appears as blocks of one slice, with no codes."""

    name: str
    cells: tuple[tuple[int, int], ...]  # the offset and width of each cell of a block
    values: tuple[Routine, ...]  # for each slice: its 32 values
    codes: tuple[Routine, ...] = ()  # for each slice: 8 words of codes, then each group's scale and offset, if any
    code_range: tuple[int, int] = (0, 0)  # inclusive; the codes are signed bytes if it starts below zero
    groups: int = 1  # in one slice
    has_offset: bool = False
    zero: int = 0  # if it is not 0, the offset is `-zero * scale`, and subtracting first is exact

    def __hash__(self) -> int:
        return hash(self.name)  # a Program looks up a kernel for each launch, and the steps are thousands


@dataclass(frozen=True)
class BlockFormat:
    """A format of integer codes with shared scales. `describe` takes a block's fields, and yields its groups."""

    name: str
    fields: tuple[Field, ...]
    code_range: tuple[int, int]
    describe: Callable[..., Iterable[Group]]

    @cached_property
    def recipe(self) -> Recipe:
        """The description, traced to plain data."""
        words = _cell_words()
        groups = list(self.describe(*(list(islice(words, field.cells)) for field in self.fields)))
        in_slice = SLICE // (4 * len(groups[0].codes))
        values, codes = [], []
        for start in range(0, len(groups), in_slice):
            members = groups[start : start + in_slice]
            values.append(_trace_all(group.values(signed=self.code_range[0] < 0) for group in members))
            codes.append(_trace_all([*(group.codes for group in members), *(group.affine() for group in members)]))
        has_offset = len(groups[0].affine()) == 2
        cells = _cells(self.fields)
        routines = tuple(values), tuple(codes)
        return Recipe(self.name, cells, *routines, self.code_range, in_slice, has_offset, groups[0].zero)


@dataclass(frozen=True)
class FloatFormat:
    """A format with one cell for each value."""

    name: str
    width: int
    widen: Callable[[Word], Real]

    @cached_property
    def recipe(self) -> Recipe:
        """The conversion of one slice, traced to plain data."""
        values = trace([self.widen(word) for word in islice(_cell_words(), SLICE)])
        return Recipe(self.name, _cells([Field(self.width, SLICE)]), (values,))


QuantFormat = BlockFormat | FloatFormat


def _cell_words() -> Iterator[Word]:
    return (Word("cell", (), index) for index in count())


def _cells(fields: Sequence[Field]) -> tuple[tuple[int, int], ...]:
    widths = [field.width for field in fields for _ in range(field.cells)]
    return tuple(zip(accumulate(widths, initial=0), widths, strict=False))


def _trace_all(parts: Iterable[Iterable[Any]]) -> Routine:
    results: list[Expression] = list(chain.from_iterable(parts))
    return trace(results)
