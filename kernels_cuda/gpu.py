"""A real GPU: streams, module loading and graph capture. This is all of the back end that the simulator replaces."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import cupy
import numpy as np
import torch
import triton

from kernels_cuda import tuning
from kernels_cuda.compiler import compile_raw, compile_triton
from kernels_cuda.device import UnavailableError
from kernels_cuda.launches import Launch, LaunchError, RawKernel, RawLaunch, TritonLaunch

# torch never gives pinned memory back, so what is larger than this passes through it in parts.
_LARGEST_PINNED = 64 << 20


def count() -> int:
    if torch.version.cuda is None:
        raise UnavailableError(f"torch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"torch finds no GPU that works with CUDA {torch.version.cuda}; the driver may be too old"
        )
    return torch.cuda.device_count()


class Gpu:
    def __init__(self, index: int, folder: Path) -> None:
        if index >= count():
            raise UnavailableError(f"there is no GPU {index}; they are numbered 0 to {count() - 1}")
        if triton.knobs.runtime.interpret:
            raise UnavailableError("TRITON_INTERPRET is set, so Triton would not run on the GPU")
        self._device, self._folder = torch.device("cuda", index), folder
        self._functions: dict[RawKernel, Any] = {}
        self._replays: WeakSet[_Replay] = WeakSet()
        try:
            properties = torch.cuda.get_device_properties(index)
            self.description, self.identity = properties.name, str(properties.uuid)
            self.chip = 10 * properties.major + properties.minor
            if self.chip < tuning.OLDEST_CHIP:
                raise UnavailableError(
                    f"the {self.description} has compute capability {self.chip / 10}, and 8.0 is needed"
                )
            self._stream = torch.cuda.Stream(self._device)
            with self._current():
                # torch lends each of its streams many times over, so capture takes one on which nobody else can queue.
                self._recorder = cupy.cuda.Stream(non_blocking=True)
            # What would fail later is found now, while the CPU can still be chosen: NVRTC may be missing or too old
            # for this chip, and Triton builds its launcher with the system's C compiler and Python's headers.
            self._function(RawKernel("soft_max"))
            _require_triton_cache(folder)
            triton.runtime.driver.active.get_current_target()
        except subprocess.CalledProcessError as error:
            raise UnavailableError("Triton cannot build its launcher; it needs Python's development headers") from error
        except (RuntimeError, OSError, AssertionError, LaunchError) as error:
            raise UnavailableError(str(error).strip().partition("\n")[0]) from error

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[1]

    def free_bytes(self) -> int:
        """With what torch has cached and can give back, which leaves out the gaps between live tensors."""
        counts = torch.cuda.memory_stats(self._device)
        reserved, active, gaps = (
            counts[f"{kind}_bytes.all.current"] for kind in ("reserved", "active", "inactive_split")
        )
        return torch.cuda.mem_get_info(self._device)[0] + reserved - active - gaps

    def allocate(self, size: int) -> torch.Tensor:
        try:
            with self._current():
                return torch.empty(size, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError as error:
            raise MemoryError from error

    @contextmanager
    def writing(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        # torch keeps a pinned block from reuse until the copy from it is done, so this need not wait.
        with self._current():
            host = _host_bytes(len(buffer))
            yield host.numpy()
            for target, part in zip(buffer.split(_LARGEST_PINNED), host.split(_LARGEST_PINNED), strict=True):
                target.copy_(part if len(host) <= _LARGEST_PINNED else part.pin_memory(), non_blocking=True)

    @contextmanager
    def reading(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        with self._current():
            host = _host_bytes(len(buffer))
            if not len(host):  # an empty copy would not wait
                self._stream.synchronize()
            elif len(host) <= _LARGEST_PINNED:
                host.copy_(buffer)
            else:
                for target, part in zip(host.split(_LARGEST_PINNED), buffer.split(_LARGEST_PINNED), strict=True):
                    target.copy_(_host_bytes(len(part)).copy_(part))
        yield host.numpy()

    def prepare(self, launch: Launch) -> Callable[[], None]:
        launch.check()
        return self._prepare_raw(launch) if isinstance(launch, RawLaunch) else self._prepare_triton(launch)

    def queue(self, work: Callable[[], None]) -> None:
        with self._current():
            work()

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Launches allocate nothing and draw no random numbers, so they need none of torch's process-wide capture."""
        usual, self._stream = self._stream, torch.cuda.ExternalStream(self._recorder.ptr, self._device)
        try:
            with self._current():
                # In any other mode, the garbage collector would break the capture by destroying an older graph.
                self._recorder.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
                try:
                    for launch in launches:
                        launch()
                finally:
                    graph = self._recorder.end_capture()
        finally:
            self._stream = usual
        self._replays.add(replay := _Replay(graph, usual, launches))
        return replay

    def close(self) -> None:
        # A traceback may hold a replay for long, and NCCL cannot end while a graph has its work.
        for replay in self._replays:
            replay.graph = None
        self._stream.synchronize()
        with self._current():
            torch.cuda.empty_cache()

    @contextmanager
    def _current(self) -> Iterator[None]:
        """CuPy follows torch's device. Its own `Device` would make a context on GPU 0 as it switched back."""
        # A buffer that was made in a caller's inference mode can be written only in that mode.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), torch.inference_mode():
            yield

    def _function(self, kernel: RawKernel) -> Any:
        if kernel not in self._functions:
            with self._current():
                module = cupy.RawModule(path=str(compile_raw(kernel, self.chip, self._folder)))
                self._functions[kernel] = module.get_function(kernel.name)
        return self._functions[kernel]

    def _prepare_raw(self, launch: RawLaunch) -> Callable[[], None]:
        function = self._function(launch.kernel)

        def run() -> None:
            with self._current():
                function(launch.grid, (launch.threads,), launch.values(), stream=_for_cupy(self._stream))

        return run

    def _prepare_triton(self, launch: TritonLaunch) -> Callable[[], None]:
        function, options = launch.kernel.load(self._folder)
        with self._current():
            compile_triton(launch, self._folder)

        def run() -> None:
            with self._current():
                function[launch.grid](*launch.arguments, **options)

        return run


@dataclass(eq=False)
class _Replay:
    graph: Any
    stream: torch.cuda.Stream
    launches: object  # which keep alive the memory that the graph points at

    def __call__(self) -> None:
        with torch.cuda.device(self.stream.device):
            self.graph.launch(_for_cupy(self.stream))


def _require_triton_cache(folder: Path) -> None:
    """Triton cannot work without one, and its own is in the home folder, which may be read-only."""
    own = Path(triton.knobs.cache.dir)
    if not os.access(next(path for path in (own, *own.parents) if os.access(path, os.F_OK)), os.W_OK):
        triton.knobs.cache.dir = str(folder / "triton")


def _for_cupy(stream: torch.cuda.Stream) -> Any:
    """Not every torch that we allow has the stream protocol itself."""
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream)))


def _host_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size <= _LARGEST_PINNED)
