"""The environment by which torchrun tells a process its place among the others."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpullm.backends.cores import share_of_cores, usable_cores
from gpullm.backends.discovery import device_names

_DEFAULT_TIMEOUT = 60
_MAX_TIMEOUT = 86400


class RankInfo(NamedTuple):
    """This process's rank, the number of ranks, and the settings that come with them from the environment."""

    rank: int
    size: int
    local_rank: int  # among the ranks of this machine
    local_size: int
    timeout: int  # the seconds for which a rank may be late or silent
    is_pinned: bool  # to cores that nothing else is busy on

    @property
    def own_cores(self) -> int:
        """This rank's equal share of its machine's cores."""
        return max(1, usable_cores() // self.local_size)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """Pin the threads that start within this block to this rank's cores, if that was asked for."""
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
        """Return this rank's device. A list has one for each rank, and "cuda" means the GPU of the local rank."""
        names = device_names(device)
        if len(names) not in (1, self.size):
            raise ValueError(f"under torchrun, device is one for all {self.size} ranks or one for each, not {names}")
        name = names[self.rank % len(names)]
        return f"cuda:{self.local_rank}" if name == "cuda" else name


def is_launched() -> bool:
    """Return whether the environment makes this process one of torchrun's ranks."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def read_launch() -> RankInfo:
    """Read this process's `RankInfo` from the environment. Raises `ValueError` outside torchrun."""
    if not is_launched():
        raise ValueError(
            "split_mode shares a model between processes, so start them with torchrun. "
            "In one process, a list of devices shares the layers"
        )
    size = _number("WORLD_SIZE", 1, 1, 4096)
    rank, local_size = _number("RANK", 0, 0, size - 1), _number("LOCAL_WORLD_SIZE", 1, 1, size)
    timeout = _number("GPULLM_RANK_TIMEOUT", _DEFAULT_TIMEOUT, 1, _MAX_TIMEOUT)
    local_rank = _number("LOCAL_RANK", 0, 0, local_size - 1)
    return RankInfo(rank, size, local_rank, local_size, timeout, bool(_number("GPULLM_PIN_RANKS", 0, 0, 1)))


def _number(variable: str, default: int, minimum: int, maximum: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and minimum <= int(text) <= maximum):
        raise ValueError(f"{variable} must be a whole number from {minimum} to {maximum}, not {text!r}")
    return int(text)
