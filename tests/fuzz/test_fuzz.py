"""The first cases of each fuzzer, and the proof that the supervisor notices what it is there for."""

import subprocess
import sys
from random import Random

import pytest

from tests.fuzz import gguf_files, state_files, tool_calls
from tests.fuzz.supervisor import outcome


@pytest.mark.parametrize(
    ("target", "cases", "outcomes"),
    [
        (gguf_files, 80, {"result", "ModelError", "UnsupportedError"}),
        (state_files, 120, {"result", "ModelError", "ContextOverflowError"}),
        (tool_calls, 400, {"calls", "text"}),
    ],
    ids=["gguf", "state", "tools"],
)
def test_a_damaged_input_gives_a_result_or_one_of_our_errors(tmp_path, target, cases, outcomes):
    seen = set()
    for seed in range(cases):
        description, run = target.case(Random(seed), tmp_path, may_compile=False)
        print(f"seed {seed}: {description}")
        seen.add(outcome(run))
    state_files.loaded.cache_clear()  # which ends those models' threads
    assert seen >= outcomes


PLANTED = """
import ctypes, threading
from tests.fuzz.supervisor import Limits, supervise

def outcomes(run, **limits):
    reports = supervise(lambda *_: ("planted", run), [0, 1], Limits(**limits))
    print(*{(report.outcome, bool(report.fault)) for report in reports})

outcomes(lambda: None)
outcomes(lambda: [][0])
outcomes(lambda: bytes(5 << 30))
outcomes(lambda: ctypes.string_at(0))
outcomes(lambda: sum(range(1 << 60)), cpu_seconds=0.01)
outcomes(threading.Event().wait, silent_seconds=0.01)
"""


def test_the_supervisor_notices_each_kind_of_fault_and_goes_on(pytestconfig):
    """In a new process, since pytest's has threads, and may be larger than the limit."""
    command = [sys.executable, "-c", PLANTED]
    printed = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True).stdout
    faults = "foreign IndexError", "foreign MemoryError", "crash", "too slow", "hang"
    assert printed.splitlines() == [str(("result", False)), *(str((fault, True)) for fault in faults)]
