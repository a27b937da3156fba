"""The interface that the CUDA back end needs from a device, whether real or simulated."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch

from kernels_cuda.launches import Launch


class UnavailableError(Exception):
    """The error for a device that cannot be used. The message says why, in words for a user."""


Copy = tuple[torch.Tensor, int, np.ndarray]
"""A buffer on the device, an offset in it, and the host's bytes to put there."""


class Upload(NamedTuple):
    """Copies that run beside a device's other work."""

    is_done: Callable[[], bool]
    join: Callable[[], None]  # makes the work that is queued from now on wait for them


class Device(Protocol):
    """A GPU, whose work is queued on one stream and runs in order. Only `upload_beside` uses another."""

    description: str
    identity: str  # the same in all processes of a machine, whatever they number it
    chip: int  # the compute capability, times ten
    multiprocessors: int
    software: str  # the versions of the driver and the compilers
    failure: str | None  # a fatal error, after which it does nothing more

    def total_bytes(self) -> int: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> torch.Tensor:
        """Return undefined bytes. Raises `MemoryError`."""

    def allocate_pinned(self, size: int) -> torch.Tensor:
        """Return undefined bytes of host memory, which kernels can read in place."""

    def writing(self, buffer: torch.Tensor) -> AbstractContextManager[np.ndarray]:
        """Lend host bytes to fill, whose upload is queued when the block ends."""

    def reading(self, buffer: torch.Tensor) -> AbstractContextManager[np.ndarray]:
        """Wait for the queued work, and lend the buffer's contents."""

    def download(self, buffer: torch.Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy of the buffer, and return the function that waits for it and not for any later work."""

    def pin(self, memory: np.ndarray) -> bool:
        """Pin a host allocation, so that it is uploaded with no copy. Return whether that was allowed."""

    def upload_beside(self, copies: Sequence[Copy]) -> Upload:
        """Start copies on the copy stream, after the work and the uploads that are queued so far."""

    def end_uploads(self) -> None:
        """Wait for the uploads and the kernels that may read host memory, and let go of it. `close` does this too."""

    def prepare(self, launch: Launch) -> Callable[[], None]:
        """Check and compile a launch, and return the function that queues it. Several threads may call this at once."""

    def queue(self, work: Callable[[], None]) -> None:
        """Call a function that gives torch work for this device, such as a collective. That can be captured too."""

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Record launches that have each run before, without running them, and return a function that replays them."""

    def close(self) -> None:
        """End all replays, wait for the queued work, and give back memory that is no longer in use."""
