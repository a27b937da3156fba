"""The KV cache manager against plain lists, with a pretend device that does just what it is told."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from gpullm import ContextOverflowError
from gpullm.kv_cache import (
    FULL,
    RECURRENT,
    KVCacheManager,
    ScheduledChunk,
    SequenceState,
    checkpoint_lengths,
    chunked,
    group_size,
    sliding_window,
)

CONTEXT, SEQUENCES, SLOTS, STEP = 40, 5, 120, 20
KINDS = {
    "full": [],
    "a window": [sliding_window(6)],
    "recurrent": [RECURRENT],
    "two windows": [sliding_window(3), sliding_window(8)],
    "chunks": [chunked(6)],
    "all": [sliding_window(8), RECURRENT, sliding_window(3)],
}


class Failure(Exception):
    pass


class World:
    """An entry is its position, its token, and a digest of its scope and of all that it saw when it was computed.

    The device keeps each entry in every cache group. A layer with a window sees the latest entries there, and a
    recurrent one the last.
    """

    def __init__(self, seed, specs):
        self.random, self.specs = np.random.default_rng(seed), specs
        limits = {"context_length": CONTEXT, "batch_tokens": STEP, "draft_states": seed % 3 * 2}
        sizes = {spec: group_size(spec, sequences=SEQUENCES, cache_tokens=SLOTS, **limits) for spec in (FULL, *specs)}
        self.kv = KVCacheManager(sizes, max_sequences=SEQUENCES, is_on_host=seed % 2, **limits)
        self.stored = {spec: [None] * size for spec, size in sizes.items()}
        self.tables = {spec: np.full(SEQUENCES * CONTEXT, -1) for spec in sizes}
        self.lists, self.scopes, self.counts = {}, {}, Counter()

    def choice(self):
        return list(self.lists)[self.random.integers(len(self.lists))]

    def tokens(self):
        """Mostly zeros, so that prefixes recur."""
        return (self.random.random(self.random.integers(1, 16)) < 0.1).astype(int).tolist()

    def expect(self, sequence, entries):
        own = self.lists[sequence]
        for at in entries:
            position, seen = sequence.positions[at], own[:at]
            for spec in self.specs:
                horizon = sequence.views[spec].horizon
                first = max(at + 1 - spec.window, horizon if horizon <= at else 0)
                near = [entry for entry in own[first:at] if position - entry[0] < spec.window]
                if spec.kind == "chunked":
                    near = [entry for entry in near if entry[0] // spec.window == position // spec.window]
                seen += near if spec.window else own[max(0, at - 1) : at]
            own[at : at + 1] = [(position, sequence.tokens[at], hash((self.scopes[sequence], *seen)))]

    def open(self):
        sequence, scope, tokens = SequenceState(), [None, "one", "other"][self.random.integers(3)], self.tokens()
        self.kv.open(sequence, scope)
        self.lists[sequence], self.scopes[sequence] = [], scope
        if scope:
            self.kv.reuse_prefix(sequence, tokens)
            assert sequence.tokens == tokens[: len(sequence)] and self.kv.is_at(sequence, len(sequence))
            self.expect(sequence, range(len(sequence)))
            self.counts["reused"] += len(sequence)

    def fork(self):
        source, copy = self.choice(), SequenceState()
        self.kv.fork(source, copy)
        self.lists[copy], self.scopes[copy] = list(self.lists[source]), self.scopes[source]

    def close(self):
        self.kv.close(sequence := self.choice())
        del self.lists[sequence]

    def truncate(self, sequence=None, length=None):
        if sequence is None:
            length = self.random.integers(len(sequence := self.choice()) + 1)
        self.kv.truncate(sequence, length)
        del self.lists[sequence][length:]

    def catch_up(self, sequence):
        while missing := range(self.kv.rewind(sequence, len(sequence)), len(sequence)):
            # The engine recomputes only its callers' sequences, which are never in the prefix cache.
            if self.scopes[sequence] or any(self.kv.is_shared(sequence.slots[at]) for at in missing):
                self.rearrange(sequence, sequence.positions, owned=missing)
            self.run([ScheduledChunk(sequence, len(missing[:STEP]), 0, followed_by=len(missing[STEP:]))])
            self.counts["caught up"] += 1

    def step(self):
        chosen, chunks = [sequence for sequence in self.lists if self.random.random() < 0.6], []
        for sequence in chosen:
            self.catch_up(sequence)
        for sequence in chosen:
            if tokens := self.tokens()[: STEP - sum(chunk.length for chunk in chunks)]:
                with suppress(ContextOverflowError):
                    self.kv.extend(sequence, tokens)
                    self.kv.cache_prefix(sequence)
                    sequence.checkpoints = checkpoint_lengths(len(sequence)) if self.random.random() < 0.5 else set()
                    sequence.reuse_checkpoints = {self.random.integers(CONTEXT)}
                    spare = self.kv.room_for_drafts(len(chosen)) - sum(chunk.speculative for chunk in chunks)
                    # A lone token is speculative if it runs ahead.
                    speculative = max(0, min(self.random.integers(-4, 4), max(1, len(tokens) - 1), spare))
                    chunks.append(ScheduledChunk(sequence, len(tokens), 1, speculative))
        try:
            if chunks:
                self.run(chunks, fails=self.random.random() < 0.1)
        except Failure:
            for chunk in chunks:
                self.kv.retract(chunk.sequence, len(self.lists[chunk.sequence]))
            return
        for sequence, _, _, speculative, _ in chunks:
            self.truncate(sequence, len(sequence) - self.random.integers(speculative + 1))
            assert self.kv.is_at(sequence, len(sequence))

    def run(self, chunks, fails=False):
        with self.kv.stepping(chunks) as batch:
            for spec, group in batch.groups.items():
                for slot in group.slots[group.slots >= 0] if fails and spec != FULL else ():
                    self.stored[spec][slot] = "half written"
            if fails:
                raise Failure
            for spec, group in batch.groups.items():
                for start, slots in group.table_patches:
                    self.tables[spec][start : start + len(slots)] = slots
                self.tables[spec][batch.table_indexes] = group.slots
            entry = None
            for row, scope in enumerate(self.scopes[chunk.sequence] for chunk in chunks for _ in chunk.entries):
                seen = []
                for spec, (_, spans, _) in batch.groups.items():
                    if spec != RECURRENT:
                        seen += [self.stored[spec][slot] for slot in self.tables[spec][slice(*spans[row])][:-1]]
                    elif row in (sources := {first: source for first, _, source in spans}):
                        seen += [self.stored[spec][sources[row]]][: int(sources[row] >= 0)]
                    else:
                        seen.append(entry)
                entry = int(batch.positions[row]), int(batch.tokens[row]), hash((scope, *seen))
                for spec, group in batch.groups.items():
                    if group.slots[row] >= 0:
                        self.stored[spec][group.slots[row]] = entry
        for chunk in chunks:
            self.expect(chunk.sequence, chunk.entries)

    def edit(self):
        sequence, (start, stop) = self.choice(), sorted(self.random.integers(0, CONTEXT, 2))
        delta, kind = int(self.random.integers(-8, 9)), self.random.integers(3)
        change = [lambda at: None, lambda at: at + delta, lambda at: at // 3][kind]
        self.catch_up(sequence)
        self.rearrange(sequence, [change(at) if start <= at < stop else at for at in sequence.positions])

    def rearrange(self, sequence, places, owned=range(0)):
        for spec, moves in self.kv.rearrange(sequence, places, owned=owned).items():
            for source, target, distance in moves:
                position, *rest = self.stored[spec][source]
                self.stored[spec][target] = position + distance, *rest
        moved = [(at, *rest) for at, (_, *rest) in zip(places, self.lists[sequence], strict=True) if at is not None]
        self.lists[sequence] = sorted(moved, key=lambda entry: entry[0])

    def check(self):
        for sequence, entries in self.lists.items():
            assert [self.stored[FULL][slot] for slot in sequence.slots] == entries
            assert list(zip(sequence.positions, sequence.tokens, strict=True)) == [entry[:2] for entry in entries]
        held = Counter(slot for sequence in self.lists for slot in sequence.slots)
        assert list(self.kv._ref_counts) == [held[slot] for slot in range(SLOTS)]
        assert self.kv.room == SLOTS - len(held)
        for group in self.kv.groups:
            held = Counter(sequence.slots[at] for sequence in self.lists for at in sequence.views[group.spec].held)
            assert group._ref_counts == held and group.room == group.pool.size - len(held)
            assert all(self.stored[group.spec][group.attached[slot]] == self.stored[FULL][slot] for slot in held)
            assert all(len(sequence.views[group.spec].held) <= group.reach for sequence in self.lists)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_random_edits_of_random_sequences_agree_with_plain_lists(kind, seed):
    world = World(seed, KINDS[kind])
    actions = [world.open, world.open, world.fork, world.close, world.close, world.truncate, *[world.step] * 4]
    actions += [world.edit] * 2 * (RECURRENT not in world.specs)
    for _ in range(600):
        # A refusal leaves the lists as they were, so the check shows that it changed nothing.
        with suppress(ContextOverflowError, ValueError):
            (world.random.choice(actions) if world.lists else world.open)()
        world.check()
    assert world.counts["reused"] and (world.counts["caught up"] or kind == "full")
    while world.lists:
        world.close()
    assert sorted(world.kv._allocate(SLOTS, None)) == list(range(SLOTS))
    assert all(group.pool.free_count == group.pool.size for group in world.kv.groups)


def test_a_prompt_s_checkpoints_leave_little_more_to_recompute_than_what_has_changed():
    checkpoints = checkpoint_lengths(5000) | {0}
    for shared in range(5000):
        assert shared - max(one for one in checkpoints if 0 <= one <= shared) <= max(5000 - shared, 3)
    assert sum(one > 0 for one in checkpoints) == 12


def manager(slots, context_length, max_sequences=1, **options):
    return KVCacheManager(
        {FULL: slots}, context_length=context_length, max_sequences=max_sequences, batch_tokens=STEP, **options
    )


def filled(kv, tokens, scope=()):
    kv.open(sequence := SequenceState(), scope)
    kv.reuse_prefix(sequence, tokens)
    found = len(sequence)
    kv.extend(sequence, tokens[found:])
    kv.close(sequence)
    return found


def test_the_end_of_the_longest_unused_prefix_goes_first():
    kv = manager(20, 10)
    assert [filled(kv, tokens) for tokens in ([1] * 8, [2] * 8, [1] * 8, [3] * 7)] == [0, 0, 8, 0]
    assert [filled(kv, tokens) for tokens in ([1] * 8, [3] * 7, [2] * 8)] == [8, 7, 5]


def test_on_the_host_old_prefixes_fill_two_contexts_at_most():
    kv = manager(1000, 10, is_on_host=True)
    for token in range(50):
        filled(kv, [token] * 10)
    assert kv.pool.free_count == 980


def test_sequences_that_grow_in_turn_still_get_aligned_runs():
    kv = manager(128, 64, 2)
    sequences = SequenceState(), SequenceState()
    for sequence in sequences:
        kv.open(sequence)
    for sequence in sequences * 32:
        kv.extend(sequence, [0])
    assert sequences[0].slots == [*range(16), *range(32, 48)]
