import numpy as np
import pytest

from gpullm.storage import kernel_cache
from kernels_cpu.library import Library
from kernels_cpu.team import Launch, Team


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_launches_run_as_if_in_order(threads):
    """Random sums over a few shared arrays meet every kind of hazard. Nine threads are more than CI has cores."""
    random = np.random.default_rng(threads)
    arrays, length = np.zeros((6, 24, 40), np.float32), np.array([24], np.int32)
    choices = random.integers(0, len(arrays), (40, 3))
    geometry = np.array([1, 40, *([960] + [0] * 8), *([1] + [0] * 8) * 3])
    launches = [
        Launch(
            "elementwise.apply",
            (*(arrays[at] for at in chosen), length, geometry, 0.0, 0.0),
            int(random.integers(1, 30)),
            ("add",),
        )
        for chosen in choices
    ]
    team = Team(threads, Library(kernel_cache("cpu")))
    run = team.schedule(launches)
    for _ in range(300):
        arrays[:] = expected = random.standard_normal(arrays.shape, np.float32)
        for output, first, second in choices:
            expected[output] = expected[first] + expected[second]
        run()
        assert np.array_equal(arrays, expected)
    team.close()
