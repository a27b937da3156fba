"""The bookkeeping against plain lists, with a pretend device that does just what it is told."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from gpullm import ContextOverflowError
from gpullm.memory import Memory, SequenceState, Tail, make_batch

CONTEXT, SEQUENCES, SLOTS, WINDOW = 40, 5, 90, 9


class World:
    """An entry is its position, its token, and a digest of its scope and of all that it saw when it was computed."""

    def __init__(self, seed):
        self.random, self.window = np.random.default_rng(seed), WINDOW if seed % 2 else None
        most_idle = 20 if seed % 3 == 0 else None
        self.memory = Memory(context_length=CONTEXT, max_sequences=SEQUENCES, cache_tokens=SLOTS, most_idle=most_idle)
        self.cache, self.table = [None] * SLOTS, np.full(SEQUENCES * CONTEXT, -1)
        self.lists, self.scopes, self.reused = {}, {}, 0

    def choice(self):
        return list(self.lists)[self.random.integers(len(self.lists))]

    def tokens(self):
        """Mostly zeros, so that prefixes recur."""
        return (self.random.random(self.random.integers(1, 16)) < 0.1).astype(int).tolist()

    def grow(self, sequence, tokens):
        entries = self.lists[sequence]
        for token in tokens:
            position = entries[-1][0] + 1 if entries else 0
            seen = [entry for entry in entries if not self.window or position - entry[0] < self.window]
            entries.append((position, token, hash((self.scopes[sequence], *seen))))

    def open(self):
        sequence, scope, tokens = SequenceState(), [None, "one", "other"][self.random.integers(3)], self.tokens()
        self.memory.open(sequence, scope)
        self.lists[sequence], self.scopes[sequence] = [], scope
        if scope:
            self.memory.reuse(sequence, tokens)
            self.grow(sequence, tokens[: len(sequence)])
            self.reused += len(sequence)

    def fork(self):
        source, copy = self.choice(), SequenceState()
        self.memory.fork(source, copy)
        self.lists[copy], self.scopes[copy] = list(self.lists[source]), self.scopes[source]

    def close(self):
        self.memory.close(sequence := self.choice())
        del self.lists[sequence]

    def truncate(self):
        length = self.random.integers(len(sequence := self.choice()) + 1)
        self.memory.truncate(sequence, length)
        del self.lists[sequence][length:]

    def step(self):
        added = {}
        for sequence in self.lists:
            with suppress(ContextOverflowError):
                if self.random.random() < 0.6:
                    self.memory.extend(sequence, tokens := self.tokens())
                    self.memory.publish(sequence)
                    added[sequence] = tokens
        if not added:
            return
        batch = make_batch([Tail(sequence, len(added[sequence]), 1) for sequence in added], CONTEXT, self.window)
        if self.random.random() < 0.1:
            for sequence in added:
                self.memory.retract(sequence, len(self.lists[sequence]))
            return
        for start, slots in batch.table_patches:
            self.table[start : start + len(slots)] = slots
        self.table[batch.table_indexes] = batch.slots
        scopes = [self.scopes[sequence] for sequence, tokens in added.items() for _ in tokens]
        for scope, token, position, slot, _, (start, stop) in zip(scopes, *batch[:5], strict=True):
            assert self.table[stop - 1] == slot
            seen = [self.cache[earlier] for earlier in self.table[start : stop - 1]]
            self.cache[slot] = int(position), int(token), hash((scope, *seen))
        for (sequence, tokens), row in zip(added.items(), batch.output_rows, strict=True):
            self.grow(sequence, tokens)
            assert self.cache[batch.slots[row]] == self.lists[sequence][-1]

    def edit(self):
        sequence, (start, stop) = self.choice(), sorted(self.random.integers(0, CONTEXT, 2))
        delta, kind = int(self.random.integers(-8, 9)), self.random.integers(3)
        change = [lambda at: None, lambda at: at + delta, lambda at: at // 3][kind]
        places = [change(at) if start <= at < stop else at for at, *_ in self.lists[sequence]]
        for source, target, distance in self.memory.rearrange(sequence, places, owns_last=self.random.random() < 0.2):
            position, *rest = self.cache[source]
            self.cache[target] = position + distance, *rest
        moved = [(at, *rest) for at, (_, *rest) in zip(places, self.lists[sequence], strict=True) if at is not None]
        self.lists[sequence] = sorted(moved, key=lambda entry: entry[0])

    def check(self):
        for sequence, entries in self.lists.items():
            assert [self.cache[slot] for slot in sequence.slots] == entries
            assert list(zip(sequence.positions, sequence.tokens, strict=True)) == [entry[:2] for entry in entries]
        held = Counter(slot for sequence in self.lists for slot in sequence.slots)
        assert list(self.memory._holders) == [held[slot] for slot in range(SLOTS)]
        assert self.memory.room == SLOTS - len(held)


@pytest.mark.parametrize("seed", range(12))
def test_random_edits_of_random_sequences_agree_with_plain_lists(seed):
    world = World(seed)
    actions = [world.open, world.open, world.fork, world.close, world.close, world.truncate, world.edit, world.edit]
    for _ in range(500):
        # A refusal leaves the lists as they were, so the check shows that it changed nothing.
        with suppress(ContextOverflowError, ValueError):
            (world.random.choice([*actions, *[world.step] * 4]) if world.lists else world.open)()
        world.check()
    assert world.reused
    while world.lists:
        world.close()
    assert sorted(world.memory._take(SLOTS, None)) == list(range(SLOTS))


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
