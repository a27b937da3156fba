"""`torch.cuda` for the stand-in card, whose tensors are CPU tensors in the card's memory.

Copies are queued on the current stream, as kernels are. Any other operation first lets that stream catch up, and then
runs on the CPU, so it takes no time on the card's clock and cannot be captured.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only

from bench.standin import card as cards
from bench.standin.errors import CudaError, Status

_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor", "rand", "randn", "randint")
_READ_NO_VALUES = {
    *("__get__", "__len__", "__hash__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"),
    *(
        "as_strided",
        "detach",
        "narrow",
        "permute",
        "split",
        "squeeze",
        "transpose",
        "unsqueeze",
        "untyped_storage",
        "view",
    ),
}
_DEVICE = torch.device("cuda", 0)
_plain = torch._C.DisableTorchFunctionSubclass
_thread = threading.local()
_card: cards.Card


@contextmanager
def _calling_the_card() -> Iterator[None]:
    try:
        with _card.off_the_clock():
            yield
    except CudaError as error:
        if error.status == Status.OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"CUDA {error}") from None
        raise torch.AcceleratorError(f"CUDA error: {error}") from None


class Stream:
    """Stands in for `torch.cuda.Stream`, with the same methods."""

    device = _DEVICE

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.cuda_stream = _card.create_stream()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    @property
    def queue(self) -> cards.Stream:
        """The card's stream behind this one."""
        return _card.find(self.cuda_stream, cards.Stream)

    @_calling_the_card()
    def synchronize(self) -> None:
        _card.synchronize(self.queue)

    def query(self) -> bool:
        return self.record_event().query()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, other: Self) -> None:
        self.wait_event(other.record_event())


class ExternalStream(Stream):
    """Stands in for `torch.cuda.ExternalStream`."""

    def __init__(self, handle: int, device: object = None) -> None:
        self.cuda_stream = handle


class Event:
    """Stands in for `torch.cuda.Event`, with the same methods."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._is_timed, self._point = enable_timing, cards.Event(_card.default_stream, 0, 0.0)

    @_calling_the_card()
    def record(self, stream: Stream | None = None) -> None:
        self._point = _card.record((stream or current_stream()).queue)

    @_calling_the_card()
    def wait(self, stream: Stream | None = None) -> None:
        _card.queue_wait((stream or current_stream()).queue, self._point)

    @_calling_the_card()
    def query(self) -> bool:
        return _card.has_passed(self._point)

    @_calling_the_card()
    def synchronize(self) -> None:
        _card.wait(self._point)

    @_calling_the_card()
    def elapsed_time(self, end: Self) -> float:
        if not (self._is_timed and end._is_timed):
            raise ValueError("both events must be created with enable_timing=True")
        return 1e3 * _card.seconds_between(self._point, end._point)


class DeviceTensor(torch.Tensor):
    """A CPU tensor in the card's memory that presents itself as a CUDA tensor."""

    device: Any = _DEVICE
    is_cuda, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _READ_NO_VALUES or (name == "__getitem__" and isinstance(args[1], int | slice)):
            with _plain():
                result = function(*args, **kwargs)
                return tuple(map(_as_view, result)) if name == "split" else _as_view(result)
        with _plain(), _calling_the_card():
            if name == "copy_":
                return _copy(*args, **kwargs)
            if name in ("numpy", "__array__"):
                raise TypeError("can't convert a cuda:0 tensor to NumPy; use Tensor.cpu() first")
            _card.catch_up(current_stream().queue)
            return tree_map_only(torch.Tensor, _on_device, function(*args, **kwargs))

    def cpu(self) -> torch.Tensor:  # type: ignore[override]
        return self.to("cpu")


def current_stream(device: object = None) -> Stream:
    """Return this thread's current stream."""
    return getattr(_thread, "stream", None) or ExternalStream(0)


@contextmanager
def _using_stream(stream: Stream) -> Iterator[None]:
    usual, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = usual


@_calling_the_card()
def _synchronize(device: object = None) -> None:
    _card.synchronize()


@_calling_the_card()
def _memory(device: object = None) -> tuple[int, int]:
    return _card.memory_bytes - _card.used_bytes, _card.memory_bytes


def _memory_stats(device: object = None) -> dict[str, int]:
    free, total = _memory()
    counts = {"reserved": total - free, "active": total - free, "allocated": total - free, "inactive_split": 0}
    return {f"{kind}_bytes.all.current": count for kind, count in counts.items()}


