"""The calls into cudart that CuPy makes for streams, events, graphs and memory.

CuPy links cudart statically, and that talks to a real driver through private tables. But CuPy's other modules reach it
only through the functions that one Cython module exports, so those are replaced before anything has imported them.
Every other one fails as it would with no driver.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from bench.standin import native
from bench.standin.card import DRIVER_VERSION, Card, Event, Stream, Work
from bench.standin.driver import Driver, device_attribute
from bench.standin.errors import CudaError, Status
from bench.standin.native import Word, exported

_UNREGISTERED, _HOST, _DEVICE = range(3)  # as in `cudaMemoryType`

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


def keep_ptx(nvrtc: Any) -> None:
    """Have NVRTC put the PTX in every cubin, so that a program's own `RawKernel` can run too."""
    compile_program = nvrtc.compileProgram

    def compile_with_line_information(program: int, options: Sequence[str]) -> None:
        is_asked = {"-lineinfo", "--generate-line-info"} & set(options)
        compile_program(program, options if is_asked else (*options, "--generate-line-info"))

    nvrtc.compileProgram = compile_with_line_information


class CupyRuntime:
    """Implements the cudart functions that CuPy calls.

    Each method has the leading parameters of its Cython function. The rest are flags that change nothing here.
    """

    def __init__(self, card: Card, driver: Driver) -> None:
        self._card, self._driver = card, driver
        self._allocations: dict[int, np.ndarray] = {}

    def connect(self, library: ctypes.CDLL, runtime: ModuleType) -> None:
        """Replace the functions of CuPy's `runtime` module with these methods, for both Python and Cython callers."""

        def call(method: Callable[..., Any], *arguments: int) -> Any:
            self._driver.bind_context()
            try:
                return method(*arguments[: method.__code__.co_argcount - 1])
            except CudaError as error:
                raise runtime.CUDARuntimeError(error.status) from error

        for c_name, method in native.exports(self):
            name, body = c_name.removeprefix("cupy_"), functools.partial(call, method)
            native.set_body(library, c_name, body)
            signature = _capsule_name(runtime.__pyx_capi__[name])
            runtime.__pyx_capi__[name] = _new_capsule(ctypes.cast(library[c_name], ctypes.c_void_p), signature, None)
            setattr(runtime, name, body)

    @exported("cupy__ensure_context")
    def ensure_context(self) -> None:
        """Do nothing, since every call already binds the context."""

    @exported("cupy_driverGetVersion")
    def driver_version(self) -> int:
        return DRIVER_VERSION

    @exported("cupy_runtimeGetVersion")
    def runtime_version(self) -> int:
        return DRIVER_VERSION

    @exported("cupy_getDevice")
    def device(self) -> int:
        return 0

    @exported("cupy_getDeviceCount")
    def device_count(self) -> int:
        return 1

    @exported("cupy_setDevice")
    def set_device(self, device: int) -> None:
        if device:
            raise CudaError(Status.INVALID_DEVICE, "the stand-in has one card")

    @exported("cupy_deviceGetAttribute")
    def attribute(self, attribute: int) -> int:
        return device_attribute(self._card, attribute)

    @exported("cupy_deviceSynchronize")
    def synchronize(self) -> None:
        self._card.synchronize()

    @exported("cupy_streamCreateWithFlags")
    def create_stream(self) -> Word:
        return self._card.create_stream()

    @exported("cupy_streamCreateWithPriority")
    def create_stream_with_priority(self) -> Word:
        return self._card.create_stream()

    @exported("cupy_streamDestroy")
    def destroy_stream(self, stream: Word) -> None:
        self._card.forget(stream)

    @exported("cupy_streamSynchronize")
    def synchronize_stream(self, stream: Word) -> None:
        self._card.synchronize(self._card.find(stream, Stream))

    @exported("cupy_streamQuery")
    def query_stream(self, stream: Word) -> object:
        return 0 if self._card.has_passed(self._card.record(self._card.find(stream, Stream))) else Status.NOT_READY

    @exported("cupy_streamWaitEvent")
    def wait_event(self, stream: Word, event: Word) -> None:
        self._card.queue_wait(self._card.find(stream, Stream), self._card.find(event, Event))

    @exported("cupy_eventCreateWithFlags")
    def create_event(self) -> Word:
        return self._card.register(Event(self._card.default_stream, 0, 0.0))

    @exported("cupy_eventDestroy")
    def destroy_event(self, event: Word) -> None:
        self._card.forget(event)

    @exported("cupy_eventRecord")
    def record_event(self, event: Word, stream: Word) -> None:
        self._card.replace(event, self._card.record(self._card.find(stream, Stream)))

    @exported("cupy_eventSynchronize")
    def synchronize_event(self, event: Word) -> None:
        self._card.wait(self._card.find(event, Event))

    @exported("cupy_eventQuery")
    def query_event(self, event: Word) -> object:
        return 0 if self._card.has_passed(self._card.find(event, Event)) else Status.NOT_READY

    @exported("cupy_eventElapsedTime")
    def milliseconds_between(self, start: Word, end: Word) -> float:
        return 1e3 * self._card.seconds_between(self._card.find(start, Event), self._card.find(end, Event))

    @exported("cupy_streamIsCapturing")
    def is_capturing(self, stream: Word) -> int:
        return int(self._card.find(stream, Stream).captured is not None)

    @exported("cupy_streamBeginCapture")
    def begin_capture(self, stream: Word) -> None:
        self._card.begin_capture(self._card.find(stream, Stream))

    @exported("cupy_streamEndCapture")
    def end_capture(self, stream: Word) -> Word:
        return self._card.register(self._card.end_capture(self._card.find(stream, Stream)))

    @exported("cupy_graphInstantiate")
    def instantiate_graph(self, graph: Word) -> Word:
        return self._card.register(tuple(self._card.find(graph, list)))

    @exported("cupy_graphLaunch")
    def launch_graph(self, executable: Word, stream: Word) -> None:
        self._card.replay(self._card.find(stream, Stream), self._card.find(executable, tuple))

    @exported("cupy_graphDestroy")
    def destroy_graph(self, graph: Word) -> None:
        self._card.forget(graph)

    @exported("cupy_graphExecDestroy")
    def destroy_executable(self, executable: Word) -> None:
        self._card.forget(executable)

    @exported("cupy_malloc")
    def allocate(self, size: Word) -> Word:
        return self._kept(self._card.allocate(size, self._card.default_stream))

    @exported("cupy_hostAlloc")
    def allocate_pinned(self, size: Word) -> Word:
        return self._kept(self._card.allocate(size, self._card.default_stream, is_pinned=True))

    @exported("cupy_hostRegister")
    def pin(self, address: Word, size: Word) -> None:
        self._card.pin(address, size)

    @exported("cupy_hostUnregister")
    def unpin(self, address: Word) -> None:
        self._card.unpin(address)

    @exported("cupy_free")
    def free(self, address: Word) -> None:
        del self._allocations[address]

    @exported("cupy_freeHost")
    def free_pinned(self, address: Word) -> None:
        del self._allocations[address]

    @exported("cupy_pointerGetMemoryType")
    def memory_type(self, address: Word) -> int:
        return (
            _DEVICE if self._card.is_on_device(address) else _HOST if self._card.is_pinned(address) else _UNREGISTERED
        )

    @exported("cupy_memcpyAsync")
    def copy_async(self, target: Word, source: Word, size: Word, direction: int, stream: Word) -> None:
        self._card.copy(self._card.find(stream, Stream), target, source, size)

    @exported("cupy_memcpy")
    def copy(self, target: Word, source: Word, size: Word) -> None:
        self.copy_async(target, source, size, 0, 0)
        self.synchronize_stream(0)

    @exported("cupy_memsetAsync")
    def fill_async(self, target: Word, value: int, size: Word, stream: Word) -> None:
        self._card.submit(self._card.find(stream, Stream), Work("copy", lambda: ctypes.memset(target, value, size)))

    @exported("cupy_memset")
    def fill(self, target: Word, value: int, size: Word) -> None:
        self.fill_async(target, value, size, 0)

    def _kept(self, memory: np.ndarray) -> int:
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data
