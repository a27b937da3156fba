"""The CPU cores that this process may use, their NUMA nodes, and their division among ranks."""

import math
import os
from collections import defaultdict
from collections.abc import Set
from pathlib import Path

import psutil

from gpullm.backends.control_groups import cpu_quotas

NUMA_MODES = ("distribute", "isolate", "numactl")


def usable_cores(system: Path = Path("/"), *, among: Set[int] | None = None) -> int:
    """Return the number of physical cores that this process may use, of all or `among` some CPUs.

    Two threads on one core only share its vector units.
    """
    return max(1, min([_allowed_cores(system, among), *map(math.ceil, cpu_quotas(system))]))


def numa_nodes(system: Path = Path("/")) -> list[frozenset[int]]:
    """Return the CPUs that this process may use on each NUMA node that has any.

    The affinity mask is within the cgroup's cpuset. Where the topology is hidden, there are no nodes.
    """
    folders = sorted((system / "sys/devices/system/node").glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    try:
        nodes = [_cpu_list((folder / "cpulist").read_text()) & os.sched_getaffinity(0) for folder in folders]
    except OSError:
        return []
    return list(filter(None, nodes))


def nodes_to_use(mode: str, threads: int | None, system: Path = Path("/")) -> tuple[frozenset[int], ...]:
    """Return the NUMA nodes that threads and weights go to, or none to leave that to the system.

    The present node comes first, so that processes with fewer threads than nodes do not all choose the same ones.
    """
    nodes = [] if mode == "numactl" else numa_nodes(system)
    if len(nodes) < 2 or (mode == "distribute" and threads == 1):
        return ()
    cpu = psutil.Process().cpu_num()
    present = next((at for at, node in enumerate(nodes) if cpu in node), 0)
    return (*nodes[present:], *nodes[:present])[: 1 if mode == "isolate" else threads]


def share_of_cores(number: int, count: int, system: Path = Path("/")) -> set[int]:
    """Return the CPUs for process `number` of `count`: whole cores, of those that this process may use."""
    allowed = os.sched_getaffinity(0)
    cores = _by_core(allowed, system) or [[cpu] for cpu in sorted(allowed)]
    if not (each := len(cores) // count):
        raise ValueError(f"{count} ranks cannot each have a core of their own, since there are {len(cores)}")
    return {cpu for core in cores[number * each :][:each] for cpu in core}


def _cpu_list(text: str) -> frozenset[int]:
    """Parse a list such as `0-3,8`. A node that has only memory has an empty one."""
    runs = (run.split("-") for run in text.replace(",", " ").split())
    return frozenset(cpu for ends in runs for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _allowed_cores(system: Path, among: Set[int] | None) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = among or os.sched_getaffinity(0)
    return len(_by_core(allowed, system)) or min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))


def _by_core(cpus: Set[int], system: Path) -> list[list[int]]:
    cores = defaultdict(list)
    try:
        for cpu in sorted(cpus):
            cores[(system / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()].append(cpu)
    except OSError:  # some sandboxes hide the topology
        return []
    return list(cores.values())
