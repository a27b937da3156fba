"""Tests of the thread team that runs CPU kernels."""

import numpy as np
import pytest

from bench.shapes import SHAPES
from gpullm import LLM
from gpullm.storage import kernel_cache
from kernels_cpu.library import Library
from kernels_cpu.team import Launch, Team
from tests.comparing import relative_error
from tests.models.tiny import write_model


@pytest.mark.parametrize(("threads", "fewer"), [(1, 1), (2, 1), (9, 3)])
def test_launches_run_as_if_in_order(threads, fewer):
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
    runs = team.schedule(launches), team.schedule(launches, fewer)
    for choice in random.integers(0, 2, 300):
        arrays[:] = expected = random.standard_normal(arrays.shape, np.float32)
        for output, first, second in choices:
            expected[output] = expected[first] + expected[second]
        runs[choice]()
        assert np.array_equal(arrays, expected)
    team.close()


@pytest.mark.parametrize(
    ("options", "counts"), [({"threads": 2}, [2, 2]), ({"threads": 1, "prefill_threads": 3}, [1, 3])]
)
def test_prefill_may_have_its_own_number_of_threads(tmp_path, monkeypatch, options, counts):
    asked, schedule = [], Team.schedule
    monkeypatch.setattr(Team, "schedule", lambda team, *given: asked.append(given[1]) or schedule(team, *given))
    path = write_model(tmp_path / "model.gguf", SHAPES["tiny"], "F32")
    with LLM(path, device="cpu", **options) as llm, LLM(path, device="reference") as reference:
        ours, theirs = (model.sequence().append(range(9)) for model in (llm, reference))
    assert asked == counts  # the step of one token is planned at load
    assert relative_error(ours, theirs) < 3e-3
