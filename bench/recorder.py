"""A CUDA device on which nothing runs, for looking at what the back end would launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from gpullm.backends.cuda import CudaBackend
from gpullm.graph import Tensor
from gpullm.runtime import Placement, Program
from kernels_cuda.launches import Launch


class Recorder:
    description = identity = software = "recorder"
    failure: str | None = None

    def __init__(self, chip: int) -> None:
        self.chip = chip
        self.launches: list[Launch] = []

    def free_bytes(self) -> int:
        return 1 << 40

    total_bytes = free_bytes

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    @contextmanager
    def writing(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        yield buffer.numpy()

    def reading(self, buffer: torch.Tensor) -> AbstractContextManager[np.ndarray]:
        raise NotImplementedError("nothing runs on a recorder")

    def download(self, buffer: torch.Tensor) -> Callable[[], np.ndarray]:
        raise NotImplementedError("nothing runs on a recorder")

    def prepare(self, launch: Launch) -> Callable[[], None]:
        launch.check()
        self.launches.append(launch)
        return self.close

    def queue(self, work: Callable[[], None]) -> None:
        raise NotImplementedError("nothing runs on a recorder")

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        raise NotImplementedError("nothing runs on a recorder")

    def close(self) -> None:
        """Nothing is held."""


def bound_launches(chip: int, outputs: Sequence[Tensor]) -> list[Launch]:
    recorder = Recorder(chip)
    Program(outputs, Placement(CudaBackend("recorder", recorder)))
    return recorder.launches
