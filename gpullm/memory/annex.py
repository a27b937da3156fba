"""What a sequence needs only of its latest tokens: the keys and values of a window, or a recurrent state.

That lives in an annex, a small pool beside the pool of tokens. Each of its slots is attached to a token's slot, and so
is shared, found and freed with that. A sequence holds only the ones that it needs to go on. Those that it has passed
stay until their room is needed, and a sequence can start from, or go back to, any length whose slots are still there.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

from gpullm.memory.slots import SlotPool
from gpullm.memory.state import Move, SequenceState, Tail

NO_SLOT = -1

# What a slot that nobody holds is worth. The lesser go first, and among equals the longest unused.
PASSED, MARKED, LANDMARK = range(3)

_FEWEST_SNAPSHOTS = 8
# Of each worth, where a page costs nothing until it is used.
_IDLE_SNAPSHOTS_ON_HOST = 4, 12, 32
_IDLE_WINDOWS_ON_HOST = 2, 0, 16


class Annex(ABC):
    """It is sized for the most that its sequences can hold, so none ever waits for it. Methods take tokens' slots."""

    def __init__(self, size: int, reach: int, most_idle: Sequence[int] | None) -> None:
        """`reach` is how many of the latest tokens a sequence needs."""
        self.pool, self.reach = SlotPool(size), reach
        self.attached: dict[int, int] = {}  # from a token's slot to the one here
        self._holders: Counter[int] = Counter()
        self._worth: dict[int, int] = {}  # if more than `PASSED`
        self._idle: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(3)]
        self._most_idle = most_idle or (size, size, size * 3 // 4)  # old landmarks must leave room for the rest

    @property
    def room(self) -> int:
        return self.pool.free_count + sum(map(len, self._idle))

    def first_needed(self, sequence: SequenceState, length: int) -> int:
        """Of the entries that the last of so many reaches. Divided positions do not bring more of them into reach."""
        if not length:
            return 0
        near = bisect_right(sequence.positions, sequence.positions[length - 1] - self.reach, hi=length)
        return max(near, length - self.reach, sequence.horizon if sequence.horizon < length else 0)

    def resumable(self, sequence: SequenceState, length: int) -> range:
        """What to hold to go on from this length, or else from the longest before it that can be."""
        while (run := self._available(sequence, length)).start > self.first_needed(sequence, length):
            length = run.start - 1
        return run

    def hold(self, sequence: SequenceState, entries: range) -> None:
        """In place of those that it held."""
        old, sequence.held = sequence.held, entries
        self._hold(_slots_outside(sequence, entries, old))
        self._release(_slots_outside(sequence, old, entries))
        sequence.window_uploaded = min(sequence.window_uploaded, entries.stop) if entries.start >= old.start else 0

    def recent(self, sequence: SequenceState) -> list[int]:
        """The slots that it holds, after the one that lets it run its last token again if that is still here."""
        first = max(self._available(sequence, len(sequence) - 1).start, sequence.horizon) if len(sequence) else 0
        return [self.attached[slot] for slot in sequence.slots[first:]]

    def adopt(self, sequence: SequenceState, entries: Sequence[int]) -> list[int]:
        """Slots for these entries of a sequence that holds none, for the caller to fill. It goes on from the last."""
        slots = [sequence.slots[at] for at in entries]
        self._attach(slots)
        self.keep(slots, MARKED)
        self._settle(sequence, slots)
        return [self.attached[slot] for slot in slots]

    def keep(self, slots: Iterable[int], worth: int) -> None:
        """Of slots that are held: someone may want to go on from them."""
        for slot in slots:
            self._worth[slot] = max(worth, self._worth.get(slot, PASSED))

    def forget(self, slot: int) -> None:
        if slot in self.attached:
            del self._idle[self._worth.pop(slot, PASSED)][slot]
            self.pool.give_back(self.attached.pop(slot))

    @contextmanager
    def stepping(self, tails: Sequence[Tail]) -> Iterator[list[list[int]]]:
        """Gives, for each tail, the slot that it starts from and then one for each token to fill, or `NO_SLOT`.

        Afterwards the sequences are at the ends of their tails, or after a failure no further than their starts.
        """
        for tail in tails:
            assert tail.sequence.held.stop == tail.entries.start, "a sequence must first catch up"
        sequences = [tail.sequence for tail in tails]
        starts = [self.attached[one.slots[one.held[-1]]] if one.held else NO_SLOT for one in sequences]
        filled = self._attach_for_step(tails)
        try:
            yield [
                [start, *(self.attached.get(tail.sequence.slots[at], NO_SLOT) for at in tail.entries)]
                for start, tail in zip(starts, tails, strict=True)
            ]
        except BaseException:
            self._release(filled)
            for slot in filled:
                self.forget(slot)
            for tail in tails:
                self.hold(tail.sequence, self.resumable(tail.sequence, tail.entries.start))
            raise
        for tail in tails:
            self.hold(tail.sequence, self._available(tail.sequence, tail.entries.stop))
        self._release(filled)

    def lift(self, sequence: SequenceState, staying: Iterable[int]) -> list[int]:
        """Before an edit that keeps these entries. Gives what `land` takes."""
        lifted = [sequence.slots[at] for at in staying if at in sequence.held]
        self._hold(lifted)
        self.hold(sequence, range(0))
        return lifted

    def land(self, sequence: SequenceState, lifted: Sequence[int], moves: Iterable[Move]) -> list[Move]:
        """After the edit, which moved tokens' slots like this. Gives the moves that go with those."""
        targets, own_moves = {slot: slot for slot in lifted}, []
        for source, target, distance in moves:
            if source in targets:
                targets[source], old = target, self.attached[source]
                if self._holders[source] == 1:
                    self._transfer(source, target)
                else:
                    self._release([source])
                    self._attach([target])
                own_moves.append(Move(old, self.attached[target], distance))
            elif source == target:
                self.forget(source)
        self._settle(sequence, list(targets.values()))
        return [move for move in own_moves if move.distance or move.source != move.target]

    @abstractmethod
    def _attach_for_step(self, tails: Sequence[Tail]) -> list[int]:
        """Gives the tokens' slots that it has attached to, and holds."""

    def _available(self, sequence: SequenceState, length: int) -> range:
        """Those of the needed entries that are here, from the last back to the first gap."""
        first, start = self.first_needed(sequence, length), length
        while start > first and sequence.slots[start - 1] in self.attached:
            start = sequence.held.start if start - 1 in sequence.held else start - 1
        return range(max(first, start), length)

    def _settle(self, sequence: SequenceState, slots: Sequence[int]) -> None:
        """Turn a hold on these into the sequence's own. Whatever else is still here must not decide what it sees."""
        present = set(slots)
        start = stop = next((at + 1 for at in reversed(range(len(sequence))) if sequence.slots[at] in present), 0)
        while start and sequence.slots[start - 1] in present:
            start -= 1
        sequence.horizon = 0
        if start > self.first_needed(sequence, stop):
            sequence.horizon = start
        self.hold(sequence, self._available(sequence, stop))
        self._release(slots)

    def _attach(self, slots: Sequence[int]) -> None:
        self._hold(slots)
        if not (missing := [slot for slot in slots if slot not in self.attached]):
            return
        # Only here is anything evicted, so what a step has just passed can still be gone back to.
        for worth, idle in enumerate(self._idle):
            # Every open sequence may have a mark that it is about to go back to.
            while len(idle) > self._most_idle[worth] + len(self._holders) * (worth == MARKED):
                self.forget(next(iter(idle)))
        for idle in self._idle:
            while idle and self.pool.free_count < len(missing):
                self.forget(next(iter(idle)))
        after = None
        for slot in missing:
            (after,) = self.pool.take(1, self.attached.get(slot - 1, after))
            self.attached[slot] = after

    def _transfer(self, source: int, target: int) -> None:
        self.attached[target], self._holders[target] = self.attached.pop(source), self._holders.pop(source)
        self._worth.pop(source, None)

    def _hold(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] += 1
            self._idle[self._worth.get(slot, PASSED)].pop(slot, None)

    def _release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                self._idle[self._worth.get(slot, PASSED)][slot] = None


class Windows(Annex):
    """Each token of a step gets a slot, for its keys and values in the layers that have a window.

    The latest that were passed are there anyway, so a mark needs nothing more. A landmark keeps a whole window.
    """

    def __init__(self, size: int, window: int, step_tokens: int, *, is_lazy: bool = False) -> None:
        """`is_lazy` is for a pool whose pages cost nothing until they are used."""
        most_idle = [count * window + step_tokens for count in _IDLE_WINDOWS_ON_HOST]
        super().__init__(size, window, most_idle if is_lazy else None)

    @staticmethod
    def size_for(window: int, sequences: int, step_tokens: int) -> int:
        """With one to spare, for a landmark."""
        return (sequences + 1) * window + step_tokens

    def _attach_for_step(self, tails: Sequence[Tail]) -> list[int]:
        slots = [tail.sequence.slots[at] for tail in tails for at in tail.entries]
        self._attach(slots)
        for tail in tails:
            sequence = tail.sequence
            for length in tail.reached(sequence.landmarks):
                self.keep(sequence.slots[self.first_needed(sequence, length) : length], LANDMARK)
        return slots


class Snapshots(Annex):
    """A slot has every layer's state after its token. Few tokens get one: the last, the drafts, and those at marks."""

    def __init__(self, size: int, *, is_lazy: bool = False) -> None:
        super().__init__(size, 1, _IDLE_SNAPSHOTS_ON_HOST if is_lazy else None)

    @staticmethod
    def size_for(sequences: int) -> int:
        """In one step, every sequence may leave a state that another still needs."""
        return sequences + max(sequences, _FEWEST_SNAPSHOTS)

    def _attach_for_step(self, tails: Sequence[Tail]) -> list[int]:
        filled: list[int] = []
        for tail in tails:
            filled += tail.sequence.slots[tail.entries.stop - 1 - tail.drafts : tail.entries.stop]
            if tail.sequence.held:
                self._go_on_in_place(tail.sequence, filled[-1])
        self._attach(filled)
        for worth, lengths in ((LANDMARK, attrgetter("landmarks")), (MARKED, attrgetter("marks"))):
            wanted = [tail.sequence.slots[at - 1] for tail in tails for at in tail.reached(lengths(tail.sequence))]
            # A mere mark never takes a landmark's place. Those nearest to the end come first.
            room = self.room - (len(self._idle[LANDMARK]) if worth == MARKED else 0)
            if slots := wanted[max(0, len(wanted) - room) :]:
                self._attach(slots)
                self.keep(slots, worth)
                filled += slots
        return filled

    def _go_on_in_place(self, sequence: SequenceState, last: int) -> None:
        """If nobody wants the state that the step starts from."""
        previous = sequence.slots[sequence.held[-1]]
        if sequence.held.stop in sequence.marks:
            self.keep([previous], MARKED)
        if self._holders[previous] == 1 and previous not in self._worth and last not in self.attached:
            self._transfer(previous, last)
            self._release([last])
            sequence.held = range(0)


def ladder(length: int) -> set[int]:
    """Marks for a prompt. The nearest before any token is hardly further from it than that is from the end."""
    return {length - distance for distance in (1, *(4 << rung for rung in range(length.bit_length())))}


def _slots_outside(sequence: SequenceState, entries: range, others: range) -> list[int]:
    before = sequence.slots[entries.start : min(entries.stop, others.start)]
    return before + sequence.slots[max(entries.start, others.stop) : entries.stop]
