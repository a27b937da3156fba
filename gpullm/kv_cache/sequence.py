"""A sequence's entries in the KV cache, and the parts of one that a step or an edit works on."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from gpullm.kv_cache.prefix_cache import Prefix
from gpullm.kv_cache.spec import CacheSpec

VECTOR = -1
"""The token of an entry that came in as an embedding."""

PENDING = -2
"""The token of an entry that the previous step has sampled on the device, and that the host has not read yet."""


@dataclass
class GroupView:
    """What one sequence has of a sliding-window or recurrent cache group."""

    held: range = range(0)  # the entries whose slots it references; it can go on only from the end of these
    horizon: int = 0  # an edit would have brought earlier entries back into the window, which has lost them
    uploaded: int = 0  # up to where the group's slot table has the held slots


@dataclass(eq=False)
class SequenceState:
    """A sequence's entries, in order of position. A device has a copy of the slots, in one row of its slot table."""

    row: int | None = None  # of the slot table, while the sequence is open
    slots: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    encoder_length: int = 0  # how many of the first tokens are an encoder's input
    second_text_start: int = 0  # in a pair of texts, where the token type changes
    is_long: bool | None = False  # whether its keys have LongRoPE's long factors; None if they must be recomputed
    uploaded: int = 0  # how many of the first slots the slot table has
    prefix: Prefix | None = None  # None keeps the sequence out of the prefix cache
    prefix_length: int = 0  # how many of the first tokens `prefix` names
    edited_from: int | None = None  # the first entry whose keys and values may no longer be what its tokens give
    is_foreign: bool = False  # whether some were rounded by another device, cache type or version of gpullm

    # The rest is for a model with sliding-window or recurrent layers.
    views: defaultdict[CacheSpec, GroupView] = field(default_factory=lambda: defaultdict(GroupView))
    checkpoints: set[int] = field(default_factory=set)  # lengths that someone may want to resume from
    reuse_checkpoints: set[int] = field(default_factory=set)  # lengths that another request is likely to resume from
    missed: tuple[int, int] | None = None  # the length and last slot of a cached prefix that had no checkpoint

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def unedited_length(self) -> int:
        """How many of the first entries are what a request with their tokens would compute."""
        length = len(self) if self.edited_from is None else self.edited_from
        return [*self.tokens[:length], VECTOR].index(VECTOR)

    def mark_edited(self, first: int) -> None:
        """Note an edit from this entry on. It reaches back to the horizon of a window that has lost entries."""
        earlier = [view.horizon for view in self.views.values() if view.horizon]
        first = min(first, len(self) if self.edited_from is None else self.edited_from, *earlier)
        self.edited_from = first if first < len(self) else None


class ScheduledChunk(NamedTuple):
    """The entries at the end of a sequence that one step computes. They have their slots already."""

    sequence: SequenceState
    length: int
    outputs: int  # how many of the last tokens need logits
    speculative: int = 0  # how many of the last tokens may be taken back right after the step
    followed_by: int = 0  # how many entries follow after all, when a sequence is recomputed

    @property
    def entries(self) -> range:
        stop = len(self.sequence) - self.followed_by
        return range(stop - self.length, stop)

    def reached(self, lengths: Set[int]) -> list[int]:
        """Return those of the lengths that the sequence reaches in this step, in order."""
        entries = self.entries
        return sorted(length for length in lengths if length - 1 in entries)


class Move(NamedTuple):
    """A copy of keys and values from one slot to another or to itself, with a K-shift of so many positions."""

    source: int
    target: int
    distance: int
