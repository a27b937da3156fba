"""Tests of the arena allocator."""

from itertools import combinations

import numpy as np
import pytest

from gpullm.runtime.allocator import Lifetime, allocate


@pytest.mark.parametrize("seed", range(100))
def test_live_tensors_never_overlap(seed):
    random = np.random.default_rng(seed)
    lifetimes = []
    for time in range(40):
        overwrites = int(random.integers(max(0, time - 3), time)) if time and random.random() < 0.7 else None
        lifetimes.append(
            Lifetime(int(random.choice([1, 64, 100, 1000])), time, time + int(random.geometric(0.3)), overwrites)
        )
    offsets, size = allocate(lifetimes, 64)
    assert all(offset % 64 == 0 and offset + life.size <= size for offset, life in zip(offsets, lifetimes, strict=True))
    for (early, first), (late, second) in combinations(enumerate(lifetimes), 2):
        overlap = offsets[early] < offsets[late] + second.size and offsets[late] < offsets[early] + first.size
        if overlap and first.last >= second.first:
            assert (second.overwrites, second.first) == (early, first.last)
            assert (offsets[early], first.size) == (offsets[late], second.size)


def test_a_chain_in_place_takes_the_room_of_one():
    chain = [Lifetime(256, time, time + 1, time - 1 if time else None) for time in range(9)]
    assert allocate(chain, 64) == ([0] * 9, 256)


def test_a_gap_is_used_again():
    assert allocate([Lifetime(64, 0, 1), Lifetime(64, 1, 3), Lifetime(64, 2, 3)], 64) == ([0, 64, 0], 128)
