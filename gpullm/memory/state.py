"""A sequence's entries, and the parts of one that a step or an edit works on."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from gpullm.memory.prefixes import Prefix

VECTOR = -1
"""The token of an entry that came in as an embedding."""


@dataclass(eq=False)
class SequenceState:
    """Entries in order of position. A device has a copy of the slots, in one row of its slot table."""

    row: int | None = None  # while it is open
    slots: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    second_part: int = 0  # where a decoder's tokens follow its encoder's, or the second text of a pair starts
    is_long: bool | None = False  # whether its keys have LongRoPE's long factors; None if they must be computed again
    uploaded: int = 0  # how many of the first slots the table has
    published: int = 0  # how many of the first tokens `prefix` names
    prefix: Prefix | None = None  # None keeps the sequence out of the prefix index

    # The rest is for a model with an annex.
    held: range = range(0)  # the entries whose slots there it holds; it can go on only from the end of these
    horizon: int = 0  # an edit would have brought earlier entries back into the window, which has lost them
    window_uploaded: int = 0  # up to where the windows' table has the held slots
    marks: set[int] = field(default_factory=set)  # lengths that someone may want to go on from
    landmarks: set[int] = field(default_factory=set)  # lengths that another request is likely to
    missed: tuple[int, int] | None = None  # the length and last slot of a prefix that was found, but not in the annex

    def __len__(self) -> int:
        return len(self.slots)


class Tail(NamedTuple):
    """The entries at the end of a sequence that a step computes. They have their slots already."""

    sequence: SequenceState
    length: int
    outputs: int  # how many of the last tokens need logits
    drafts: int = 0  # how many of the last tokens may be taken back right after the step
    short_by: int = 0  # how many entries follow after all, when a sequence is computed again

    @property
    def entries(self) -> range:
        stop = len(self.sequence) - self.short_by
        return range(stop - self.length, stop)

    def reached(self, lengths: Set[int]) -> list[int]:
        """Those that the sequence comes to in this step, in order."""
        entries = self.entries
        return sorted(length for length in lengths if length - 1 in entries)


class Move(NamedTuple):
    """Keys and values to copy from one slot to another, or to itself, with the keys turned by so many positions."""

    source: int
    target: int
    distance: int
