"""Autotune tile sizes on this GPU, and rewrite its chip's tuning table. It needs no network and no models.

    python -m bench.tune [--minutes 8] [--table PATH] [--kernels mmq attention] [--again]

Rows are tuned in order of importance, by hill climbing: try each neighbouring setting, and move to the quickest until
none is quicker. All cores compile the neighbours, and one that spills, does not fit or gives wrong results is dropped.
The table is saved after each move, and another run goes on with the rows that are still untimed.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bench.recorder import bound_launches
from bench.sweep_work import Work, real_work
from gpullm import Error
from gpullm.backends import Call, open_backend
from gpullm.backends.cores import usable_cores
from gpullm.backends.cuda import CudaBackend, probes
from gpullm.backends.discovery import simulated_gpus
from gpullm.benchmark.ceilings import seconds
from gpullm.progress import no_progress
from gpullm.runtime import Placement, Program
from gpullm.storage import atomic_write
from kernels_cuda import tuning
from kernels_cuda.tuning import Row, Settings, Table

Timer = Callable[[CudaBackend, Sequence[Call]], float]
Place = tuple[str, int]  # a kernel, and one of its rows

MIN_GAIN = 0.015  # less may be noise
CHOICES = {
    "threads": (64, 128, 256, 512),
    "in_flight": (1, 2, 4, 8, 16),
    "prefetched": (4096, 16384, 32768, 65536, 131072),
    "max_splits": (4, 8, 16, 32),
    "warps": (4, 8),
    "stages": (1, 2, 3, 4, 5, 6, 7),
    "tokens": (16, 32, 64, 128, 256),
    "rows": (64, 128, 256),
    "expands": (0, 1),
    "keys": (16, 32, 64, 128),
}

_ROUNDS, _ROUND_SECONDS = 5, 0.004
_MAX_COPIES = 128


def neighbours(use: Settings) -> list[Settings]:
    """Return the settings one step up or down from `use`. A tile's sides also move with the warps that share them."""
    moves = [(name,) for name in use] + [(side, "warps") for side in ("rows", "tokens") if {side, "warps"} <= set(use)]
    stepped = ({name: _step(name, use[name], way) for name in names} for names in moves for way in (-1, 1))
    return [{**use, **changed} for changed in stepped if all(use[name] != value for name, value in changed.items())]


def _step(name: str, value: int, way: int) -> int:
    if name == "blocks":  # of a grid, where any number will do
        return round(value * 1.5**way)
    return next((choice for choice in CHOICES[name][::way] if way * choice > way * value), value)


def graph_seconds(backend: CudaBackend, calls: Sequence[Call]) -> float:
    """Return the median time of one CUDA graph replay, among several that are queued at once."""
    queue = backend.bind(calls, no_progress)

    def replay(count: int) -> None:
        for _ in range(count):
            queue()
        with backend.device.reading(calls[-1].output.memory[:0]):
            pass

    replay(2)  # the second captures
    count = math.ceil(_ROUND_SECONDS / seconds(lambda: replay(1)))
    return statistics.median(seconds(lambda: replay(count)) for _ in range(_ROUNDS)) / count


def compile_faults(chip: int, table: Table, works: Sequence[Work]) -> list[str]:
    """Compile the workloads' kernels with a table, and return their faults.

    This runs in a worker, which has no GPU. The cubins stay in the caches on disk, where the timing process finds them.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    from bench.machine_code import distinct, examine  # which imports Triton

    try:
        with tuning.trying(chip, table):
            launches = bound_launches(chip, [work.graph(1).outputs[0] for work in works])
        return [fault for launch in distinct(launches) for fault in examine(launch, chip)[1]]
    except Exception as error:  # each compiler has errors of its own for a tile that it cannot build
        return [f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"]


class Trial:
    """One workload on the device, in enough copies that weights and KV caches come from memory and not from L2."""

    def __init__(self, backend: CudaBackend, work: Work) -> None:
        self._backend, self._work, self._placement = backend, work, Placement(backend)
        copies = math.ceil(probes.uncached_bytes(backend.name) / 4 / work.touched_bytes)
        self._graph, self._expected = work.graph(min(copies, _MAX_COPIES)), work.expected()

    def seconds(self, timer: Timer) -> float:
        """Return the workload's time per layer with the table being tried, or infinity if the result is wrong."""
        outputs, inputs = self._graph
        program = Program(outputs, self._placement)
        arena = self._placement.persistent_buffers.arena(self._backend.buffer_type, 0)
        with self._backend.device.writing(arena) as host:
            host[:] = 0xFF  # NaN, in place of the last candidate's right answers
        actual, *_ = program.run(inputs, fetched=[len(self._expected)] + [0] * (len(outputs) - 1))
        actual, expected = (values.reshape(len(values), -1) for values in (actual, self._expected))
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        if not errors.max() <= self._work.tolerance:
            return math.inf
        return timer(self._backend, program.calls[0]) / len(outputs) * self._work.times


@dataclass
class _WatchedTable(Table):
    """A tuning table that records which of its rows are read."""

    read_rows: list[Place] = field(default_factory=list)

    def place(self, kernel: str, facts: Mapping[str, int]) -> int:
        self.read_rows.append((kernel, place := super().place(kernel, facts)))
        return place


