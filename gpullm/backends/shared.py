"""`SharedResources`: one memory budget and one CPU thread pool, for several models in a process."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from gpullm.arguments import checked_int
from gpullm.backends.buffers import HOST, resident_bytes
from gpullm.backends.protocol import Backend
from gpullm.records import short_repr

if TYPE_CHECKING:
    from kernels_cpu.team import Team

Holdings = Callable[[], Iterable[tuple[str, int]]]
"""A function that gives the bytes that a model has set aside, each with its device's name."""


class MemoryBudget:
    """The account of what several models have set aside. A load holds `planning` until its own share is entered."""

    def __init__(self, limits: Mapping[str | None, int | None], reclaim: Callable[[], bool] | None) -> None:
        """Make an empty account. The limit under None is for every device."""
        self.reclaim, self.planning = reclaim, threading.Lock()
        self.holders: set[Holdings] = set()
        self._limits, self._resident_at_start = limits, resident_bytes()

    def held(self) -> Counter[str]:
        """Return the bytes that are set aside on each device."""
        totals: Counter[str] = Counter()
        for device, size in (share for holdings in self.holders.copy() for share in holdings()):
            totals[device] += size
        return totals

    def capacity(self, backend: Backend) -> int:
        """Return the bytes that all the models together can have on a device."""
        held = self.held()[backend.name]
        if backend.buffer_type is HOST:  # where the part of a KV cache that was never written is still free
            held = min(held, max(0, resident_bytes() - self._resident_at_start))
        physical = backend.buffer_type.memory.free_bytes() + held
        return min(physical, self.limit(backend) or physical)

    def limit(self, backend: Backend) -> int | None:
        """Return the `max_memory` of a device, if it has one."""
        return self._limits.get(backend.name) or self._limits.get(None)

    def free_bytes(self, backend: Backend) -> int:
        """Return the bytes that another model can have on a device."""
        return max(0, self.capacity(backend) - self.held()[backend.name])


class SharedResources:
    """A memory budget and a CPU thread pool. Pass one to several models, as `LLM(..., resources=)`. Thread-safe.

    Each model plans its memory in what the others have left. Their steps on the CPU take turns on one set of threads.

    Args:
        max_memory: The most bytes that the models may set aside in all: on each device, or by the device's name, as in
            `{"cuda:0": 20 * 2**30}`. By default whatever is free.
        reclaim: Called by a load that would fail, have a shorter context or leave a GPU for lack of what other models
            hold. It closes one of them and returns True, after which it may be called again, or it returns False.
    """

    def __init__(
        self, *, max_memory: int | Mapping[str, int] | None = None, reclaim: Callable[[], bool] | None = None
    ) -> None:
        if reclaim is not None and not callable(reclaim):
            raise TypeError(f"reclaim must be callable, not {type(reclaim).__name__}")
        sizes = {_device(x): max_memory[x] for x in max_memory} if isinstance(max_memory, Mapping) else None
        given: Mapping[str | None, object] = {None: max_memory} if sizes is None else sizes
        self._budget = MemoryBudget({name: checked_int("max_memory", x, 1) for name, x in given.items()}, reclaim)
        self._teams: list[Team] = []

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that the open models have set aside on each device."""
        return dict(self._budget.held())

    def __repr__(self) -> str:
        return short_repr(self, memory=self.memory)


def shared_parts(resources: SharedResources | None) -> tuple[MemoryBudget | None, "list[Team] | None"]:
    """Return the budget, and the thread teams, which callers of `LLM` have no use for."""
    if not isinstance(resources, SharedResources | None):
        raise TypeError(f"resources must be SharedResources, not {type(resources).__name__}")
    return (resources._budget, resources._teams) if resources else (None, None)


def _device(name: object) -> str | None:
    if not isinstance(name, str) or not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ValueError(f"max_memory is for devices such as cpu and cuda:0, not {name!r}")
    return "cuda:0" if name == "cuda" else name
