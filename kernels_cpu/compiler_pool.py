"""Processes that compile kernels into the cache beside this one, since numba compiles on one core.

They report nothing. Whatever one of them fails to compile, this process compiles itself, and so meets the error.
"""

import os
import pickle
import select
import subprocess
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kernels_cpu.library import Kernel, Library

MAX_PROCESSES = 8  # with this one

_KERNELS_PER_PROCESS = 3  # starting one takes as long as compiling about two
_IDLE_SECONDS = 10  # a first prompt's kernels usually follow those of the load within this time


class CompilerPool:
    """Processes that start when many kernels are missing, and end when they are idle or the pool is closed."""

    def __init__(self, library: Library, cores: int) -> None:
        self._library, self.cores = library, min(cores, os.cpu_count() or 1, MAX_PROCESSES)
        self._processes: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes)

    def share(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Have the pool work on some kernels, and return them in the order for `Library.take_one`."""
        pending = slowest_first(kernels)
        if len(pending) < 2:
            return pending
        with suppress(OSError):  # such as a limit on processes
            while len(self._processes) + 1 < min(self.cores, len(pending) // _KERNELS_PER_PROCESS):
                self._processes.append(_start(self._library.folder))
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(pickle.dumps(pending))
        return pending


def slowest_first(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Sort kernels by a guess of their time to compile, which is the size of their module."""
    folder = Path(__file__).parent
    return sorted(kernels, key=lambda kernel: -(folder / f"{kernel.function.partition('.')[0]}.py").stat().st_size)


def _start(folder: Path) -> subprocess.Popen[bytes]:
    """Start a process that imports from where this one does. `multiprocessing` would run the user's script again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _stop(owner: int, processes: list[subprocess.Popen[bytes]]) -> None:
    while processes and os.getpid() == owner:
        with processes.pop() as process:
            process.kill()


def _serve(library: Library) -> None:
    with suppress(EOFError):
        while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
            pending = pickle.load(sys.stdin.buffer)
            while pending:
                library.take_one(pending)


if __name__ == "__main__":
    _serve(Library(Path(sys.argv[1])))
