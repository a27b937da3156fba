"""Microbenchmarks of the CPU's peak memory bandwidth and arithmetic throughput."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from gpullm.backends.buffers import HOST
from gpullm.backends.cores import nodes_to_use
from gpullm.backends.cpu import numa
from gpullm.storage import kernel_cache
from kernels_cpu.library import Library
from kernels_cpu.sizes import LANES
from kernels_cpu.target import current_target
from kernels_cpu.team import Launch, Team

_MIN_READ_BYTES = 512 << 20
_ROUNDS = 1 << 20  # of a task's multiply-adds: a few milliseconds
_TASKS_PER_THREAD = 4  # so that quick cores can cover for slow ones

# The streams that a thread reads side by side, and how many bytes ahead it prefetches. Processors differ in their best:
# two cores of a Zen 2 read 29 GB/s with one stream each, 34 with two, and over 40 with four or eight.
_READ_PATTERNS = ((1, 2048), (2, 0), (4, 512), (8, 256))


def uncached_bytes() -> int:
    """Return a size that is far more than all the processor's caches hold, if memory allows."""
    caches = {
        (size.parent.name, size.with_name("shared_cpu_list").read_text()): int(size.read_text().strip("K\n")) << 10
        for size in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*/size")
    }
    return min(max(_MIN_READ_BYTES, 8 * sum(caches.values())), HOST.memory.free_bytes() // 2)


def probes(threads: int) -> Iterator[tuple[str, int, Callable[[], None]]]:
    """Yield each probe: a resource, the amount of it that one run uses, and the run."""
    tasks = threads * _TASKS_PER_THREAD
    output = np.empty(tasks * LANES, np.int32)
    nodes = nodes_to_use("distribute", threads)
    with closing(Team(threads, Library(kernel_cache("cpu")), nodes)) as team:
        words = HOST.memory.allocate(uncached_bytes() >> 12 << 12).view(np.int32)
        if nodes:
            numa.place(nodes, words.view(np.uint8), 1, words.nbytes >> 12)
        words[:] = 1  # a page that was never written is not in memory
        for streams, ahead in _READ_PATTERNS:
            launch = Launch("probes.read", (output, words, len(words) // LANES, streams, ahead // 4), tasks)
            yield "bytes", words.nbytes, team.schedule([launch])

        # Enough to hide an instruction's latency, and few enough for the registers. AVX-512 has one for each chain.
        chains = 12 if current_target().register_bits == 512 else 6
        operands = np.random.default_rng(0).uniform(0.25, 0.5, chains * LANES).astype(np.float32)
        for kind, per_lane in (("float", 1), ("integer", 4)):
            launch = Launch(f"probes.{kind}_products", (output, operands.view(np.int32), _ROUNDS), tasks, (chains,))
            yield f"{kind}_operations", 2 * per_lane * LANES * chains * _ROUNDS * tasks, team.schedule([launch])
