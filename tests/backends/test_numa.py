"""NUMA nodes are read from sysfs, and threads, tasks and pages go to them. Here each CPU stands for a node."""

import ctypes
import mmap
import os
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from bench.shapes import SHAPES
from gpullm import LLM
from gpullm.backends import cores, open_backend
from gpullm.backends.cores import nodes_to_use, numa_nodes
from gpullm.backends.cpu import numa
from gpullm.storage import kernel_cache
from kernels_cpu.library import Library
from kernels_cpu.team import SCHEDULER_KERNELS, Launch, Team, homes
from tests.models.tiny import write_model

CPUS = sorted(os.sched_getaffinity(0))
NODES = frozenset(CPUS[:1]), frozenset(CPUS[-1:])
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="two CPUs stand for two nodes")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def made(lists, allowed=range(64), running_on=0):
        for number, text in lists.items():
            (folder := tmp_path / f"sys/devices/system/node/node{number}").mkdir(parents=True)
            (folder / "cpulist").write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed))
        monkeypatch.setattr(psutil.Process, "cpu_num", lambda process: running_on)
        return tmp_path

    return made


def test_nodes_have_only_allowed_cpus_and_need_some(machine):
    system = machine({0: "0-1,8-9", 2: "2,10", 3: "", 4: "4-5", 10: "6-7"}, allowed=[1, 2, 6, 7, 8, 10])
    assert numa_nodes(system) == [{1, 8}, {2, 10}, {6, 7}]


@pytest.mark.parametrize(
    ("mode", "threads", "firsts"),
    [("distribute", 12, [4, 8, 0]), ("distribute", 2, [4, 8]), ("distribute", 1, []), ("isolate", 12, [4]),
     ("numactl", 12, [])],
)  # fmt: skip
def test_the_mode_chooses_nodes_from_the_present_one_on(machine, mode, threads, firsts):
    system = machine({0: "0-3", 1: "4-7", 2: "8-11"}, running_on=5)
    assert list(map(min, nodes_to_use(mode, threads, system))) == firsts


@pytest.mark.parametrize("lists", [{}, {0: "0-7"}, {0: "0-3", 1: "64-67"}], ids=["hidden", "one", "one allowed"])
@pytest.mark.parametrize("mode", cores.NUMA_MODES)
def test_one_node_needs_no_placement(machine, lists, mode):
    assert nodes_to_use(mode, 8, machine(lists)) == ()


def test_any_number_of_the_first_threads_is_spread_as_the_cpus_are():
    chosen = homes(24, (frozenset(range(16)), frozenset(range(16, 24))))
    assert all(abs(chosen[:count].count(1) - count / 3) < 1 for count in range(25))


@pytest.fixture
def recording():
    """A library whose every kernel notes its task and its thread's affinity, and then calls `wait`."""
    notes, library = SimpleNamespace(tasks=[], wait=lambda: None), Library(kernel_cache("cpu"))

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def kernel(arguments, task, tasks, scratch):
        notes.tasks.append((task, os.sched_getaffinity(0)))
        notes.wait()

    own = ctypes.cast(kernel, ctypes.c_void_p).value
    notes.address = lambda wanted, _alive=kernel: library.address(wanted) if wanted in SCHEDULER_KERNELS else own
    return notes


@needs_two_cpus
def test_a_pinned_thread_takes_its_own_node_s_tasks_first_and_then_any(recording):
    team, before = Team(2, recording, NODES), os.sched_getaffinity(0)
    together, alone = (team.schedule([Launch("noted", (), 6)], threads) for threads in (2, 1))
    alone()
    assert recording.tasks == [(task, NODES[0]) for task in range(6)]
    recording.tasks.clear()
    recording.wait = threading.Barrier(2, timeout=60).wait  # so that neither gets ahead
    together()
    team.close()
    assert sorted(recording.tasks) == [(task, NODES[task // 3]) for task in range(6)]
    assert os.sched_getaffinity(0) == before


def test_a_node_that_has_gone_is_warned_of_and_stops_nothing(recording, caplog):
    with closing(Team(1, recording, (frozenset({4000}),))) as team:
        team.schedule([Launch("noted", (), 2)])()
    assert len(recording.tasks) == 2
    assert "cannot pin a thread to its NUMA node" in caplog.text


@needs_two_cpus
def test_each_page_is_first_written_on_the_node_of_its_band(monkeypatch):
    matrices, tiles, pages_in_tile = 3, 5, 256  # which has room for huge pages
    pages = matrices * tiles * pages_in_tile
    buffer = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    owners, running_on, address = np.full(pages, -1), numa.running_on, ctypes.c_void_p(buffer.ctypes.data)
    ctypes.CDLL(None).madvise(address, ctypes.c_size_t(buffer.nbytes), mmap.MADV_HUGEPAGE)  # as NumPy does

    @contextmanager
    def noting(cpus):
        with running_on(cpus):
            yield
            resident = (ctypes.c_ubyte * pages)()
            assert not ctypes.CDLL(None).mincore(address, ctypes.c_size_t(buffer.nbytes), resident)
            owners[(np.array(resident) & 1 == 1) & (owners < 0)] = ctypes.CDLL(None).sched_getcpu()

    monkeypatch.setattr(numa, "running_on", noting)
    numa.place(NODES, buffer, matrices, tiles)
    assert np.array_equal(owners, np.repeat(([CPUS[0]] * 2 + [CPUS[-1]] * 3) * matrices, pages_in_tile))


@needs_two_cpus
def test_a_model_is_placed_as_its_mode_says_and_has_the_same_logits(tmp_path, monkeypatch):
    path, placed, place = write_model(tmp_path / "model.gguf", SHAPES["tiny"], "F32"), {}, numa.place
    monkeypatch.setattr(cores, "numa_nodes", lambda system=Path("/"): list(NODES))
    monkeypatch.setattr(
        numa, "place", lambda nodes, *others: placed.update({mode: len(nodes)}) or place(nodes, *others)
    )
    logits = []
    for mode in cores.NUMA_MODES:
        with LLM(path, device="cpu", threads=2, numa=mode) as llm:
            sequence = llm.sequence()
            logits.append([sequence.append(range(9)), sequence.append([3])])
    assert placed == {"distribute": 2, "isolate": 1}
    assert all(np.array_equal(ours, theirs) for each in logits for ours, theirs in zip(each, logits[0], strict=True))
    assert open_backend("cpu", numa="isolate").threads == 1
