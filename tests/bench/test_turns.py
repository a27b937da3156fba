import os
import time
from contextlib import closing
from functools import partial

from bench.turns import AbsentError, Turns

# A spawned process cannot import this file, so contenders are made of what it can.
STEADY = partial(partial, os.getpid)
CRASHES = partial(partial, os._exit, 1)
RAISES = partial(int, "x")
HANGS = partial(time.sleep, 1000)
ABSENT = partial(exec, "raise error", {"error": AbsentError("not here")})


def test_a_failure_loses_only_its_own_figure_and_its_process():
    with closing(Turns(timeout=300)) as turns:
        first = turns.contest({"a": STEADY, "b": CRASHES, "c": RAISES, "d": ABSENT}, rounds=2)
        second = turns.contest({"a": STEADY, "b": STEADY}, rounds=1)
    assert first["a"] == second["a"] * 2
    assert first["b"].startswith("failed: BrokenProcessPool")
    assert first["c"].startswith("failed: ValueError: invalid literal")
    assert first["d"] == "absent: not here"
    assert len({os.getpid(), *second["a"], *second["b"]}) == 3


def test_a_contender_that_hangs_is_ended():
    with closing(Turns(timeout=0.1)) as turns:
        assert turns.contest({"a": HANGS}, rounds=1) == {"a": "failed: no answer in 0.1 s"}
