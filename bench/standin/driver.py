"""The functions of libcuda that Triton and CuPy call. Each checks what a real driver would, and returns a status."""

import ctypes
import functools
import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.standin import cubin, native, ptx
from bench.standin.card import CHIPS, DRIVER_VERSION, Card, Stream
from bench.standin.errors import CudaError, Status
from bench.standin.interpreter import KernelLaunch
from bench.standin.native import Word, exported

_CONTEXT = 0xC0DE
_REGISTERS = 65536  # of a multiprocessor, and so of a block
_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _DEVICE_POINTER = 8, 3  # attributes of a function and of a pointer
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # an attribute of a launch
_NAMES = {status.value: ctypes.create_string_buffer(f"CUDA_ERROR_{status.name}".encode()) for status in Status}


@dataclass
class Module:
    """A loaded cubin and its parsed PTX."""

    cubin: cubin.Cubin
    ptx: ptx.Module


@dataclass
class Function:
    """A kernel of a loaded module."""

    entry: ptx.Entry
    registers: int
    max_dynamic_shared_bytes: int

    @property
    def max_threads(self) -> int:
        """The largest block size. Registers are allocated eight at a time, to four warps at a time."""
        return min(self.entry.max_threads, _REGISTERS // (-(-self.registers // 8) * 8) // 128 * 128)


class _LaunchAttribute(ctypes.Structure):
    """The layout of `CUlaunchAttribute`, with an integer for its value."""

    _fields_ = (("id", ctypes.c_int), ("gap", ctypes.c_int), ("value", ctypes.c_int), ("rest", ctypes.c_char * 60))


class _LaunchConfig(ctypes.Structure):
    """The layout of `CUlaunchConfig`."""

    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


def device_attribute(card: Card, attribute: int) -> int:
    """Return an attribute by its number in `CUdevice_attribute`, which cudart shares."""
    chip = CHIPS[card.chip]
    attributes = {
        1: 1024,  # threads in a block
        8: _DEFAULT_SHARED_BYTES,
        10: 32,  # lanes in a warp
        12: _REGISTERS,
        13: 1_500_000,  # the chip's clock, in kHz
        16: chip.multiprocessors,
        36: 1_500_000,  # the memory's clock
        37: 384,  # bits in the memory's bus
        75: card.chip // 10,
        76: card.chip % 10,
        81: chip.max_shared_bytes + 1024,  # of a multiprocessor
        97: chip.max_shared_bytes,
    }
    if attribute not in attributes:
        raise CudaError(Status.NOT_SUPPORTED, f"the stand-in does not know the device attribute {attribute}")
    return attributes[attribute]


class Driver:
    """Implements libcuda on the stand-in card. Each exported method is the C function that its decorator names."""

    def __init__(self, card: Card) -> None:
        self._card, self._thread = card, threading.local()
        self._parsed: dict[bytes, Module] = {}  # by cubin, unless it has variables, of which each load gets its own

    def connect(self, library: ctypes.CDLL) -> None:
        """Make the library's C functions call these methods."""
        self._library = library
        for name, method in native.exports(self):
            native.set_body(library, name, functools.partial(self._status_of, method))

    def bind_context(self) -> None:
        """Make the card's context current in this thread, as cudart does before its first call there."""
        self._thread.context = _CONTEXT

    @exported("cuGetProcAddress_v2")
    def procedure(self, name: Word, address: Word, version: int, flags: Word, status: Word) -> int:
        """Look a function up, as NVIDIA's bindings do for CuPy from 14.3 on. An unknown one is null, and no error."""
        found = getattr(self._library, ctypes.string_at(name).decode(), None)
        if status:
            _give(ctypes.c_int, status, found is None)
        return _give(ctypes.c_void_p, address, ctypes.cast(found or 0, ctypes.c_void_p).value or 0)

    @exported("cuGetErrorName")
    def error_name(self, status: int, name: Word) -> int:
        return _give(ctypes.c_void_p, name, ctypes.addressof(_NAMES[status]))

    @exported("cuGetErrorString")
    def error_string(self, status: int, text: Word) -> int:
        """Report the reason for this thread's last error, which says more than a real driver does."""
        return _give(ctypes.c_void_p, text, ctypes.addressof(getattr(self._thread, "reason", _NAMES[status])))

    @exported("cuDriverGetVersion")
    def version(self, version: Word) -> int:
        return _give(ctypes.c_int, version, DRIVER_VERSION)

    @exported("cuDeviceGet")
    def device(self, device: Word, index: int) -> int:
        if index:
            raise CudaError(Status.INVALID_DEVICE, "the stand-in has one card")
        return _give(ctypes.c_int, device, 0)

    @exported("cuDeviceGetAttribute")
    def attribute(self, value: Word, attribute: int, device: int) -> int:
        return _give(ctypes.c_int, value, device_attribute(self._card, attribute))

    @exported("cuDevicePrimaryCtxRetain")
    def primary_context(self, context: Word, device: int) -> int:
        return _give(ctypes.c_uint64, context, _CONTEXT)

    @exported("cuCtxGetCurrent")
    def current_context(self, context: Word) -> int:
        return _give(ctypes.c_uint64, context, getattr(self._thread, "context", 0))

    @exported("cuCtxSetCurrent")
    def set_context(self, context: Word) -> int:
        self._thread.context = context
        return 0

    @exported("cuCtxGetLimit")
    def limit(self, value: Word, limit: int) -> int:
        raise CudaError(Status.NOT_SUPPORTED, "the stand-in has no limits to read")

    @exported("cuCtxSetLimit")
    def set_limit(self, limit: int, value: Word) -> int:
        raise CudaError(Status.NOT_SUPPORTED, "the stand-in has no limits to set")

    @exported("cuPointerGetAttribute")
    def pointer_attribute(self, value: Word, attribute: int, pointer: Word) -> int:
        if attribute != _DEVICE_POINTER or not self._card.has(pointer):
            raise CudaError(Status.INVALID_VALUE, f"{pointer:#x} is not memory that the card can reach")
        return _give(ctypes.c_uint64, value, pointer)

    @exported("cuModuleLoad")
    def load_file(self, module: Word, path: Word) -> int:
        return _give(ctypes.c_uint64, module, self._load(Path(ctypes.string_at(path).decode()).read_bytes()))

    @exported("cuModuleLoadData")
    def load_data(self, module: Word, image: Word) -> int:
        return _give(ctypes.c_uint64, module, self._load(cubin.read_at(image)))

    @exported("cuModuleUnload")
    def unload(self, module: Word) -> int:
        self._card.forget(module)
        return 0

    @exported("cuModuleGetFunction")
    def function(self, function: Word, module: Word, name: Word) -> int:
        loaded = self._card.find(module, Module)
        entry = loaded.ptx.entry(ctypes.string_at(name).decode())
        found = Function(entry, loaded.cubin.registers(entry.name), _DEFAULT_SHARED_BYTES - entry.shared_bytes)
        return _give(ctypes.c_uint64, function, self._card.register(found))

    @exported("cuFuncGetAttribute")
    def function_attribute(self, value: Word, attribute: int, handle: Word) -> int:
        function = self._card.find(handle, Function)
        attributes = {0: function.max_threads, 1: function.entry.shared_bytes, 3: function.entry.local_bytes}
        attributes |= {4: function.registers, _MAX_DYNAMIC_SHARED_SIZE_BYTES: function.max_dynamic_shared_bytes}
        if attribute not in attributes:
            raise CudaError(Status.NOT_SUPPORTED, f"the stand-in does not know the function attribute {attribute}")
        return _give(ctypes.c_int, value, attributes[attribute])

    @exported("cuFuncSetAttribute")
    def set_function_attribute(self, handle: Word, attribute: int, value: int) -> int:
        function = self._card.find(handle, Function)
        if attribute != _MAX_DYNAMIC_SHARED_SIZE_BYTES:
            raise CudaError(Status.NOT_SUPPORTED, f"the stand-in cannot set the function attribute {attribute}")
        if value + function.entry.shared_bytes > CHIPS[self._card.chip].max_shared_bytes:
            raise CudaError(Status.INVALID_VALUE, f"{function.entry.name} asks for more shared memory than there is")
        function.max_dynamic_shared_bytes = value
        return 0

    @exported("cuFuncSetCacheConfig")
    def prefer_cache(self, handle: Word, preference: int) -> int:
        self._card.find(handle, Function)
        return 0

    @exported("cuLaunchKernel")
    def launch(
        self,
        handle: Word,
        grid_x: int,
        grid_y: int,
        grid_z: int,
        block_x: int,
        block_y: int,
        block_z: int,
        shared_bytes: int,
        stream: Word,
        parameters: Word,
    ) -> int:
        sizes = grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes
        return self._launch(handle, sizes, stream, parameters, is_dependent=False)

    @exported("cuLaunchKernelEx")
    def launch_with_config(self, config: Word, handle: Word, parameters: Word) -> int:
        settings = _LaunchConfig.from_address(config)
        attributes = {one.id: one.value for one in settings.attributes[: settings.attribute_count]}
        is_dependent = bool(attributes.pop(_PROGRAMMATIC_STREAM_SERIALIZATION, 0))
        if attributes:
            raise CudaError(Status.NOT_SUPPORTED, "the stand-in has no clusters or cooperative launches")
        if is_dependent and self._card.chip < 90:
            raise CudaError(Status.NOT_SUPPORTED, f"sm_{self._card.chip} has no dependent launches")
        return self._launch(handle, tuple(settings.sizes), settings.stream, parameters, is_dependent=is_dependent)

    def _launch(self, handle: int, sizes: Any, stream: int, parameters: int, *, is_dependent: bool) -> int:
        """Check and queue a launch. `sizes` has those of the grid, of a block, and of the dynamic shared memory."""
        self._require_context()
        function, grid, block, shared_bytes = self._card.find(handle, Function), sizes[:3], sizes[3:6], sizes[6]
        entry, threads = function.entry, math.prod(block)
        is_legal = all(1 <= size <= most for size, most in zip(grid + block, _MAX_GRID + _MAX_BLOCK, strict=True))
        if not is_legal or entry.required_threads not in (None, threads):
            raise CudaError(Status.INVALID_VALUE, f"{entry.name} cannot have a grid of {grid} and blocks of {block}")
        if threads > function.max_threads:
            raise CudaError(Status.LAUNCH_OUT_OF_RESOURCES, f"{entry.name} can have {function.max_threads} threads")
        if shared_bytes > function.max_dynamic_shared_bytes:
            raise CudaError(Status.INVALID_VALUE, f"{entry.name} has not opted in to {shared_bytes} shared bytes")
        launch = KernelLaunch(entry, grid, block, shared_bytes, _packed(entry, parameters), is_dependent)
        self._card.launch(self._card.find(stream, Stream), launch)
        return 0

    def _load(self, image: bytes) -> int:
        self._require_context()
        self._card.refuse_during_capture("loading a module")
        if not (module := self._parsed.get(image)):
            module = Module(binary := cubin.Cubin(image), ptx.Module(binary.ptx))
            if all(variable.space != "global" for variable in module.ptx.variables.values()):
                self._parsed[image] = module
        chip = self._card.chip
        if module.ptx.target // 10 != chip // 10 or module.ptx.target > chip:
            raise CudaError(Status.NO_BINARY_FOR_GPU, f"a cubin for sm_{module.ptx.target} cannot run on sm_{chip}")
        return self._card.register(module)

    def _require_context(self) -> None:
        self._card.require_no_fault()
        if getattr(self._thread, "context", 0) != _CONTEXT:
            raise CudaError(Status.INVALID_CONTEXT, "this thread has no current context")

    def _status_of(self, method: Callable[..., int], *arguments: int) -> int:
        try:
            return method(*arguments)
        except CudaError as error:
            self._thread.reason = ctypes.create_string_buffer(str(error).encode())
            return error.status
        except Exception as error:  # a fault in the stand-in, which must not be left pending in C code
            sys.excepthook(type(error), error, error.__traceback__)
            return Status.INVALID_VALUE


def _give(kind: Any, address: int, value: int) -> int:
    """Write a result where the caller asked for it, and return success."""
    kind.from_address(address).value = value
    return 0


def _packed(entry: ptx.Entry, pointers: int) -> bytes:
    """Return the values that an array of pointers points at, laid out as the kernel's parameters."""
    packed = bytearray(entry.parameter_bytes)
    for at, parameter in enumerate(entry.parameters):
        offset, address = entry.offsets[parameter.name], ctypes.c_uint64.from_address(pointers + 8 * at).value
        packed[offset : offset + parameter.size] = ctypes.string_at(address, parameter.size)
    return bytes(packed)
