"""How many threads the process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(system: Path = Path("/")) -> int:
    """The physical cores that this process may use. Two threads on one core only share its vector units."""
    return max(1, min([_allowed_cores(system), *map(math.ceil, _quotas(system))]))


def _allowed_cores(system: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed, folder = os.sched_getaffinity(0), system / "sys/devices/system/cpu"
    try:
        return len({(folder / f"cpu{number}/topology/thread_siblings_list").read_text() for number in allowed})
    except OSError:  # some sandboxes hide the topology
        return min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))


def _quotas(system: Path) -> Iterator[float]:
    """In cores, of the process's control group and those above it. A container sees its own group as the root."""
    groups = system / "sys/fs/cgroup"
    try:
        memberships = [line.split(":", 2) for line in (system / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such group in view, or "max"
                if not controllers:
                    quota, period = (groups / group / "cpu.max").read_text().split()
                    yield int(quota) / int(period)
                elif "cpu" in controllers.split(","):  # version 1, where no quota is -1
                    files = (groups / "cpu" / group / f"cpu.cfs_{part}_us" for part in ("quota", "period"))
                    quota, period = map(Path.read_text, files)
                    if int(quota) > 0:
                        yield int(quota) / int(period)
