"""A real GPU: streams, module loading and graph capture. This is all of the back end that the simulator replaces."""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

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
        major, minor = torch.cuda.get_device_capability(index)
        self.description, self.chip = torch.cuda.get_device_name(index), 10 * major + minor
        if self.chip < tuning.OLDEST_CHIP:
            raise UnavailableError(f"the {self.description} has compute capability {major}.{minor}, and 8.0 is needed")
        self.identity = str(torch.cuda.get_device_properties(index).uuid)
        self._device, self._folder = torch.device("cuda", index), folder
        self._functions: dict[RawKernel, Any] = {}
        try:
            self._stream = torch.cuda.Stream(self._device)
            handle = self._stream.cuda_stream  # not every torch that we allow has the stream protocol itself
            with cupy.cuda.Device(index):
                self._cupy_stream = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
            # What would fail later is found now, while the CPU can still be chosen: NVRTC may be missing or too old
            # for this chip, and Triton builds its launcher with the system's C compiler and Python's headers.
            self._function(RawKernel("soft_max"))
            triton.runtime.driver.active.get_current_target()
        except subprocess.CalledProcessError as error:
            raise UnavailableError("Triton cannot build its launcher; it needs Python's development headers") from error
        except (RuntimeError, OSError, AssertionError, LaunchError) as error:
            raise UnavailableError(str(error).strip().partition("\n")[0]) from error

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[1]

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return torch.cuda.mem_get_info(self._device)[0] + cached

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
        graph = torch.cuda.CUDAGraph()
        with self._current():
            # In any other mode, an allocation or a wait in one of the user's threads would break the capture.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                graph.capture_end()

        def replay(_keep_alive: object = launches) -> None:
            with self._current():
                graph.replay()

        return replay

    def close(self) -> None:
        self._stream.synchronize()
        with self._current():
            torch.cuda.empty_cache()

    @contextmanager
    def _current(self) -> Iterator[None]:
        # A buffer that was made in a caller's inference mode can be written only in that mode.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), torch.inference_mode():
            yield

    def _function(self, kernel: RawKernel) -> Any:
        if kernel not in self._functions:
            with cupy.cuda.Device(self._device.index):
                module = cupy.RawModule(path=str(compile_raw(kernel, self.chip, self._folder)))
                self._functions[kernel] = module.get_function(kernel.name)
        return self._functions[kernel]

    def _prepare_raw(self, launch: RawLaunch) -> Callable[[], None]:
        function = self._function(launch.kernel)

        def run() -> None:
            # CuPy has its own current stream. A launch on any other than ours would be missing from the graph.
            with cupy.cuda.Device(self._device.index), self._cupy_stream:
                function(launch.grid, (launch.threads,), launch.values())

        return run

    def _prepare_triton(self, launch: TritonLaunch) -> Callable[[], None]:
        function, options = launch.kernel.load(self._folder)
        with self._current():
            compile_triton(launch, self._folder)

        def run() -> None:
            with self._current():
                function[launch.grid](*launch.arguments, **options)

        return run


def _host_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size <= _LARGEST_PINNED)
