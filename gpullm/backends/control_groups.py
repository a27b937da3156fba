"""The limits that Linux control groups (cgroups) put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_quotas(system: Path) -> Iterator[float]:
    """Yield each limit on processor time, in cores."""
    for folder, is_unified in _groups(system, "cpu"):
        with suppress(OSError, ValueError):  # no such group in view, or "max"
            if is_unified:
                quota, period = (folder / "cpu.max").read_text().split()
            else:
                quota, period = ((folder / f"cpu.cfs_{part}_us").read_text() for part in ("quota", "period"))
            if int(quota) > 0:  # in version 1, no quota is -1
                yield int(quota) / int(period)


def memory_limits(system: Path) -> Iterator[int]:
    """Yield each limit on memory, in bytes."""
    for folder, is_unified in _groups(system, "memory"):
        with suppress(OSError, ValueError):
            yield int((folder / ("memory.max" if is_unified else "memory.limit_in_bytes")).read_text())


def _groups(system: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folders of the process's own group and those above it, each with whether it is of version 2.

    A container sees its own group as the root.
    """
    try:
        memberships = [line.split(":", 2) for line in (system / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        if not controllers or controller in controllers.split(","):
            root, own = system / "sys/fs/cgroup" / (controller if controllers else ""), Path(name.lstrip("/"))
            yield from ((root / group, not controllers) for group in (own, *own.parents))
