"""A simulated device, whose memory is torch tensors on the CPU."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from kernels_cuda.device import Copy, UnavailableError, Upload
from kernels_cuda.launches import CublasLaunch, Launch, LaunchError, RawLaunch
from kernels_cuda.simulator import interpreted, raw

CAPACITY = 2 << 30
POISON = 0xFF  # NaN as any float, and -1 as an index
_LOGGED = 4096

# The fibers and Triton's interpreter are both global, so launches take turns across all devices and threads.
_launching = threading.Lock()


class SimulatedGpu:
    """A `Device` that runs kernels on the CPU, poisons undefined memory, and refuses what a GPU would."""

    software = "the simulator"
    multiprocessors = 132
    failure: str | None = None  # its faults end only the launch

    def __init__(self, index: int, count: int, folder: Path, chip: int = 90) -> None:
        if index >= count:
            raise UnavailableError(f"there is no simulated GPU {index}; they are numbered 0 to {count - 1}")
        if not raw.has_compiler():
            raise UnavailableError("the simulator needs g++")
        interpreted.enable()
        self.description, self.identity, self.chip = f"simulated sm_{chip}", f"simulated {index}", chip
        # The latest of what the host asked for, each with its size: in bytes, or in kernels.
        self.log: deque[tuple[str, int]] = deque(maxlen=_LOGGED)
        self._folder = folder
        self._allocations: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._pinned: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._captured: list[Callable[[], None]] | None = None

    def total_bytes(self) -> int:
        return CAPACITY

    def free_bytes(self) -> int:
        return CAPACITY - sum(allocation.nbytes for allocation in list(self._allocations.values()))

    def allocate(self, size: int) -> torch.Tensor:
        self._refuse_during_capture("an allocation")
        if size > self.free_bytes():
            raise MemoryError
        self.log.append(("allocate", size))
        padded = np.full(size + 256, POISON, np.uint8)
        allocation = padded[-padded.ctypes.data % 256 :][:size]
        self._allocations[allocation.ctypes.data] = allocation
        return torch.from_numpy(allocation)

    def allocate_pinned(self, size: int) -> torch.Tensor:
        address = (buffer := self.allocate(size)).data_ptr()
        self._pinned[address] = self._allocations.pop(address)
        return buffer

    @contextmanager
    def writing(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        self._refuse_during_capture("an upload")
        self._require_own(buffer, "an upload")
        self.log.append(("upload", len(buffer)))
        host = np.full(len(buffer), POISON, np.uint8)  # as on a GPU, what the caller does not write is lost
        yield host
        buffer.numpy()[:] = host

    @contextmanager
    def reading(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        self._refuse_during_capture("a read by the host")
        self._require_own(buffer, "a read by the host")
        self.log.append(("read", len(buffer)))
        host = buffer.numpy().copy()
        yield host
        host[:] = POISON  # on a GPU, the next transfer may use it

    def download(self, buffer: torch.Tensor) -> Callable[[], np.ndarray]:
        with self.reading(buffer) as host:
            return host.copy().view

    def pin(self, memory: np.ndarray) -> bool:
        return True

    def upload_beside(self, copies: Sequence[Copy]) -> Upload:
        """Poison the targets, and fill them only when the upload is joined."""
        self._refuse_during_capture("an upload")
        parts = [(target[offset : offset + len(source)], source) for target, offset, source in copies]
        for target, _ in parts:
            self._require_own(target, "an upload")
            self.log.append(("upload beside", len(target)))
            target.numpy().fill(POISON)

        def join() -> None:
            for target, source in parts:
                target.numpy()[:] = source

        return Upload(lambda: True, join)

    def end_uploads(self) -> None:
        """Do nothing, since no work is ever left running."""

    def prepare(self, launch: Launch) -> Callable[[], None]:
        launch.check()
        for argument in launch.arguments:
            if isinstance(argument, torch.Tensor):
                self._require_own(argument, launch.kernel.name)
        if isinstance(launch, RawLaunch):
            with _launching:
                raw.load(launch.kernel, self._folder)
        self.log.append(("prepare", 1))
        has_run = False

        def queue() -> None:
            nonlocal has_run
            if self._captured is None:
                self._run(launch)
                self.log.append(("launch", 1))
                has_run = True
            elif has_run:
                self._captured.append(partial(self._run, launch))
            else:
                raise LaunchError(f"{launch.kernel.name} first runs during capture, when a GPU could not load it")

        return queue

    def queue(self, work: Callable[[], None]) -> None:
        if self._captured is None:
            work()
            self.log.append(("torch", 1))
        else:
            self._captured.append(work)

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        captured: list[Callable[[], None]] = []
        self._captured = captured
        try:
            for queue in launches:
                queue()
        finally:
            self._captured = None

        def replay() -> None:
            self.log.append(("replay", len(captured)))
            for work in captured:
                work()

        return replay

    def close(self) -> None:
        """Do nothing, since nothing is queued or cached here."""

    def _run(self, launch: Launch) -> None:
        if isinstance(launch, CublasLaunch):
            self._run(launch.expansion)
            output, weights, x, workspace = launch.gemm
            workspace.numpy().fill(POISON)
            output.numpy()[:] = x[:, : weights.shape[1]].float() @ weights.float().T
            return self._run(launch.scaling)
        with _launching:
            if isinstance(launch, RawLaunch):
                raw.run(launch, self._folder)
            else:
                interpreted.run(launch, self._folder)

    def _refuse_during_capture(self, what: str) -> None:
        if self._captured is not None:
            raise LaunchError(f"{what} during graph capture")

    def _require_own(self, tensor: torch.Tensor, user: str) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in self._allocations and address not in self._pinned:
            raise LaunchError(f"{user}: a pointer to memory that is not on this device")
