"""The bookkeeping against plain lists, with a pretend device that does just what it is told."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from gpullm import ContextOverflowError
from gpullm.memory import Memory, SequenceState, Snapshots, Tail, Windows, ladder

CONTEXT, SEQUENCES, SLOTS, WINDOW, STEP = 40, 5, 120, 6, 20


class Failure(Exception):
    pass


class World:
    """An entry is its position, its token, and a digest of its scope and of all that it saw when it was computed.

    The device keeps each entry in the cache, and again in the annex. A model with windows sees the latest entries
    there too, and a recurrent one the last.
    """

    def __init__(self, seed, kind):
        self.random, self.kind = np.random.default_rng(seed), kind
        self.annex = {
            "windows": Windows(Windows.size_for(WINDOW, SEQUENCES, STEP), WINDOW, STEP, is_lazy=seed % 2),
            "states": Snapshots(Snapshots.size_for(SEQUENCES), is_lazy=seed % 2),
        }.get(kind)
        sizes = {"context_length": CONTEXT, "max_sequences": SEQUENCES, "cache_tokens": SLOTS}
        self.memory = Memory(**sizes, most_idle=20 if seed % 3 == 0 else None, annex=self.annex)
        self.cache, self.annexed = [None] * SLOTS, [None] * (self.annex.pool.size if self.annex else 0)
        self.table, self.window_table = np.full((2, SEQUENCES * CONTEXT), -1)
        self.lists, self.scopes, self.counts = {}, {}, Counter()

    def choice(self):
        return list(self.lists)[self.random.integers(len(self.lists))]

    def tokens(self):
        """Mostly zeros, so that prefixes recur."""
        return (self.random.random(self.random.integers(1, 16)) < 0.1).astype(int).tolist()

    def expect(self, sequence, entries):
        own = self.lists[sequence]
        for at in entries:
            position, near = sequence.positions[at], own[max(0, at - 1) : at] if self.kind == "states" else []
            if self.kind == "windows":
                first = max(at + 1 - WINDOW, sequence.horizon if sequence.horizon <= at else 0)
                near = [entry for entry in own[first:at] if position - entry[0] < WINDOW]
            own[at : at + 1] = [(position, sequence.tokens[at], hash((self.scopes[sequence], *own[:at], *near)))]

    def open(self):
        sequence, scope, tokens = SequenceState(), [None, "one", "other"][self.random.integers(3)], self.tokens()
        self.memory.open(sequence, scope)
        self.lists[sequence], self.scopes[sequence] = [], scope
        if scope:
            self.memory.reuse(sequence, tokens)
            assert sequence.tokens == tokens[: len(sequence)] and self.memory.go_back(sequence, len(sequence))
            self.expect(sequence, range(len(sequence)))
            self.counts["reused"] += len(sequence)

    def fork(self):
        source, copy = self.choice(), SequenceState()
        self.memory.fork(source, copy)
        self.lists[copy], self.scopes[copy] = list(self.lists[source]), self.scopes[source]

    def close(self):
        self.memory.close(sequence := self.choice())
        del self.lists[sequence]

    def truncate(self, sequence=None, length=None):
        if sequence is None:
            length = self.random.integers(len(sequence := self.choice()) + 1)
        self.memory.truncate(sequence, length)
        del self.lists[sequence][length:]

    def catch_up(self, sequence):
        while not self.memory.go_back(sequence, len(sequence)):
            missing = range(sequence.held.stop, len(sequence))
            # The engine catches up only its callers' sequences, which are never in the prefix index.
            if self.scopes[sequence] or any(self.memory.is_shared(sequence.slots[at]) for at in missing):
                self.rearrange(sequence, sequence.positions, owned=missing)
            self.run([Tail(sequence, len(missing[:STEP]), 0, short_by=len(missing[STEP:]))])
            self.counts["caught up"] += 1

    def step(self):
        chosen, tails = [sequence for sequence in self.lists if self.random.random() < 0.6], []
        for sequence in chosen:
            self.catch_up(sequence)
        for sequence in chosen:
            if tokens := self.tokens()[: STEP - sum(tail.length for tail in tails)]:
                with suppress(ContextOverflowError):
                    self.memory.extend(sequence, tokens)
                    self.memory.publish(sequence)
                    sequence.marks = ladder(len(sequence)) if self.random.random() < 0.5 else set()
                    sequence.landmarks = {self.random.integers(CONTEXT)}
                    spare = self.memory.room_for_drafts(len(chosen)) - sum(tail.drafts for tail in tails)
                    drafts = max(0, min(self.random.integers(-4, 4), len(tokens) - 1, spare))
                    tails.append(Tail(sequence, len(tokens), 1, drafts))
        try:
            if tails:
                self.run(tails, fails=self.random.random() < 0.1)
        except Failure:
            for tail in tails:
                self.memory.retract(tail.sequence, len(self.lists[tail.sequence]))
            return
        for sequence, _, _, drafts, _ in tails:
            self.truncate(sequence, len(sequence) - self.random.integers(drafts + 1))
            assert not self.annex or sequence.held.stop == len(sequence)

    def run(self, tails, fails=False):
        with self.memory.stepping(tails) as batch:
            if fails:
                for slot in batch.annex_slots[batch.annex_slots >= 0]:
                    self.annexed[slot] = "half written"
                raise Failure
            for table, patches in ((self.table, batch.table_patches), (self.window_table, batch.window_patches)):
                for start, slots in patches:
                    table[start : start + len(slots)] = slots
            self.table[batch.table_indexes] = batch.slots
            if self.kind == "windows":
                self.window_table[batch.table_indexes] = batch.annex_slots
            sources = {first: source for first, _, source in batch.runs} if self.kind == "states" else {}
            near, entry = [], None
            for row, scope in enumerate(self.scopes[tail.sequence] for tail in tails for _ in tail.entries):
                seen = [self.cache[slot] for slot in self.table[slice(*batch.spans[row])][:-1]]
                if self.kind == "windows":
                    near = [self.annexed[slot] for slot in self.window_table[slice(*batch.window_spans[row])][:-1]]
                elif self.kind == "states":
                    near = [self.annexed[sources[row]]][: int(sources[row] >= 0)] if row in sources else [entry]
                entry = int(batch.positions[row]), int(batch.tokens[row]), hash((scope, *seen, *near))
                self.cache[batch.slots[row]] = entry
                if self.annex and batch.annex_slots[row] >= 0:
                    self.annexed[batch.annex_slots[row]] = entry
        for tail in tails:
            self.expect(tail.sequence, tail.entries)

    def edit(self):
        sequence, (start, stop) = self.choice(), sorted(self.random.integers(0, CONTEXT, 2))
        delta, kind = int(self.random.integers(-8, 9)), self.random.integers(3)
        change = [lambda at: None, lambda at: at + delta, lambda at: at // 3][kind]
        self.catch_up(sequence)
        self.rearrange(sequence, [change(at) if start <= at < stop else at for at in sequence.positions])

    def rearrange(self, sequence, places, owned=range(0)):
        all_moves = self.memory.rearrange(sequence, places, owned=owned)
        for cache, moves in zip((self.cache, self.annexed), all_moves, strict=True):
            for source, target, distance in moves:
                position, *rest = cache[source]
                cache[target] = position + distance, *rest
        moved = [(at, *rest) for at, (_, *rest) in zip(places, self.lists[sequence], strict=True) if at is not None]
        self.lists[sequence] = sorted(moved, key=lambda entry: entry[0])

    def check(self):
        for sequence, entries in self.lists.items():
            assert [self.cache[slot] for slot in sequence.slots] == entries
            assert list(zip(sequence.positions, sequence.tokens, strict=True)) == [entry[:2] for entry in entries]
        held = Counter(slot for sequence in self.lists for slot in sequence.slots)
        assert list(self.memory._holders) == [held[slot] for slot in range(SLOTS)]
        assert self.memory.room == SLOTS - len(held)
        if self.annex:
            held = Counter(sequence.slots[at] for sequence in self.lists for at in sequence.held)
            assert self.annex._holders == held and self.annex.room == self.annex.pool.size - len(held)
            assert all(self.annexed[self.annex.attached[slot]] == self.cache[slot] for slot in held)
            assert all(len(sequence.held) <= self.annex.reach for sequence in self.lists)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["plain", "windows", "states"])
def test_random_edits_of_random_sequences_agree_with_plain_lists(kind, seed):
    world = World(seed, kind)
    actions = [world.open, world.open, world.fork, world.close, world.close, world.truncate, *[world.step] * 4]
    actions += [world.edit] * 2 * (kind != "states")
    for _ in range(600):
        # A refusal leaves the lists as they were, so the check shows that it changed nothing.
        with suppress(ContextOverflowError, ValueError):
            (world.random.choice(actions) if world.lists else world.open)()
        world.check()
    assert world.counts["reused"] and (world.counts["caught up"] or kind == "plain")
    while world.lists:
        world.close()
    assert sorted(world.memory._take(SLOTS, None)) == list(range(SLOTS))
    assert not world.annex or world.annex.pool.free_count == world.annex.pool.size


def test_the_marks_of_a_prompt_leave_little_more_to_compute_again_than_what_has_changed():
    marks = ladder(5000) | {0}
    for shared in range(5000):
        assert shared - max(mark for mark in marks if 0 <= mark <= shared) <= max(5000 - shared, 3)
    assert sum(mark > 0 for mark in marks) == 12


def filled(memory, tokens, scope=()):
    memory.open(sequence := SequenceState(), scope)
    memory.reuse(sequence, tokens)
    found = len(sequence)
    memory.extend(sequence, tokens[found:])
    memory.close(sequence)
    return found


def test_the_end_of_the_longest_unused_prefix_goes_first():
    memory = Memory(context_length=10, max_sequences=1, cache_tokens=20)
    assert [filled(memory, tokens) for tokens in ([1] * 8, [2] * 8, [1] * 8, [3] * 7)] == [0, 0, 8, 0]
    assert [filled(memory, tokens) for tokens in ([1] * 8, [3] * 7, [2] * 8)] == [8, 7, 5]


def test_idle_prefixes_can_be_kept_to_a_part_of_the_pool():
    memory = Memory(context_length=10, max_sequences=1, cache_tokens=1000, most_idle=25)
    for token in range(50):
        filled(memory, [token] * 10)
    assert memory.pool.free_count == 975


def test_sequences_that_grow_in_turn_still_get_aligned_runs():
    memory = Memory(context_length=64, max_sequences=2, cache_tokens=128)
    sequences = SequenceState(), SequenceState()
    for sequence in sequences:
        memory.open(sequence)
    for sequence in sequences * 32:
        memory.extend(sequence, [0])
    assert sequences[0].slots == [*range(16), *range(32, 48)]
