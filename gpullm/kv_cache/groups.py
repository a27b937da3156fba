"""The cache groups that keep only a sequence's latest tokens: sliding windows, and recurrent states.

Each has a small pool of its own. Each of its slots is attached to a token's slot in the main pool, and so is shared,
found and freed with that. A sequence references only the slots that it needs to go on. Those that it has passed stay
until they are evicted, and a sequence can resume from any length whose slots are still there: a checkpoint.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import numpy as np

from gpullm.kv_cache.metadata import BatchMetadata, GroupMetadata, integers
from gpullm.kv_cache.pool import SlotPool
from gpullm.kv_cache.sequence import Move, ScheduledChunk, SequenceState
from gpullm.kv_cache.spec import CacheSpec

NO_SLOT = -1

# The priorities of slots that no sequence references. The lowest is evicted first, and in each the least recently used.
PASSED, CHECKPOINT, REUSE_CHECKPOINT = range(3)

_MIN_SPARE_STATES = 8
# By priority.
_EVICTABLE_STATES_ON_HOST = 4, 12, 32
_EVICTABLE_WINDOWS_ON_HOST = 2, 0, 16


class CacheGroup(ABC):
    """The slots of one cache group. Its methods take slots of the main pool, unless they say otherwise.

    The pool is sized for the most that its sequences can reference, so none ever waits for it.
    """

    def __init__(self, spec: CacheSpec, size: int, batch_tokens: int, draft_states: int, *, is_on_host: bool) -> None:
        self.spec, self.pool, self._draft_states = spec, SlotPool(size), draft_states
        self.attached: dict[int, int] = {}  # from a token's slot to the one here
        self.before_loss: Callable[[CacheSpec, int], None] = lambda spec, slot: None  # as `KVCacheManager.watch` says
        self._ref_counts: Counter[int] = Counter()
        self._priorities: dict[int, int] = {}  # if above `PASSED`
        self._evictable: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(3)]
        # Old checkpoints for reuse must leave room for the rest.
        self._max_evictable = self._max_evictable_on_host(batch_tokens) if is_on_host else (size, size, size * 3 // 4)

    @property
    @abstractmethod
    def reach(self) -> int:
        """How many of the latest tokens a sequence needs."""

    @staticmethod
    @abstractmethod
    def size_for(spec: CacheSpec, sequences: int, context_length: int, batch_tokens: int, draft_states: int) -> int:
        """Return how many slots so many sequences need."""

    @property
    def room(self) -> int:
        """The number of slots that are free or evictable."""
        return self.pool.free_count + sum(map(len, self._evictable))

    def room_for_drafts(self, sequences: int) -> int | None:
        """Return how many draft tokens a step of so many sequences may have, if the group limits that."""
        return None

    def first_needed(self, sequence: SequenceState, length: int) -> int:
        """Return the first entry that a sequence of this length needs. Divided positions bring no more into reach."""
        if length <= sequence.encoder_length:
            return length
        horizon = sequence.views[self.spec].horizon
        near = bisect_right(sequence.positions, sequence.positions[length - 1] - self.reach, hi=length)
        return max(near, length - self.reach, sequence.encoder_length, horizon if horizon < length else 0)

    def resumable(self, sequence: SequenceState, length: int) -> range:
        """Return the entries to hold to resume from this length, or else from the latest checkpoint before it."""
        while (run := self._available(sequence, length)).start > self.first_needed(sequence, length):
            length = run.start - 1
        return run

    def hold(self, sequence: SequenceState, entries: range) -> None:
        """Make a sequence reference these entries' slots, in place of those that it did."""
        view = sequence.views[self.spec]
        old, view.held = view.held, entries
        self._reference(_slots_outside(sequence, entries, old))
        self._release(_slots_outside(sequence, old, entries))
        view.uploaded = min(view.uploaded, entries.stop) if entries.start >= old.start else 0

    def recent(self, sequence: SequenceState) -> list[int]:
        """Return a sequence's slots here, after the one that lets it run its last token again if that is still here."""
        if not len(sequence):
            return []
        first = max(self._available(sequence, len(sequence) - 1).start, sequence.views[self.spec].horizon)
        return [self.attached[slot] for slot in sequence.slots[first:]]

    def adopt(self, sequence: SequenceState, entries: Sequence[int]) -> list[int]:
        """Return new slots here for the last entries of a sequence that has none, for the caller to fill."""
        slots = [sequence.slots[at] for at in entries]
        self._attach(slots)
        self.keep(slots, CHECKPOINT)
        self._hand_over(sequence, slots)
        return [self.attached[slot] for slot in slots]

    @contextmanager
    def restoring(self, sequence: SequenceState, entries: range) -> Iterator[list[int]]:
        """Add entries to the checkpoint that a sequence holds. Yield each one's new slot here, for the block to fill.

        An entry that had one already has `NO_SLOT`.
        """
        slots, held = sequence.slots[entries.start : entries.stop], sequence.views[self.spec].held
        missing = {slot for slot in slots if slot not in self.attached}
        self._attach(slots)
        try:
            yield [self.attached[slot] if slot in missing else NO_SLOT for slot in slots]
        except BaseException:
            self._release(slots)
            for slot in missing:
                self.evict(slot)
            raise
        self.keep(slots, REUSE_CHECKPOINT)
        self.hold(sequence, range((held or entries).start, entries.stop))
        self._release(slots)

    def keep(self, slots: Iterable[int], priority: int) -> None:
        """Raise the priority of referenced slots, which someone may want to resume from."""
        for slot in slots:
            self._priorities[slot] = max(priority, self._priorities.get(slot, PASSED))

    def evict(self, slot: int) -> None:
        """Free what is attached to a slot that no sequence references, if anything is."""
        if slot in self.attached:
            self.before_loss(self.spec, slot)
            del self._evictable[self._priorities.pop(slot, PASSED)][slot]
            self.pool.free(self.attached.pop(slot))

    @contextmanager
    def stepping(self, chunks: Sequence[ScheduledChunk], batch: BatchMetadata) -> Iterator[GroupMetadata]:
        """Allocate for the step that computes these chunks, and yield what the device must know of it.

        Afterwards the sequences are at the ends of their chunks, or after a failure no further than their starts.
        """
        starts = []
        for chunk in chunks:
            held = chunk.sequence.views[self.spec].held
            assert held.stop == chunk.entries.start, "a sequence must first be recomputed up to its chunk"
            starts.append(self.attached[chunk.sequence.slots[held[-1]]] if held else NO_SLOT)
        filled = self._attach_for_step(chunks)
        try:
            slots = [self.attached.get(chunk.sequence.slots[at], NO_SLOT) for chunk in chunks for at in chunk.entries]
            yield self._metadata(chunks, batch, starts, integers(slots))
        except BaseException:
            self._release(filled)
            for slot in filled:
                self.evict(slot)
            for chunk in chunks:
                self.hold(chunk.sequence, self.resumable(chunk.sequence, chunk.entries.start))
            raise
        for chunk in chunks:
            self.hold(chunk.sequence, self._available(chunk.sequence, chunk.entries.stop))
        self._release(filled)

    def begin_edit(self, sequence: SequenceState, staying: Iterable[int]) -> list[int]:
        """Take over a sequence's references to the entries that an edit keeps. Return them, for `end_edit`."""
        held = sequence.views[self.spec].held
        kept = [sequence.slots[at] for at in staying if at in held]
        self._reference(kept)
        self.hold(sequence, range(0))
        return kept

    def end_edit(self, sequence: SequenceState, kept: Sequence[int], moves: Iterable[Move]) -> list[Move]:
        """Follow an edit's moves in the main pool, and return the moves of slots here that go with them."""
        targets, own_moves = {slot: slot for slot in kept}, []
        for source, target, distance in moves:
            if source in targets:
                targets[source], old = target, self.attached[source]
                if self._ref_counts[source] == 1:
                    self._transfer(source, target)
                else:
                    self._release([source])
                    self._attach([target])
                own_moves.append(Move(old, self.attached[target], distance))
            elif source == target:
                self.evict(source)
        self._hand_over(sequence, list(targets.values()))
        return [move for move in own_moves if move.distance or move.source != move.target]

    @abstractmethod
    def _max_evictable_on_host(self, batch_tokens: int) -> Sequence[int]:
        """Return how many slots of each priority are kept on the host, where a page costs nothing until it is used."""

    @abstractmethod
    def _attach_for_step(self, chunks: Sequence[ScheduledChunk]) -> list[int]:
        """Attach to the tokens' slots that the step is to fill, reference those, and return them."""

    @abstractmethod
    def _metadata(
        self, chunks: Sequence[ScheduledChunk], batch: BatchMetadata, starts: Sequence[int], slots: np.ndarray
    ) -> GroupMetadata:
        """Return a step's metadata, from the slots here that each chunk starts from and that each token fills."""

    @property
    def _idle_count(self) -> int:
        """The number of slots that can be had without evicting a checkpoint."""
        return self.pool.free_count + len(self._evictable[PASSED])

    def _reserve(self, drafts: int) -> int:
        """Return how many slots no checkpoint may take, in a step with so many draft tokens."""
        return 0

    def _available(self, sequence: SequenceState, length: int) -> range:
        """Return those of the needed entries that are here, from the last back to the first gap."""
        first, start, held = self.first_needed(sequence, length), length, sequence.views[self.spec].held
        while start > first and sequence.slots[start - 1] in self.attached:
            start = held.start if start - 1 in held else start - 1
        return range(max(first, start), length)

    def _hand_over(self, sequence: SequenceState, slots: Sequence[int]) -> None:
        """Turn references to these into the sequence's own. What else is still here must not decide what it sees."""
        present, view = set(slots), sequence.views[self.spec]
        start = stop = next((at + 1 for at in reversed(range(len(sequence))) if sequence.slots[at] in present), 0)
        while start and sequence.slots[start - 1] in present:
            start -= 1
        view.horizon = 0
        if start > self.first_needed(sequence, stop):
            view.horizon = start
        self.hold(sequence, self._available(sequence, stop))
        self._release(slots)

    def _attach(self, slots: Sequence[int], drafts: int = 0) -> None:
        self._reference(slots)
        if not (missing := [slot for slot in slots if slot not in self.attached]):
            return
        # Only here is anything evicted, so a sequence can still go back to what a step has just passed.
        for priority, evictable in enumerate(self._evictable):
            # Every open sequence may have a checkpoint that it is about to go back to.
            while len(evictable) > self._max_evictable[priority] + len(self._ref_counts) * (priority == CHECKPOINT):
                self.evict(next(iter(evictable)))
        for evictable in self._evictable[CHECKPOINT:]:
            while evictable and self._idle_count < len(missing) + self._reserve(drafts):
                self.evict(next(iter(evictable)))
        while self._evictable[PASSED] and self.pool.free_count < len(missing):
            self.evict(next(iter(self._evictable[PASSED])))
        after = None
        for slot in missing:
            (after,) = self.pool.allocate(1, self.attached.get(slot - 1, after))
            self.attached[slot] = after

    def _transfer(self, source: int, target: int) -> None:
        self.before_loss(self.spec, source)
        self.attached[target], self._ref_counts[target] = self.attached.pop(source), self._ref_counts.pop(source)
        self._priorities.pop(source, None)

    def _reference(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._ref_counts[slot] += 1
            self._evictable[self._priorities.get(slot, PASSED)].pop(slot, None)

    def _release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                del self._ref_counts[slot]
                self._evictable[self._priorities.get(slot, PASSED)][slot] = None


class SlidingWindowGroup(CacheGroup):
    """The keys and values of the layers that have a sliding window of one size. Each token of a step gets a slot.

    The latest slots that were passed are there anyway, so only a checkpoint for reuse keeps anything: a whole window.
    """

    @property
    def reach(self) -> int:
        return self.spec.window

    @staticmethod
    def size_for(spec: CacheSpec, sequences: int, context_length: int, batch_tokens: int, draft_states: int) -> int:
        return (sequences + 1) * min(spec.window, context_length) + batch_tokens  # with a window for one checkpoint

    def reading(self, chunks: Sequence[ScheduledChunk], batch: BatchMetadata) -> GroupMetadata:
        """Return the metadata of a step that stores nothing here, so that its tokens have no slots."""
        return self._metadata(chunks, batch, (), np.zeros_like(batch.tokens))

    def _max_evictable_on_host(self, batch_tokens: int) -> Sequence[int]:
        return [count * self.spec.window + batch_tokens for count in _EVICTABLE_WINDOWS_ON_HOST]

    def _attach_for_step(self, chunks: Sequence[ScheduledChunk]) -> list[int]:
        slots = [chunk.sequence.slots[at] for chunk in chunks for at in chunk.entries]
        self._attach(slots)
        for chunk in chunks:
            sequence = chunk.sequence
            for length in chunk.reached(sequence.reuse_checkpoints):
                self.keep(sequence.slots[self.first_needed(sequence, length) : length], REUSE_CHECKPOINT)
        return slots

    def _metadata(
        self, chunks: Sequence[ScheduledChunk], batch: BatchMetadata, starts: Sequence[int], slots: np.ndarray
    ) -> GroupMetadata:
        """Return the windows' spans in the group's own slot table, which has the same indexes as the main one."""
        span_starts: list[int] = []
        patches = []
        for chunk in chunks:
            sequence, entries, view = chunk.sequence, chunk.entries, chunk.sequence.views[self.spec]
            row_start = int(batch.table_indexes[len(span_starts)]) - entries.start
            if (first := max(view.uploaded, view.held.start)) < entries.start:
                missing = [self.attached[slot] for slot in sequence.slots[first : entries.start]]
                patches.append((row_start + first, integers(missing)))
            view.uploaded = entries.stop
            span_starts += (row_start + max(view.held.start, self._first_seen(sequence, at)) for at in entries)
        return GroupMetadata(slots, np.column_stack([integers(span_starts), batch.table_indexes + 1]), patches)

    def _first_seen(self, sequence: SequenceState, entry: int) -> int:
        """Return the first entry that this one attends to."""
        return self.first_needed(sequence, entry + 1)


class ChunkedGroup(SlidingWindowGroup):
    """The keys and values of the layers with chunked attention, in which a token sees only those of its own chunk.

    It keeps a whole window, since a context shift moves the chunks' borders.
    """

    def _first_seen(self, sequence: SequenceState, entry: int) -> int:
        position = sequence.positions[entry]
        border = bisect_left(sequence.positions, position - position % self.spec.window, hi=entry)
        return max(border, super()._first_seen(sequence, entry))


class RecurrentGroup(CacheGroup):
    """The recurrent states. A slot has every layer's state after its token.

    Few tokens get one: the last, those that may be taken back, and those at checkpoints. Each draft token takes one,
    so some are reserved for drafts, which then never evict a checkpoint.
    """

    reach = 1

    @staticmethod
    def size_for(spec: CacheSpec, sequences: int, context_length: int, batch_tokens: int, draft_states: int) -> int:
        # In one step, each sequence may leave a state that is still needed.
        return sequences + max(sequences, _MIN_SPARE_STATES) + draft_states

    def room_for_drafts(self, sequences: int) -> int:
        return min(self.room - sequences, max(self._draft_states, self._idle_count - sequences))

    def _reserve(self, drafts: int) -> int:
        return max(0, self._draft_states - drafts)

    def _max_evictable_on_host(self, batch_tokens: int) -> Sequence[int]:
        return _EVICTABLE_STATES_ON_HOST

    def _attach_for_step(self, chunks: Sequence[ScheduledChunk]) -> list[int]:
        filled: list[int] = []
        for chunk in chunks:
            filled += chunk.sequence.slots[chunk.entries[-1 - chunk.speculative :].start : chunk.entries.stop]
            if chunk.sequence.views[self.spec].held:
                self._update_in_place(chunk, filled[-1])
        drafts = sum(min(chunk.speculative, chunk.length - 1) for chunk in chunks)  # a lone token only runs ahead
        self._attach(filled, drafts)
        for priority, lengths in (
            (REUSE_CHECKPOINT, attrgetter("reuse_checkpoints")),
            (CHECKPOINT, attrgetter("checkpoints")),
        ):
            wanted = [one.sequence.slots[at - 1] for one in chunks for at in one.reached(lengths(one.sequence))]
            # A plain checkpoint never evicts one for reuse. Those nearest to the end come first.
            room = self.room - self._reserve(drafts) - len(self._evictable[REUSE_CHECKPOINT]) * (priority == CHECKPOINT)
            if slots := wanted[max(0, len(wanted) - room) :]:
                self._attach(slots, drafts)
                self.keep(slots, priority)
                filled += slots
        return filled

    def _metadata(
        self, chunks: Sequence[ScheduledChunk], batch: BatchMetadata, starts: Sequence[int], slots: np.ndarray
    ) -> GroupMetadata:
        runs, first = [], 0
        for chunk, start in zip(chunks, starts, strict=True):
            runs.append((first, first := first + chunk.length, start))
        return GroupMetadata(slots, integers(runs))

    def _update_in_place(self, chunk: ScheduledChunk, last: int) -> None:
        """Let the step overwrite the state that it starts from, if nobody may want that again."""
        sequence, view = chunk.sequence, chunk.sequence.views[self.spec]
        previous = sequence.slots[view.held[-1]]
        if view.held.stop in sequence.checkpoints:
            self.keep([previous], CHECKPOINT)
        is_wanted = self._ref_counts[previous] > 1 or previous in self._priorities or chunk.speculative == chunk.length
        if not is_wanted and last not in self.attached:
            self._transfer(previous, last)
            self._release([last])
            view.held = range(0)


GROUPS: dict[str, type[CacheGroup]] = {
    "sliding_window": SlidingWindowGroup,
    "chunked": ChunkedGroup,
    "recurrent": RecurrentGroup,
}
"""The class for each kind of `CacheSpec` but the full one, whose slots are the main pool's."""


def group_size(
    spec: CacheSpec, *, sequences: int, context_length: int, cache_tokens: int, batch_tokens: int, draft_states: int = 0
) -> int:
    """Return the number of slots of a cache group. None has a use for more than the main pool has."""
    if spec.kind not in GROUPS:
        return cache_tokens
    return min(cache_tokens, GROUPS[spec.kind].size_for(spec, sequences, context_length, batch_tokens, draft_states))


def checkpoint_lengths(length: int) -> set[int]:
    """Return checkpoints at exponentially growing distances from the end of a prompt."""
    return {length - distance for distance in (1, *(4 << power for power in range(length.bit_length())))}


def _slots_outside(sequence: SequenceState, entries: range, others: range) -> list[int]:
    before = sequence.slots[entries.start : min(entries.stop, others.start)]
    return before + sequence.slots[max(entries.start, others.stop) : entries.stop]
