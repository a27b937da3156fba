"""What torchrun tells a process about its place among the others."""

import os
from collections.abc import Sequence
from typing import NamedTuple

_USUAL_TIMEOUT = 60
_LONGEST_TIMEOUT = 86400


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int  # among the ranks of this machine
    local_size: int
    timeout: int  # the seconds for which a rank may be late or silent

    def own_device(self, device: str | Sequence[str]) -> str:
        """A list has one for each rank."""
        names = [device] if isinstance(device, str) else device
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"device must be a string or a list of them, not {device!r}")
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
    return Launch(rank, size, _number("LOCAL_RANK", 0, 0, size - 1), local_size, timeout)


def _number(variable: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ValueError(f"{variable} must be a whole number from {least} to {most}, not {text!r}")
    return int(text)
