"""The CPU cores that this process may use, and their division among ranks."""

import math
import os
from collections import defaultdict
from pathlib import Path

import psutil

from gpullm.backends.control_groups import cpu_quotas


def usable_cores(system: Path = Path("/")) -> int:
    """Return the number of physical cores that this process may use.

    Two threads on one core only share its vector units.
    """
    return max(1, min([_allowed_cores(system), *map(math.ceil, cpu_quotas(system))]))


def share_of_cores(number: int, count: int, system: Path = Path("/")) -> set[int]:
    """Return the CPUs for process `number` of `count`: whole cores, of those that this process may use."""
    allowed = os.sched_getaffinity(0)
    cores = _by_core(allowed, system) or [[cpu] for cpu in sorted(allowed)]
    if not (each := len(cores) // count):
        raise ValueError(f"{count} ranks cannot each have a core of their own, since there are {len(cores)}")
    return {cpu for core in cores[number * each :][:each] for cpu in core}


def _allowed_cores(system: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    return len(_by_core(allowed, system)) or min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))


def _by_core(cpus: set[int], system: Path) -> list[list[int]]:
    cores = defaultdict(list)
    try:
        for cpu in sorted(cpus):
            cores[(system / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()].append(cpu)
    except OSError:  # some sandboxes hide the topology
        return []
    return list(cores.values())