def _properties(device: object = None) -> SimpleNamespace:
    (major, minor), chip = divmod(_card.chip, 10), cards.CHIPS[_card.chip]
    sizes = {"total_memory": _card.memory_bytes, "multi_processor_count": chip.multiprocessors}
    return SimpleNamespace(name=_card.name, uuid="stand-in", major=major, minor=minor, **sizes)


def _allocated_like(tensor: torch.Tensor, *, is_pinned: bool = False) -> torch.Tensor:
    with _calling_the_card(), _plain():
        memory = _card.allocate(tensor.nbytes, current_stream().queue, is_pinned=is_pinned)
        flat = torch.from_numpy(memory).view(tensor.dtype) if tensor.nbytes else tensor.new_empty(0, device="cpu")
        return flat.view(tensor.shape).as_subclass(torch.Tensor if is_pinned else DeviceTensor)


def _as_view(result: object) -> object:
    return result.as_subclass(DeviceTensor) if isinstance(result, torch.Tensor) else result


def _on_device(result: torch.Tensor) -> torch.Tensor:
    """Return an operation's result as a tensor of the card's, after moving it there if it has memory of its own."""
    if isinstance(result, DeviceTensor):
        return result
    if not result.numel() or _card.has(result.data_ptr()):
        return result.as_subclass(DeviceTensor)
    with _plain():
        return _allocated_like(result).copy_(result)


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    def run() -> None:
        with _plain(), torch.inference_mode():
            target.copy_(source)

    if target.numel():  # torch does not even wait for an empty copy
        queue = current_stream().queue
        _card.copy(queue, target.data_ptr(), source.data_ptr(), target.nbytes, run)
        if not non_blocking and not (isinstance(target, DeviceTensor) and isinstance(source, DeviceTensor)):
            _card.synchronize(queue)
    return target


def _is_cuda(device: Any) -> bool:
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _factory(usual: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(usual)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        is_pinned = kwargs.pop("pin_memory", False)
        if not is_pinned and not _is_cuda(kwargs.get("device")):
            return usual(*args, **kwargs)
        with _calling_the_card(), _plain():
            is_empty = usual.__name__ == "empty"
            values = usual(*args, **kwargs | {"device": "meta" if is_empty else "cpu"})
            tensor = _allocated_like(values, is_pinned=is_pinned)
            return tensor if is_empty else tensor.copy_(values)

    return make


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
    is_on_card = isinstance(self, DeviceTensor)
    if device is not None and _is_cuda(device) != is_on_card:
        return torch.empty(self.shape, dtype=dtype or self.dtype, device=device).copy_(self, non_blocking)
    if is_on_card:  # it stays in the host's memory, whatever device is named
        return torch._C.TensorBase.to(self, dtype or self.dtype, copy=kwargs.get("copy", False))
    return torch._C.TensorBase.to(self, *args, **kwargs)


def install(card: cards.Card) -> None:
    """Patch torch so that its CUDA device is this card."""
    global _card
    _card = card
    torch.version.cuda = f"{cards.DRIVER_VERSION // 1000}.0"
    _device_constructors()  # caches the real factories, which `with torch.device(...)` must go on knowing
    replacements: dict[Any, dict[str, Any]] = {
        torch: {name: _factory(getattr(torch, name)) for name in _FACTORIES},
        torch.Tensor: {
            "to": _to,
            "cuda": lambda self, device=None, non_blocking=False: self.to(_DEVICE, non_blocking=non_blocking),
            "pin_memory": lambda self: _allocated_like(self, is_pinned=True).copy_(self),
            "is_pinned": lambda self: card.is_pinned(self.data_ptr()),
        },
        torch.cuda: {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "device": nullcontext,
            "get_device_properties": _properties,
            "Stream": Stream,
            "ExternalStream": ExternalStream,
            "Event": Event,
            "stream": _using_stream,
            "current_stream": current_stream,
            "default_stream": lambda device=None: ExternalStream(0),
            "is_current_stream_capturing": lambda: current_stream().queue.captured is not None,
            "synchronize": _synchronize,
            "mem_get_info": _memory,
            "memory_stats": _memory_stats,
            "memory_allocated": lambda device=None: _memory_stats()["allocated_bytes.all.current"],
            "empty_cache": lambda: None,
        },
        torch._C: {"_cuda_getCurrentRawStream": lambda device: current_stream().cuda_stream},
    }
    for owner, members in replacements.items():
        for name, member in members.items():
            setattr(owner, name, member)
