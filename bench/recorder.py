"""A CUDA device that runs nothing, and records what the back end would launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench.standin.card import CHIPS
from gpullm.backends.cuda import CudaBackend
from gpullm.graph import Tensor
from gpullm.runtime import Placement, Program
from kernels_cuda.device import Copy, Upload
from kernels_cuda.launches import Launch


class Recorder:
    """Implements the CUDA back end's device interface in host memory, and collects its `launches`."""

    description = identity = software = "recorder"
    failure: str | None = None

    def __init__(self, chip: int) -> None:
        self.chip, self.multiprocessors = chip, CHIPS.get(chip, CHIPS[90]).multiprocessors
        self.launches: list[Launch] = []

    def free_bytes(self) -> int:
        """Return more memory than any graph needs."""
        return 1 << 40

    total_bytes = free_bytes

    def allocate(self, size: int) -> torch.Tensor:
        """Return an uninitialized buffer in host memory."""
        return torch.empty(size, dtype=torch.uint8)

    allocate_pinned = allocate

    @contextmanager
    def writing(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        """Lend a buffer as an array to fill."""
        yield buffer.numpy()

    def reading(self, buffer: torch.Tensor) -> AbstractContextManager[np.ndarray]:
        """Refuse, since nothing has been computed."""
        raise NotImplementedError("nothing runs on a recorder")

    def download(self, buffer: torch.Tensor) -> Callable[[], np.ndarray]:
        """Refuse, since nothing has been computed."""
        raise NotImplementedError("nothing runs on a recorder")

    def pin(self, memory: np.ndarray) -> bool:
        """Do nothing, since nothing is uploaded."""
        return True

    def upload_beside(self, copies: Sequence[Copy]) -> Upload:
        """Refuse to upload."""
        raise NotImplementedError("nothing runs on a recorder")

    def end_uploads(self) -> None:
        """Do nothing, since nothing is uploaded."""

    def prepare(self, launch: Launch) -> Callable[[], None]:
        """Check and record a launch, and return a function that does nothing."""
        launch.check()
        self.launches.append(launch)
        return self.close

    def queue(self, work: Callable[[], None]) -> None:
        """Refuse to run work."""
        raise NotImplementedError("nothing runs on a recorder")

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Refuse to capture a graph."""
        raise NotImplementedError("nothing runs on a recorder")

    def close(self) -> None:
        """Do nothing, since a recorder holds no resources."""


def bound_launches(chip: int, outputs: Sequence[Tensor], **options: Any) -> list[Launch]:
    """Return the launches that the CUDA back end binds for a graph on this chip. `options` are `Target`'s."""
    backend = CudaBackend("recorder", recorder := Recorder(chip))
    backend.target = replace(backend.target, **options)
    Program(outputs, Placement(backend))
    return recorder.launches