class Sweep:
    """Tunes the rows of one chip's table, and saves the table after each improvement."""

    def __init__(
        self, backend: CudaBackend, path: Path, pool: Executor, timer: Timer, is_late: Callable[[], bool]
    ) -> None:
        self._backend, self._path, self._pool, self._timer, self._is_late = backend, path, pool, timer, is_late
        self._chip, card = backend.device.chip, backend.device.description
        table = Table.read(path if path.exists() else tuning.table_path(self._chip))
        if table.timed_on != card:  # another card's choices are a good start, but its times say nothing here
            table = Table(card, {name: [Row(*row[:2]) for row in rows] for name, rows in table.rows.items()})
        self._table = table

    def run(self, works: Iterable[Work], kernels: Collection[str] = (), *, again: bool = False) -> list[Place]:
        """Tune the rows that the workloads use, and return those for which no settings gave correct results."""
        failed = []
        for (kernel, index), readers in self._readers(works).items():
            row = self._table.rows[kernel][index]
            is_wanted = (not kernels or kernel in kernels) and (again or row.microseconds is None)
            if is_wanted and any(work.times for work in readers) and not self._is_late():
                print(f"{kernel}, up to {dict(row.up_to)}", flush=True)
                if not self._climb((kernel, index), readers):
                    failed.append((kernel, index))
        return failed

    def _readers(self, works: Iterable[Work]) -> dict[Place, list[Work]]:
        readers = defaultdict(list)
        for work in works:
            with tuning.trying(self._chip, watched := _WatchedTable(self._table.timed_on, self._table.rows)):
                bound_launches(self._chip, work.graph(1).outputs)
            for place in dict.fromkeys(watched.read_rows):
                readers[place].append(work)
        return readers

    def _climb(self, place: Place, works: Sequence[Work]) -> bool:
        trials = [Trial(self._backend, work) for work in works if work.times]
        best, best_seconds = self._table.rows[place[0]][place[1]].use, math.inf
        tried: list[Settings] = []
        candidates = [best, *neighbours(best)]
        while candidates:
            for use, taken in self._times(place, candidates, works, trials):
                if taken < best_seconds * (1 - MIN_GAIN):
                    best, best_seconds = use, taken
                    self._save(self._with(place, best, round(best_seconds * 1e6, 1)))
            tried += candidates
            candidates = [] if self._is_late() else [use for use in neighbours(best) if use not in tried]
        return best_seconds < math.inf or self._is_late()

    def _times(
        self, place: Place, candidates: Sequence[Settings], works: Sequence[Work], trials: Sequence[Trial]
    ) -> Iterator[tuple[Settings, float]]:
        """Yield each candidate's time. All are compiled first, since busy cores would disturb the timing."""
        tables = [self._with(place, use) for use in candidates]
        compiling = [self._pool.submit(compile_faults, self._chip, table, works) for table in tables]
        for use, table, faults in zip(candidates, tables, [job.result() for job in compiling], strict=True):
            if self._is_late():
                return
            with tuning.trying(self._chip, table):
                taken = math.inf if faults else sum(trial.seconds(self._timer) for trial in trials)
            verdict = f"{taken * 1e6:.1f} us" if taken < math.inf else ", ".join(sorted(set(faults))) or "WRONG RESULTS"
            print(f"    {' '.join(f'{name}={value}' for name, value in use.items())}: {verdict}", flush=True)
            yield use, taken

    def _with(self, place: Place, use: Settings, microseconds: float | None = None) -> Table:
        kernel, index = place
        rows = list(self._table.rows[kernel])
        rows[index] = Row(rows[index].up_to, use, microseconds)
        return Table(self._table.timed_on, self._table.rows | {kernel: rows})

    def _save(self, table: Table) -> None:
        self._table = table
        with atomic_write(self._path) as partial:
            partial.write_text(table.text(), "utf-8")


def compilers(count: int) -> Executor:
    """Return a pool of compiler processes. They are spawned, since CUDA does not survive a fork."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def main() -> None:
    """Tune until every row is timed or the time runs out."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="The device: cuda or cuda:N.")
    parser.add_argument("--minutes", type=float, default=8, help="Start nothing new after this many minutes.")
    parser.add_argument("--table", type=Path, help="A table to resume from and write, in place of the chip's own.")
    parser.add_argument("--kernels", nargs="+", choices=list(tuning.table_of(90).rows), default=())
    parser.add_argument("--again", action="store_true", help="Also tune the rows that this card has timed.")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if simulated_gpus():
        parser.error("the simulator's times say nothing about a GPU")
    try:
        with closing(open_backend(arguments.device)) as backend, compilers(usable_cores()) as pool:
            if not isinstance(backend, CudaBackend):
                parser.error(f"{arguments.device} is no GPU")
            path = arguments.table or tuning.TABLES / f"sm_{backend.device.chip}.toml"
            sweep = Sweep(backend, path, pool, graph_seconds, lambda: time.monotonic() > deadline)
            failed = sweep.run(real_work(), arguments.kernels, again=arguments.again)
    except Error as error:
        raise SystemExit(f"error: {error}") from None
    print(f"The table is {path}." + (" Time ran out: run this again to go on." if time.monotonic() > deadline else ""))
    if failed:
        raise SystemExit(f"error: no settings work for {', '.join(f'row {at + 1} of {name}' for name, at in failed)}")


if __name__ == "__main__":
    main()
