import numpy as np
import pytest

from gpullm import ContextOverflowError
from gpullm.memory import Append, Memory, SequenceState


@pytest.mark.parametrize("seed", range(20))
def test_random_work_agrees_with_plain_lists(seed):
    """A pretend device keeps each token in its slot. What each token sees through the table must be its own history."""
    random = np.random.default_rng(seed)
    memory = Memory(context_length=60, max_sequences=4, cache_tokens=131)
    cache, table, histories = np.zeros(131, int), np.zeros(240, int), {}
    for _ in range(200):
        if len(histories) < 4 and random.random() < 0.3:
            memory.open(sequence := SequenceState())
            histories[sequence] = []
        chosen = [sequence for sequence in histories if random.random() < 0.6]
        if chosen and random.random() < 0.15:
            chosen[0].close()
            memory.sweep()
            del histories[chosen[0]]
            continue
        appends = [Append(sequence, random.integers(0, 10**6, random.integers(1, 20)), 1) for sequence in chosen]
        held = sum(map(len, histories.values()))
        too_long = any(len(histories[sequence]) + len(tokens) > 60 for sequence, tokens, _ in appends)
        if too_long or held + sum(len(append.tokens) for append in appends) > 131:
            with pytest.raises(ContextOverflowError):
                memory.extend(appends)
        elif appends:
            batch = memory.extend(appends)
            cache[batch.slots], table[batch.table_indexes] = batch.tokens, batch.slots
            for (sequence, tokens, _), row in zip(appends, batch.output_rows, strict=True):
                histories[sequence] += tokens.tolist()
                assert cache[table[slice(*batch.spans[row])]].tolist() == histories[sequence]
                assert batch.positions[row] == len(histories[sequence]) - 1
        assert memory.pool.free_count == 131 - sum(map(len, histories.values()))


def test_sequences_that_grow_in_turn_still_get_aligned_runs():
    memory = Memory(context_length=64, max_sequences=2, cache_tokens=128)
    sequences = SequenceState(), SequenceState()
    for sequence in sequences:
        memory.open(sequence)
    for _ in range(32):
        memory.extend([Append(sequence, np.zeros(1, np.int32), 0) for sequence in sequences])
    assert sequences[0].slots == [*range(16), *range(32, 48)]
