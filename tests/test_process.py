"""Ctrl-C, forks and limits on memory, which each need a process of their own."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gpullm
from gpullm.backends.control_groups import memory_limits
from tests.models import tiny


def run(script, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("module", ["numpy", "typer"])
def test_ctrl_c_during_the_command_s_imports_gives_130_and_no_traceback(module):
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, what: event == "import" and what[0] == {module!r} and signal.raise_signal(signal.SIGINT))
runpy.run_module("gpullm", run_name="__main__")
"""
    assert run(script, "--version") == (130, "", "")


def test_every_public_name_is_there_although_none_is_imported_at_first():
    assert set(gpullm.__all__) <= set(dir(gpullm))
    assert [name for name in gpullm.__all__ if getattr(gpullm, name).__name__.rpartition(".")[2] != name] == []
    assert not hasattr(gpullm, "Runner")


@pytest.mark.parametrize("sent", ["", '["{{ mess'])
def test_a_template_s_process_ends_in_silence_if_its_start_was_interrupted(sent):
    command = [sys.executable, "-P", Path(gpullm.__file__).parent / "chat/rendering.py"]
    result = subprocess.run(command, input=sent, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_child_exits_whatever_locks_were_held_and_leaves_its_parent_whole():
    script = """
import os, signal, sys, gpullm
llm = gpullm.LLM(sys.argv[1], device="cpu", kv_cache_type="f32", threads=2, chat_template="{{ messages[0].content }}")
chat = gpullm.Chat([{"role": "user", "content": "hi"}])
llm.render(chat)
(alarm,) = llm._engine.devices.cpu._team._alarms
alarm._cond.acquire()  # as a helper does each time it wakes
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit()
alarm._cond.release()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), llm.render(chat))
"""
    assert run(script, tiny.path("llama")) == (0, "0 hi\n", ""), f"{-signal.SIGALRM} is a deadlock"


@pytest.mark.parametrize(("limit", "counted"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_cache_shrinks_to_fit_under_ulimit(limit, counted):
    """Its eight contexts would take 2 GiB or more."""
    script = f"""
import resource, sys, psutil, gpullm
options = dict(device="cpu", kv_cache_type="f32", threads=1)
gpullm.LLM(sys.argv[1], **options).close()
most = psutil.Process().memory_info().{counted} + (1200 << 20)
resource.setrlimit(resource.{limit}, (most, most))
with gpullm.LLM(sys.argv[1], context_length=2**19, max_sequences=8, **options) as llm:
    print(llm.placement[0].cache_bytes >> 20, len(llm.generate([5], gpullm.SamplingParams(max_tokens=1)).tokens))
"""
    status, output, errors = run(script, tiny.path("llama"))
    assert status == 0, errors
    mebibytes, tokens = map(int, output.split())
    assert (mebibytes < 700, tokens) == (True, 1)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/ours\n", {"jobs/ours/memory.max": "max\n", "jobs/memory.max": "5000\n", "memory.max": "9000\n"}),
        ("5:memory:/docker/1\n4:cpu:/docker/1\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_the_limits_of_all_control_groups_above_the_process_count(tmp_path, membership, files):
    for name, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{x}": files[x] for x in files}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(memory_limits(tmp_path)) == 5000
