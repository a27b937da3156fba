"""Which sequence holds which slots. This is only bookkeeping: it says what a device must do, and does none of it."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpullm.errors import ContextOverflowError, UnsupportedError
from gpullm.memory.annex import LANDMARK, Annex, Snapshots, Windows
from gpullm.memory.batch import Batch, causal_batch, with_states, with_windows
from gpullm.memory.prefixes import Prefix, PrefixIndex
from gpullm.memory.slots import SlotPool
from gpullm.memory.state import VECTOR, Move, SequenceState, Tail

MAX_POSITION = 2**24  # that an edit may give; rotary angles are float32, which has no more whole numbers

_WORTH_A_WAIT = 8  # tokens that need not be computed twice, for a step's delay


class Memory:
    """A slot is free, held by one sequence or several, or idle: kept only in case its prefix comes again.

    A method that raises has changed nothing.
    """

    def __init__(
        self,
        *,
        context_length: int,
        max_sequences: int,
        cache_tokens: int,
        most_idle: int | None = None,
        annex: Annex | None = None,
        learned_positions: int | None = None,
    ) -> None:
        self.context_length, self.max_sequences, self.annex = context_length, max_sequences, annex
        self._learned_positions = learned_positions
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

    def room_for_drafts(self, sequences: int) -> int:
        """In a step of so many. A recurrent model keeps its state after each draft, in case the next is wrong."""
        return self.annex.room - sequences if isinstance(self.annex, Snapshots) else self.room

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

    def resumable(self, sequence: SequenceState, length: int) -> int:
        """The longest length up to this that a sequence can go on from. What follows must be computed again."""
        return self.annex.resumable(sequence, length).stop if self.annex else length

    def require_way_back(self, sequence: SequenceState, length: int) -> None:
        if 0 < length <= sequence.second_part:
            raise UnsupportedError(
                f"the first {sequence.second_part + 1} tokens are the encoder's input and the decoder's start; "
                "remove all of them, or none"
            )
        if VECTOR in sequence.tokens[self.resumable(sequence, length) : length]:
            raise UnsupportedError(
                f"the model has not kept its state after {length} tokens, and cannot compute that again from embeddings"
            )

    def open(self, sequence: SequenceState, scope: Prefix | None = None) -> None:
        """With a scope, it shares its prefixes with the sequences of an equal one, until it is edited."""
        if not self._free_rows:
            raise ContextOverflowError(
                f"all {self.max_sequences} sequences are in use; close one, or raise max_sequences"
            )
        sequence.row, sequence.prefix, sequence.published = self._free_rows.pop(), scope, 0
        sequence.marks, sequence.landmarks, sequence.missed = set(), set(), None

    def close(self, sequence: SequenceState) -> None:
        if sequence.row is not None:
            self.publish(sequence)
            # The next turn starts here. One that was turned away before its first step has shown nothing.
            if self.annex and sequence.prefix is not None and sequence.uploaded:
                self.annex.keep(sequence.slots[sequence.held.start : sequence.held.stop], LANDMARK)
            self.truncate(sequence, 0)
            self._free_rows.append(sequence.row)
            sequence.row = None

    def fork(self, source: SequenceState, copy: SequenceState) -> None:
        self.open(copy)
        self._hold(source.slots)
        copy.slots, copy.tokens, copy.positions = list(source.slots), list(source.tokens), list(source.positions)
        copy.second_part, copy.horizon, copy.is_long = source.second_part, source.horizon, source.is_long
        if self.annex:
            self.annex.hold(copy, source.held)

    def reuse(self, sequence: SequenceState, tokens: Iterable[int], *, at_least: int = 0) -> None:
        """Give an empty sequence as many of its first tokens as the index has and it can go on from, or none."""
        prefixes = [sequence.prefix]
        for token in tokens:
            if not (found := self._index.find(prefixes[-1], token)):
                break
            prefixes.append(found[0])
            sequence.slots.append(found[1])
            sequence.tokens.append(token)
        sequence.positions = list(range(len(sequence)))
        length = self.resumable(sequence, len(sequence)) if len(sequence) >= at_least else 0
        if length < len(sequence):
            # Where two sequences have parted, a third is likely to.
            sequence.landmarks.add(len(sequence))
            sequence.missed = len(sequence), sequence.slots[-1]
        del sequence.slots[length:], sequence.tokens[length:], sequence.positions[length:]
        self._hold(sequence.slots)
        sequence.prefix, sequence.published = prefixes[length], length
        self.go_back(sequence, length)

    def ask_for_prefix(self, sequence: SequenceState, tails: Iterable[Tail]) -> bool:
        """After `reuse`: whether the coming step will leave a much longer prefix to go on from. If it can, it will."""
        length, slot = sequence.missed or (0, None)
        for tail in tails if length >= len(sequence) + _WORTH_A_WAIT else ():
            if length - 1 in tail.entries and tail.sequence.slots[length - 1] == slot:
                tail.sequence.landmarks.add(length)
                return True
        return False

    def extend(self, sequence: SequenceState, tokens: Sequence[int], positions: Sequence[int] | None = None) -> None:
        """Give slots to tokens, whose positions follow the last one by default. The caller must fill those slots."""
        first, last_slot = (sequence.positions[-1] + 1, sequence.slots[-1]) if sequence.slots else (0, None)
        positions = range(first, first + len(tokens)) if positions is None else positions
        self.require_context(len(sequence) + len(tokens))
        if self._learned_positions and positions and positions[-1] >= self._learned_positions:
            raise ContextOverflowError(f"the model has learned {self._learned_positions} positions, and no more")
        self.require_room(len(tokens))
        sequence.slots += self._take(len(tokens), last_slot)
        sequence.tokens += tokens
        sequence.positions += positions

    @contextmanager
    def stepping(self, tails: Sequence[Tail]) -> Iterator[Batch]:
        """Around the step that computes these."""
        batch = causal_batch(tails, self.context_length)
        if not self.annex:
            yield batch
            return
        with self.annex.stepping(tails) as slots:
            if isinstance(self.annex, Windows):
                yield with_windows(batch, tails, slots, self.annex)
            else:
                yield with_states(batch, slots)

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

    def go_back(self, sequence: SequenceState, length: int) -> bool:
        """Hold what it takes to go on from the `resumable` length, and say if that is this one. Later entries stay."""
        if self.annex:
            self.annex.hold(sequence, self.annex.resumable(sequence, min(length, len(sequence))))
        return not self.annex or sequence.held.stop == length

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """What is left may be longer than is `resumable`."""
        if length <= sequence.horizon:
            sequence.horizon = 0
        if length < sequence.second_part:
            sequence.second_part = 0
        self.go_back(sequence, length)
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
        sequence.prefix, sequence.uploaded, sequence.window_uploaded = None, 0, 0

    def rearrange(
        self, sequence: SequenceState, places: Sequence[int | None], *, owned: range = range(0)
    ) -> tuple[list[Move], list[Move]]:
        """Give each entry a new position, or with None remove it. The caller must make the moves, and the annex's.

        An entry that moves gets a slot of its own first, and so do the `owned` ones.
        """
        kept = [(place, at) for at, place in enumerate(places) if place is not None]
        kept.sort()
        slots = list(sequence.slots)
        changed = [(place, at) for place, at in kept if place != sequence.positions[at] or at in owned]
        for place, at in changed:
            if not 0 <= place <= max(MAX_POSITION, sequence.positions[at]):
                raise ValueError(f"a position would become {place}, and they must be from 0 to {MAX_POSITION}")
        shared = [at for _, at in changed if self.is_shared(slots[at])]
        removed = [slot for slot, place in zip(slots, places, strict=True) if place is None]
        self.require_room(len(shared) - sum(not self.is_shared(slot) for slot in removed))

        lifted = self.annex.lift(sequence, (at for _, at in kept)) if self.annex else []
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
        moves = [move for move in moves if move.distance or move.source != move.target]
        return moves, self.annex.land(sequence, lifted, moves) if self.annex else []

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
                self._free(slot)
        while len(self._idle) > self._most_idle:
            self._evict(next(iter(self._idle)))

    def _evict(self, slot: int) -> None:
        del self._idle[slot]
        self._index.forget(slot)
        self._free(slot)

    def _free(self, slot: int) -> None:
        if self.annex:
            self.annex.forget(slot)
        self.pool.give_back(slot)
