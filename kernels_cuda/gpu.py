"""A real GPU: streams, module loading and graph capture. This is all of the back end that the simulator replaces."""

import os
import re
import subprocess
import threading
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
from cupy_backends.cuda.libs import nvrtc

from kernels_cuda import tuning
from kernels_cuda.compiler import compile_raw, compile_triton, load_triton
from kernels_cuda.copy_stream import CopyStream
from kernels_cuda.cublas import Cublas
from kernels_cuda.device import Copy, UnavailableError, Upload
from kernels_cuda.driver import launch_kernel
from kernels_cuda.launches import CublasLaunch, Launch, LaunchError, RawKernel, RawLaunch, TritonKernel, TritonLaunch

# torch never gives pinned memory back, so what is larger than this passes through it in parts.
_MAX_PINNED_BYTES = 64 << 20
_FIRST_THREADS = 128
_OLDEST_DRIVER_WITH_DEPENDENT_EDGES = 12030  # before CUDA 12.3, a graph cannot express a dependent launch


def count() -> int:
    """Return the number of GPUs, or raise an `UnavailableError` that says why there is none."""
    if torch.version.cuda is None:
        raise UnavailableError(f"torch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"torch finds no GPU that works with CUDA {torch.version.cuda}; the driver may be too old"
        )
    return torch.cuda.device_count()


