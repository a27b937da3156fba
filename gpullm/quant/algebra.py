"""The small algebra in which weight formats are described.

A `Word` is 32 unsigned bits and a `Real` is a float32. Neither holds a value: using them records an expression, which
`trace` flattens to a list of `RecipeStep`s. Each target then says what a word is (a NumPy array, a SIMD vector with
one row to a lane, a CUDA register, a Triton tile) and gives these operations their meaning:

    cell            the block's cell number `immediate`, widened with zeros
    word, real      the constant `immediate`
    and, or, xor    bitwise
    add, multiply   modulo 2**32
    shift_left, shift_right     by `immediate` bits, filling with zeros
    lookup          each byte, 0 to 15, picks one of the 16 bytes in `immediate`
    negate          each byte of the first operand, none of them zero, where its bit of the second is set. The four bits
                    start at `immediate`.
    gather          `immediate` is a table of entries of one or two words, and a part: the word picks an entry, and
                    gets that word of it
    signed_byte, unsigned_byte  byte number `immediate`, as a real
    half            the low 16 bits, read as an IEEE half
    float           all 32 bits, read as an IEEE float
    real_multiply, real_subtract
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


class RecipeStep(NamedTuple):
    """One operation of a traced expression."""

    operation: str
    operands: tuple[int, ...]  # indexes of earlier steps
    immediate: Any


class Routine(NamedTuple):
    """A straight-line program, with the steps that are its results."""

    steps: tuple[RecipeStep, ...]
    results: tuple[int, ...]  # indexes of steps


class Table(tuple[tuple[int, ...], ...]):
    """A lookup table for `gather`, with a cached digest.

    Hundreds of steps name one, and they are hashed and printed for each kernel's cache key.
    """

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(tuple.__repr__(self).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Table({self._digest})"


@dataclass(frozen=True, eq=False)
class Expression:
    """A node of a recorded expression, compared by identity."""

    operation: str
    operands: tuple[Expression, ...] = ()
    immediate: Any = None


class Real(Expression):
    """A float32 expression."""

    def __mul__(self, other: Real | float) -> Real:
        return Real("real_multiply", (self, _real(other)))

    def __sub__(self, other: Real | float) -> Real:
        return Real("real_subtract", (self, _real(other)))


class Word(Expression):
    """A uint32 expression."""

    def __and__(self, other: Word | int) -> Word:
        return Word("and", (self, _word(other)))

    def __or__(self, other: Word | int) -> Word:
        return Word("or", (self, _word(other)))

    def __xor__(self, other: Word | int) -> Word:
        return Word("xor", (self, _word(other)))

    def __add__(self, other: Word | int) -> Word:
        return Word("add", (self, _word(other)))

    def __mul__(self, other: Word | int) -> Word:
        return Word("multiply", (self, _word(other)))

    def __lshift__(self, bits: int) -> Word:
        return Word("shift_left", (self,), bits) if bits else self

    def __rshift__(self, bits: int) -> Word:
        return Word("shift_right", (self,), bits) if bits else self

    def lookup(self, table: Sequence[int]) -> Word:
        """Replace each byte, 0 to 15, with that entry of a table."""
        return Word("lookup", (self,), tuple(entry & 0xFF for entry in table))

    def negated(self, signs: Word, start: int) -> Word:
        """Negate each byte whose bit of `signs` is set. The four bits begin at `start`."""
        return Word("negate", (self, signs), start)

    def gather(self, table: Table, part: int = 0) -> Word:
        """Return word `part` of the table entry that this word indexes."""
        return Word("gather", (self,), (table, part))

    def byte(self, index: int, *, signed: bool = False) -> Real:
        """Return one byte as a real."""
        return Real("signed_byte" if signed else "unsigned_byte", (self,), index)

    def as_half(self) -> Real:
        """Reinterpret the low 16 bits as an IEEE half."""
        return Real("half", (self,))

    def as_float(self) -> Real:
        """Reinterpret all 32 bits as an IEEE float."""
        return Real("float", (self,))


def _word(value: Word | int) -> Word:
    return value if isinstance(value, Word) else Word("word", (), value)


def _real(value: Real | float) -> Real:
    return value if isinstance(value, Real) else Real("real", (), float(value))


def trace(results: Sequence[Expression]) -> Routine:
    """Flatten expressions to the steps that they need, in order of use, with each distinct step once."""
    indexes: dict[RecipeStep, int] = {}
    visited: dict[Expression, int] = {}

    def visit(expression: Expression) -> int:
        if expression not in visited:
            step = RecipeStep(expression.operation, tuple(map(visit, expression.operands)), expression.immediate)
            visited[expression] = indexes.setdefault(step, len(indexes))
        return visited[expression]

    result_indexes = tuple(map(visit, results))
    return Routine(tuple(indexes), result_indexes)
