"""What torchrun tells a process about its place among the others."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpullm.backends.cores import share_of_cores, usable_cores
from gpullm.backends.discovery import device_names

_USUAL_TIMEOUT = 60
_LONGEST_TIMEOUT = 86400


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int  # among the ranks of this machine
    local_size: int
    timeout: int  # the seconds for which a rank may be late or silent
    is_pinned: bool  # to cores that nothing else is busy on

    @property
    def own_cores(self) -> int:
        return max(1, usable_cores() // self.local_size)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """If that was asked for, the threads that start meanwhile stay on this rank's cores."""
        if not self.is_pinned:
            yield
            return
        if not hasattr(os, "sched_setaffinity"):
            raise ValueError("GPULLM_PIN_RANKS works only on Linux")
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, share_of_cores(self.local_rank, self.local_size))
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)

    def own_device(self, device: str | Sequence[str]) -> str:
        """A list has one for each rank."""
        names = device_names(device)
        if len(names) not in (1, self.size):
            raise ValueError(f"with split_mode, device is one for all {self.size} ranks or one for each, not {names}")
        name = names[self.rank % len(names)]
        return f"cuda:{self.local_rank}" if name == "cuda" else name


def read_launch() -> Launch:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ValueError(
            "split_mode shares a model between processes, so start them with torchrun. "
            "In one process, a list of devices shares the layers"
        )
    size = _number("WORLD_SIZE", 1, 1, 4096)
    rank, local_size = _number("RANK", 0, 0, size - 1), _number("LOCAL_WORLD_SIZE", 1, 1, size)
    timeout = _number("GPULLM_RANK_TIMEOUT", _USUAL_TIMEOUT, 1, _LONGEST_TIMEOUT)
    local_rank = _number("LOCAL_RANK", 0, 0, local_size - 1)
    return Launch(rank, size, local_rank, local_size, timeout, bool(_number("GPULLM_PIN_RANKS", 0, 0, 1)))


def _number(variable: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ValueError(f"{variable} must be a whole number from {least} to {most}, not {text!r}")
    return int(text)
