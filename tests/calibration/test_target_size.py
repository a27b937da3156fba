"""The allocation of bytes among tensors, against trying every combination."""

from itertools import product

import numpy as np
import pytest

from gpullm.calibration.target_size import Option, allocate


@pytest.mark.parametrize("seed", range(20))
def test_it_fits_and_nothing_as_small_costs_less_but_for_the_last_upgrade(seed):
    random = np.random.default_rng(seed)
    options = {
        name: [Option(str(bits), bits * size, weight * random.uniform(1, 3) / 4**bits) for bits in (2, 3, 4, 6)]
        for name, size, weight in zip("abcde", random.integers(1, 9, 5), random.lognormal(0, 2, 5), strict=True)
    }
    totals = [(sum(x.size for x in one), sum(x.cost for x in one)) for one in product(*options.values())]
    room = random.integers(min(totals)[0], max(totals)[0] + 9)
    chosen = allocate(options, room).values()
    largest_upgrade = max(own[-1].size - own[0].size for own in options.values())
    assert sum(x.size for x in chosen) <= room
    assert all(cost >= sum(x.cost for x in chosen) for size, cost in totals if size <= room - largest_upgrade)
