"""A probe that skipped some of its work would raise a ceiling, so each is held to the result of all of it."""

import numpy as np
import pytest

from gpullm.backends.cpu import probes
from kernels_cpu.sizes import LANES
from kernels_cpu.team import Team


@pytest.fixture
def results(monkeypatch):
    """For each probe, its resource, the amount that it claims, and its launch after a run."""
    launches, schedule = [], Team.schedule
    monkeypatch.setattr(Team, "schedule", lambda team, some: launches.extend(some) or schedule(team, some))
    monkeypatch.setattr(probes, "uncached_bytes", lambda: 100_000)
    monkeypatch.setattr(probes, "_ROUNDS", 3)
    found = []
    for resource, amount, run in probes.probes(3):
        run()
        found.append((resource, amount, launches[-1]._replace(arguments=tuple(map(np.copy, launches[-1].arguments)))))
    return found


def test_a_read_touches_every_byte_that_it_claims(results):
    reads = [(amount, launch.arguments[0].sum()) for resource, amount, launch in results if resource == "bytes"]
    assert set(reads) == {(98304, 98304 // 4)}


def test_the_float_probe_does_every_operation_that_it_claims(results):
    ((amount, launch),) = [(amount, launch) for resource, amount, launch in results if resource == "float_operations"]
    output, operands = (array.view(np.float32).reshape(-1, LANES) for array in launch.arguments[:2])
    totals = operands
    for _ in range(3):
        totals = totals * operands[0] + operands[0]
    np.testing.assert_allclose(output, np.tile(totals.sum(axis=0), (launch.tasks, 1)), rtol=1e-5)
    assert amount == launch.tasks * 3 * 2 * totals.size