class Gpu:
    """One card. Whatever goes wrong on it once it is open is raised as `error_type`, with the card's name."""

    def __init__(self, index: int, folder: Path, error_type: type[Exception], acting_as: int | None = None) -> None:
        """Open the GPU with this index, and run one raw and one Triton kernel on it.

        `acting_as` is another compute capability, whose kernels and tile sizes it then uses, compiled for its own.
        """
        if index >= count():
            raise UnavailableError(f"there is no GPU {index}; they are numbered 0 to {count() - 1}")
        if triton.knobs.runtime.interpret:
            raise UnavailableError("TRITON_INTERPRET is set, so Triton would not run on the GPU")
        self._device, self._folder, self._error_type = torch.device("cuda", index), folder, error_type
        self._functions: dict[RawKernel, Any] = {}
        self._cublas: Cublas | None = None  # until a launch needs it, since a handle takes time and memory
        self._opening_cublas = threading.Lock()
        self._copy_stream: CopyStream | None = None  # until experts are offloaded
        self._replays: WeakSet[_Replay] = WeakSet()
        self.failure: str | None = None
        try:
            properties = torch.cuda.get_device_properties(index)
            self.description, self.identity = properties.name, str(properties.uuid)
            self.multiprocessors = properties.multi_processor_count
            self.chip = self._own_chip = 10 * properties.major + properties.minor
            if self.chip < tuning.OLDEST_CHIP:
                raise UnavailableError(
                    f"the {self.description} has compute capability {self.chip / 10}, and 8.0 is needed"
                )
            if acting_as and acting_as != self.chip:
                self._act_as(acting_as)
            self._stream = self._queuing_stream = torch.cuda.Stream(self._device)
            with self._current():
                # torch lends each of its streams many times over, so capture takes one on which nobody else can queue.
                self._recorder = cupy.cuda.Stream(non_blocking=True)
            self._may_depend = cupy.cuda.runtime.driverGetVersion() >= _OLDEST_DRIVER_WITH_DEPENDENT_EDGES
            _require_triton_cache(folder)
            self._run_first_kernels()
            self.software = _software()
        except subprocess.CalledProcessError as error:
            raise UnavailableError("Triton cannot build its launcher; it needs Python's development headers") from error
        except (RuntimeError, OSError, AssertionError, MemoryError, error_type) as error:
            raise UnavailableError(_first_line(error)) from error

    def total_bytes(self) -> int:
        with self._guarded():
            return torch.cuda.mem_get_info(self._device)[1]

    def free_bytes(self) -> int:
        """Return the free memory, with what torch has cached and can give back.

        That leaves out the gaps between live tensors.
        """
        with self._guarded():
            counts = torch.cuda.memory_stats(self._device)
            reserved, active, gaps = (
                counts[f"{kind}_bytes.all.current"] for kind in ("reserved", "active", "inactive_split")
            )
            return torch.cuda.mem_get_info(self._device)[0] + reserved - active - gaps

    def allocate(self, size: int) -> torch.Tensor:
        with self._current():
            try:
                return torch.empty(size, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError as error:
                raise MemoryError(f"{self._device} is out of memory") from error

    def allocate_pinned(self, size: int) -> torch.Tensor:
        # With unified addressing, kernels reach pinned memory at the host's own addresses.
        with self._current():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    @contextmanager
    def writing(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        # torch keeps a pinned block from reuse until the copy from it is done, so this need not wait.
        with self._current():
            host = _host_bytes(len(buffer))
        yield host.numpy()
        with self._current():
            for target, part in zip(buffer.split(_MAX_PINNED_BYTES), host.split(_MAX_PINNED_BYTES), strict=True):
                target.copy_(part if len(host) <= _MAX_PINNED_BYTES else part.pin_memory(), non_blocking=True)

    @contextmanager
    def reading(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        with self._current():
            host = _host_bytes(len(buffer))
            if not len(host):  # an empty copy would not wait
                self._stream.synchronize()
            elif len(host) <= _MAX_PINNED_BYTES:
                host.copy_(buffer)
            else:
                for target, part in zip(host.split(_MAX_PINNED_BYTES), buffer.split(_MAX_PINNED_BYTES), strict=True):
                    target.copy_(_host_bytes(len(part)).copy_(part))
        yield host.numpy()

    def download(self, buffer: torch.Tensor) -> Callable[[], np.ndarray]:
        if len(buffer) > _MAX_PINNED_BYTES:
            with self.reading(buffer) as unpinned:
                return unpinned.view
        with self._current():
            host = _host_bytes(len(buffer)).copy_(buffer, non_blocking=True)
            arrival = self._stream.record_event()

        def wait() -> np.ndarray:
            with self._guarded():
                arrival.synchronize()
            return host.numpy().copy()  # so that the caller's result does not hold pinned memory

        return wait

    def pin(self, memory: np.ndarray) -> bool:
        return self._open_copy_stream().pin(memory)

    def upload_beside(self, copies: Sequence[Copy]) -> Upload:
        return self._open_copy_stream().upload(copies)

    def end_uploads(self) -> None:
        if copy_stream := self._copy_stream:
            self._copy_stream = None
            copy_stream.close()

    def prepare(self, launch: Launch) -> Callable[[], None]:
        launch.check()
        if isinstance(launch, CublasLaunch):
            return self._prepare_cublas(launch)
        return self._prepare_raw(launch) if isinstance(launch, RawLaunch) else self._prepare_triton(launch)

    def queue(self, work: Callable[[], None]) -> None:
        """Run torch work, such as an NCCL collective, on this GPU's stream. Its errors are not translated."""
        with self._selected():
            work()

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Capture the launches as a CUDA graph.

        Launches allocate nothing and draw no random numbers, so they need none of torch's process-wide capture.
        """
        self._queuing_stream = torch.cuda.ExternalStream(self._recorder.ptr, self._device)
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
            self._queuing_stream = self._stream
        self._replays.add(replay := _Replay(graph, self._replay, launches))
        return replay

    def close(self) -> None:
        # A traceback may hold a replay for long, and NCCL cannot end while a graph has its work.
        for replay in self._replays:
            replay.graph = None
        self.end_uploads()
        if not self.failure:
            with self._current():
                self._stream.synchronize()
                if cublas := self._cublas:
                    self._cublas = None
                    cublas.close()
                torch.cuda.empty_cache()

    @contextmanager
    def _current(self) -> Iterator[None]:
        with self._guarded(), self._selected():
            yield

    @contextmanager
    def _selected(self) -> Iterator[None]:
        """Make this GPU and its stream current.

        CuPy follows torch's device. Its own `Device` would make a context on GPU 0 as it switched back.
        """
        # A buffer that was made in a caller's inference mode can be written only in that mode.
        with torch.cuda.device(self._device), torch.cuda.stream(self._queuing_stream), torch.inference_mode():
            yield

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Translate the errors of torch, CuPy and Triton, and refuse all work after a fatal one."""
        if self.failure:
            raise self._error_type(self.failure)
        try:
            yield
        except (RuntimeError, triton.TritonError, LaunchError) as error:
            message = f"{self._device} ({self.description}) failed: {_first_line(error)}"
            if self._is_context_lost():
                self.failure = message = f"{message}. CUDA cannot use it again until this process is restarted"
            raise self._error_type(message) from error

    def _is_context_lost(self) -> bool:
        """Return whether the CUDA context has a sticky error, after which every call fails, even a synchronize."""
        try:
            self._stream.synchronize()
        except RuntimeError:
            return True
        return False

    def _act_as(self, chip: int) -> None:
        is_larger = tuning.shared_memory_bytes(chip) > tuning.shared_memory_bytes(self.chip)
        if chip < tuning.OLDEST_CHIP or tuning.has_wgmma(chip) or is_larger:
            raise UnavailableError(f"the {self.description} cannot run the kernels of sm_{chip}")
        # Triton would use the card's newest tensor-core instructions. It has no such option but the environment.
        os.environ.update(DISABLE_MMA_V3="1", DISABLE_MMA_V5="1")
        self.chip, self.description = chip, f"{self.description} as sm_{chip}"

    def _run_first_kernels(self) -> None:
        """Find what would fail later, while the CPU can still be chosen.

        NVRTC may be missing or too old for this chip, and the driver may refuse either compiler's cubins. Triton also
        builds its launcher with the system's C compiler and Python's headers.
        """
        memory, count = self.allocate(4 * _FIRST_THREADS), _FIRST_THREADS
        numbers = memory.view(torch.int32)
        self.prepare(RawLaunch(RawKernel("count_up"), (1,), count, (numbers,)))()
        self.prepare(TritonLaunch(TritonKernel("running_sum", (("COUNT", count),), 4, 1), (1,), (numbers,)))()
        with self.reading(memory) as host:
            if not np.array_equal(host.view(np.int32), np.arange(count).cumsum()):
                raise UnavailableError(f"the {self.description} gives wrong results in the simplest kernels")

    def _replay(self, graph: Any) -> None:
        with self._guarded(), torch.cuda.device(self._device):
            graph.launch(_for_cupy(self._stream))

    def _prepare_raw(self, launch: RawLaunch) -> Callable[[], None]:
        if (kernel := launch.kernel) not in self._functions:
            with self._current():
                module = cupy.RawModule(path=str(compile_raw(kernel, self._own_chip, self._folder)))
                loaded = module.get_function(kernel.name)
                if kernel.shared_bytes:
                    loaded.max_dynamic_shared_size_bytes = kernel.shared_bytes
                self._functions[kernel] = loaded.kernel
        function, is_dependent = self._functions[kernel], self._may_depend and kernel.is_dependent(self._own_chip)

        def run() -> None:
            with self._current():
                cupy.cuda.runtime.setDevice(self._device.index)  # torch leaves a new thread with no context
                launch_kernel(function.ptr, launch, self._queuing_stream.cuda_stream, is_dependent=is_dependent)

        return run

    def _prepare_triton(self, launch: TritonLaunch) -> Callable[[], None]:
        with self._current():
            function, options = load_triton(launch.kernel, self._folder, may_depend=self._may_depend)
            # Giving it a grid loads the cubin and builds the launcher, which the first launch would otherwise do.
            compile_triton(launch, self._folder, may_depend=self._may_depend)[launch.grid]

        def run() -> None:
            with self._current():
                function[launch.grid](*launch.arguments, **options)

        return run

    def _prepare_cublas(self, launch: CublasLaunch) -> Callable[[], None]:
        expand, scale = self._prepare_triton(launch.expansion), self._prepare_raw(launch.scaling)
        self._open_cublas()

        def run() -> None:
            expand()
            with self._current():
                self._open_cublas().multiply(launch.gemm, self._queuing_stream.cuda_stream)
            scale()

        return run

    def _open_copy_stream(self) -> CopyStream:
        if not self._copy_stream:
            with self._guarded():
                self._copy_stream = CopyStream(self._stream, self._guarded)
        return self._copy_stream

    def _open_cublas(self) -> Cublas:
        with self._opening_cublas, self._current():
            self._cublas = self._cublas or Cublas()
            return self._cublas


@dataclass(eq=False)
class _Replay:
    graph: Any
    launch: Callable[[Any], None]
    launches: object  # which keep alive the memory that the graph points at

    def __call__(self) -> None:
        self.launch(self.graph)


def _first_line(error: Exception) -> str:
    """Return an error's message without torch's lines of advice."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _software() -> str:
    """Return the versions that a kernel's results depend on. Only the driver's file name has its whole version."""
    driver = re.findall(r"/.*/libcuda\.so.*", Path("/proc/self/maps").read_text("utf-8", "replace"))[0]
    compilers = f"NVRTC {'.'.join(map(str, nvrtc.getVersion()))}, Triton {triton.__version__}"
    return f"CUDA {cupy.cuda.runtime.driverGetVersion()} in {driver}, {compilers}"


def _require_triton_cache(folder: Path) -> None:
    """Move Triton's cache into `folder` if need be.

    It cannot work without one, and its own is in the home folder, which may be read-only.
    """
    own = Path(triton.knobs.cache.dir)
    if not os.access(next(path for path in (own, *own.parents) if os.access(path, os.F_OK)), os.W_OK):
        triton.knobs.cache.dir = str(folder / "triton")


def _for_cupy(stream: torch.cuda.Stream) -> Any:
    """Return a torch stream as CuPy's. Not every torch that we allow has the stream protocol itself."""
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream)))


def _host_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size <= _MAX_PINNED_BYTES)
