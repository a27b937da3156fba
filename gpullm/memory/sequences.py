"""Which sequence holds which slots. This is only bookkeeping: it says what a device must do, and does none of it."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpullm.errors import ContextOverflowError
from gpullm.memory.prefixes import Prefix, PrefixIndex
from gpullm.memory.slots import SlotPool

VECTOR = -1
"""The token of an entry that came in as an embedding."""

MOST_POSITION = 2**24  # that an edit may give; rotary angles are float32, which has no more whole numbers


@dataclass(eq=False)
class SequenceState:
    """Entries in order of position. A device has a copy of the slots, in one row of its slot table."""

    row: int | None = None  # while it is open
    slots: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    uploaded: int = 0  # how many of the first slots the table has
    published: int = 0  # how many of the first tokens `prefix` names
    prefix: Prefix | None = None  # None keeps the sequence out of the prefix index

    def __len__(self) -> int:
        return len(self.slots)


class Move(NamedTuple):
    """Keys and values to copy from one slot to another, or to itself, with the keys turned by so many positions."""

    source: int
    target: int
    distance: int


class Memory:
    """A slot is free, held by one sequence or several, or idle: kept only in case its prefix comes again.

    A method that raises has changed nothing.
    """

    def __init__(
        self, *, context_length: int, max_sequences: int, cache_tokens: int, most_idle: int | None = None
    ) -> None:
        self.context_length, self.max_sequences = context_length, max_sequences
        self.pool = SlotPool(cache_tokens)
        self._holders = array("i", [0]) * cache_tokens
        self._index = PrefixIndex()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to go is first
        self._most_idle = cache_tokens if most_idle is None else most_idle
        self._free_rows = list(reversed(range(max_sequences)))

    @property
    def room(self) -> int:
        """The slots that no sequence holds."""
        return self.pool.free_count + len(self._idle)

    def is_shared(self, slot: int) -> bool:
        return self._holders[slot] > 1

    def require_room(self, count: int) -> None:
        if count > self.room:
            raise ContextOverflowError(
                f"the cache has room for {self.room} more of its {self.pool.size} tokens, not {count}; "
                "close a sequence, or raise cache_tokens"
            )

    def require_context(self, length: int) -> None:
        if length > self.context_length:
            raise ContextOverflowError(f"{length} tokens do not fit in the context of {self.context_length}")

    def open(self, sequence: SequenceState, scope: Prefix | None = None) -> None:
        """With a scope, it shares its prefixes with the sequences of an equal one, until it is edited."""
        if not self._free_rows:
            raise ContextOverflowError(
                f"all {self.max_sequences} sequences are in use; close one, or raise max_sequences"
            )
        sequence.row, sequence.prefix, sequence.published = self._free_rows.pop(), scope, 0

    def close(self, sequence: SequenceState) -> None:
        if sequence.row is not None:
            self.publish(sequence)
            self.truncate(sequence, 0)
            self._free_rows.append(sequence.row)
            sequence.row = None

    def fork(self, source: SequenceState, copy: SequenceState) -> None:
        self.open(copy)
        self._hold(source.slots)
        copy.slots, copy.tokens, copy.positions = list(source.slots), list(source.tokens), list(source.positions)

    def reuse(self, sequence: SequenceState, tokens: Iterable[int]) -> None:
        """Give an empty sequence as many of its first tokens as the index has."""
        for token in tokens:
            if not (found := self._index.find(sequence.prefix, token)):
                break
            sequence.prefix = found[0]
            sequence.slots.append(found[1])
            sequence.tokens.append(token)
        self._hold(sequence.slots)
        sequence.positions, sequence.published = list(range(len(sequence))), len(sequence)

    def extend(self, sequence: SequenceState, tokens: Sequence[int], positions: Iterable[int] | None = None) -> None:
        """Give slots to tokens, whose positions follow the last one by default. The caller must fill those slots."""
        self.require_context(len(sequence) + len(tokens))
        self.require_room(len(tokens))
        first, last_slot = (sequence.positions[-1] + 1, sequence.slots[-1]) if sequence.slots else (0, None)
        sequence.slots += self._take(len(tokens), last_slot)
        sequence.tokens += tokens
        sequence.positions += range(first, first + len(tokens)) if positions is None else positions

    def publish(self, sequence: SequenceState) -> None:
        """Let other sequences find this one's tokens.

        That may be done before the step that fills their slots, since each layer writes before it attends.
        """
        if sequence.prefix is None:
            return
        for at in range(sequence.published, len(sequence)):
            sequence.prefix, displaced = self._index.add(sequence.prefix, sequence.tokens[at], sequence.slots[at])
            if displaced is not None and displaced in self._idle:
                self._evict(displaced)
        sequence.published = len(sequence)

    def truncate(self, sequence: SequenceState, length: int) -> None:
        self._release(sequence.slots[length:])
        del sequence.slots[length:], sequence.tokens[length:], sequence.positions[length:]
        sequence.uploaded = min(sequence.uploaded, length)
        if length < sequence.published:
            sequence.prefix = None

    def retract(self, sequence: SequenceState, length: int) -> None:
        """Truncate after a step that failed, which may have filled neither the later slots nor the table."""
        for slot in sequence.slots[length:]:
            self._index.forget(slot)
        self.truncate(sequence, length)
        sequence.prefix, sequence.uploaded = None, 0

    def rearrange(
        self, sequence: SequenceState, places: Sequence[int | None], *, owns_last: bool = False
    ) -> list[Move]:
        """Give each entry a new position, or with None remove it. The caller must make the moves.

        An entry that moves gets a slot of its own first. With `owns_last`, so does the last one.
        """
        kept = [(place, at) for at, place in enumerate(places) if place is not None]
        kept.sort()
        slots, last = list(sequence.slots), len(sequence) - 1 if owns_last else None
        changed = [(place, at) for place, at in kept if place != sequence.positions[at] or at == last]
        for place, at in changed:
            if not 0 <= place <= max(MOST_POSITION, sequence.positions[at]):
                raise ValueError(f"a position would become {place}, and they must be from 0 to {MOST_POSITION}")
        shared = [at for _, at in changed if self.is_shared(slots[at])]
        removed = [slot for slot, place in zip(slots, places, strict=True) if place is None]
        self.require_room(len(shared) - sum(not self.is_shared(slot) for slot in removed))

        self._release(removed)
        for at, copy in zip(shared, self._take(len(shared), None), strict=True):
            self._holders[slots[at]] -= 1
            slots[at] = copy
        moves = [Move(sequence.slots[at], slots[at], place - sequence.positions[at]) for place, at in changed]
        for move in moves:
            self._index.forget(move.target)
        sequence.slots, sequence.tokens = [slots[at] for _, at in kept], [sequence.tokens[at] for _, at in kept]
        sequence.positions = [place for place, _ in kept]
        sequence.prefix, sequence.uploaded = None, 0
        return [move for move in moves if move.distance or move.source != move.target]

    def _take(self, count: int, after: int | None) -> list[int]:
        while self.pool.free_count < count:
            self._evict(next(iter(self._idle)))
        taken = self.pool.take(count, after)
        self._hold(taken)
        return taken

    def _hold(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] += 1
            self._idle.pop(slot, None)

    def _release(self, slots: Sequence[int]) -> None:
        # From the end, so that a prefix is evicted after all that follows it.
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if self._holders[slot]:
                continue
            if slot in self._index:
                self._idle[slot] = None
            else:
                self.pool.give_back(slot)
        while len(self._idle) > self._most_idle:
            self._evict(next(iter(self._idle)))

    def _evict(self, slot: int) -> None:
        del self._idle[slot]
        self._index.forget(slot)
        self.pool.give_back(slot)
