"""The thread team, which runs a whole table of kernel calls with one native call on each thread, without the GIL."""

import ctypes
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np

from kernels_cpu import tables
from kernels_cpu.library import Kernel, Library

logger = logging.getLogger(__name__)

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_LEAD = Kernel("scheduler.lead", ("int64", "int"))
_FOLLOW = Kernel("scheduler.follow", ("int64", "int"))

SCHEDULER_KERNELS = (_LEAD, _FOLLOW)

Nodes = tuple[frozenset[int], ...]
"""The CPUs of each NUMA node."""

Arguments = tuple[np.ndarray | int | float, ...]


class Launch(NamedTuple):
    """A call of a kernel. Arrays are passed as pointers of their element type."""

    function: str
    arguments: Arguments
    tasks: int
    constants: tuple[Any, ...] = ()
    scratch_bytes: int = 0
    written: int = 1  # how many arrays the kernel writes, which come first

    @property
    def kernel(self) -> Kernel:
        kinds = (value.dtype.type if isinstance(value, np.ndarray) else type(value) for value in self.arguments)
        return Kernel(self.function, tuple(kind.__name__ for kind in kinds), self.constants)


class Team:
    """The calling thread and `threads - 1` helpers, which spin briefly between steps and otherwise sleep.

    With `nodes`, each helper is pinned to one of them. The caller is pinned to the first, but only during a step.
    """

    def __init__(self, threads: int, library: Library, nodes: Nodes = ()) -> None:
        self.threads, self.nodes = threads, nodes
        self._homes = homes(threads, nodes)
        self._library = library
        self._board = _cache_lines(tables.BOARD_CELLS)
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._closed = threading.Event()
        self._turn = threading.Lock()
        self._helpers: list[threading.Thread] = []
        # Also at exit, since a helper must not be spinning while the interpreter frees what it reads.
        self.close = weakref.finalize(
            self, _dismiss, os.getpid(), self._board, self._helpers, self._alarms, self._closed
        )

    def schedule(self, launches: Sequence[Launch], threads: int | None = None) -> Callable[[], None]:
        """Return a function that runs the launches as if in order, by default on all threads.

        If several threads call such functions, they take turns.
        """
        threads = threads or self.threads
        alarms, turn = self._alarms[: threads - 1], self._turn
        with self._turn:
            self._start_helpers()
        stride = -(-max(launch.scratch_bytes for launch in launches) // 64) * 64
        scratch = _cache_lines(threads * stride // 8)
        table = _cache_lines(tables.FIRST_CALL + len(launches) * tables.CALL_CELLS)
        table[[tables.CALL_COUNT, tables.TASK_COUNT]] = len(launches), sum(launch.tasks for launch in launches)
        table[[tables.SCRATCH, tables.SCRATCH_STRIDE]] = scratch.ctypes.data, stride
        queues = len(self.nodes) or 1
        claims, home = _cache_lines(len(launches) * queues * tables.CLAIM_CELLS), self._cpus(0)
        table[[tables.QUEUES, tables.CLAIMS]] = queues, claims.ctypes.data
        rows = table[tables.FIRST_CALL :].reshape(len(launches), tables.CALL_CELLS)
        for row, launch, after in zip(rows, launches, barriers(launches), strict=True):
            row[tables.KERNEL] = self._library.address(launch.kernel)
            row[tables.TASKS], row[tables.AFTER] = launch.tasks, after
            row[tables.ARGUMENTS : tables.ARGUMENTS + len(launch.arguments)] = list(map(_cell, launch.arguments))
        lead = _SIGNATURE(self._library.address(_LEAD))
        arguments = (ctypes.c_int64 * 2)(self._board.ctypes.data, table.ctypes.data)

        def run(_keep_alive: object = (launches, table, scratch, claims)) -> None:
            with turn, running_on(home):
                for alarm in alarms:
                    if not alarm.is_set():
                        alarm.set()
                lead(arguments, 0, threads, None)

        return run

    def _start_helpers(self) -> None:
        for number, alarm in enumerate(self._alarms[len(self._helpers) :], start=len(self._helpers) + 1):
            follow, home = self._library.address(_FOLLOW), self._homes[number]
            arguments = follow, self._board, number, home, self._cpus(number), alarm, self._closed
            helper = threading.Thread(target=_help, args=arguments, name=f"gpullm-cpu-{number}", daemon=True)
            helper.start()
            self._helpers.append(helper)

    def _cpus(self, thread: int) -> frozenset[int] | None:
        return self.nodes[self._homes[thread]] if self.nodes else None


def homes(threads: int, nodes: Nodes) -> list[int]:
    """Return each thread's node. However many of the first threads work, they are spread as the CPUs are."""
    counts, chosen = [0] * len(nodes), []
    for _ in range(threads if nodes else 0):
        chosen.append(node := min(range(len(nodes)), key=lambda at: counts[at] / len(nodes[at])))
        counts[node] += 1
    return chosen or [0] * threads


def running_on(cpus: frozenset[int] | None) -> AbstractContextManager[object]:
    """Pin the calling thread to some CPUs, if any are given, until the end of the `with` block."""
    if cpus is None:
        return nullcontext()
    with ExitStack() as stack:
        stack.callback(_pin, os.sched_getaffinity(0))
        _pin(cpus)
        return stack.pop_all()


def _pin(cpus: Set[int]) -> None:
    try:
        os.sched_setaffinity(0, cpus)
    except OSError as error:  # such as when the cpuset has shrunk since, which need not stop the run
        _warn_once(error.strerror)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("cannot pin a thread to its NUMA node (%s), so it may run on any", reason)


def _help(
    follow: int,
    board: np.ndarray,
    number: int,
    home: int,
    cpus: frozenset[int] | None,
    alarm: threading.Event,
    closed: threading.Event,
) -> None:
    arguments = (ctypes.c_int64 * 2)(board.ctypes.data, home)
    if cpus:
        _pin(cpus)
    while alarm.wait():
        alarm.clear()
        if closed.is_set():
            return
        _SIGNATURE(follow)(arguments, number, 0, None)


def _dismiss(
    owner: int,
    board: np.ndarray,
    helpers: list[threading.Thread],
    alarms: list[threading.Event],
    closed: threading.Event,
) -> None:
    if os.getpid() != owner:  # a forked child has no helpers, and one of them may have held an alarm's lock at the fork
        return
    closed.set()
    board[tables.DISMISSED] = 1  # on a busy machine, a helper would yield its core for seconds before it looked
    for alarm in alarms:
        alarm.set()
    for helper in helpers:
        if helper is not threading.current_thread():  # the garbage collector may run on any thread
            helper.join()


def barriers(launches: Sequence[Launch]) -> list[int]:
    """Return for each launch how many tasks must be finished first. Neighbours that share no written memory overlap."""
    counts: list[int] = []
    barrier = tasks = 0
    written: list[range] = []
    touched: list[range] = []
    for launch in launches:
        arrays = [value for value in launch.arguments if isinstance(value, np.ndarray)]
        extents = [range(start := _cell(array), start + array.nbytes) for array in arrays]
        if _overlap(extents[: launch.written], touched) or _overlap(extents, written):
            barrier, written, touched = tasks, [], []
        written += extents[: launch.written]
        touched += extents
        counts.append(barrier)
        tasks += launch.tasks
    return counts


def _overlap(some: Sequence[range], others: Sequence[range]) -> bool:
    return any(one.start < other.stop and other.start < one.stop for one in some for other in others)


def _cell(value: np.ndarray | int | float) -> int:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return int(np.float64(value).view(np.int64)) if isinstance(value, float) else value


def _cache_lines(cells: int) -> np.ndarray:
    padded = np.zeros(cells + 8, np.int64)
    return padded[-padded.ctypes.data % 64 // 8 :][:cells]
