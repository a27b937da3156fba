"""A real GPU's second stream, on which uploads run beside its kernels, and the pinning of host memory for them."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

import cupy
import numpy as np
import torch

from kernels_cuda.device import Copy, Upload

_BOUNCE_BYTES = 16 << 20
_PORTABLE = 1  # as in `cudaHostRegister`: for every GPU


class _Pinned:
    """A host allocation that is pinned for as long as this object lives."""

    def __init__(self, memory: np.ndarray) -> None:
        cupy.cuda.runtime.hostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)
        self.addresses = range(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        weakref.finalize(self, _unpin, memory).atexit = False


# CUDA refuses to pin memory twice, so the GPUs of a model share these.
_pinned: weakref.WeakValueDictionary[int, _Pinned] = weakref.WeakValueDictionary()
_pinning = threading.Lock()


class CopyStream:
    """Uploads that overlap the work of a GPU's main stream. `guarded` translates that GPU's errors."""

    def __init__(self, main: torch.cuda.Stream, guarded: Callable[[], AbstractContextManager[None]]) -> None:
        self._main, self._stream, self._guarded = main, torch.cuda.Stream(main.device), guarded
        self._pins: list[_Pinned] = []
        self._bouncer = ThreadPoolExecutor(1, "gpullm-bounce")
        # Each has the event of its latest upload, for which a thread sleeps, since the CPU's kernels need the cores.
        self._bounce_buffers: list[tuple[np.ndarray, torch.cuda.Event]] = []
        self._latest: Future[torch.cuda.Event] | None = None
        self._copies: Sequence[Copy] = ()  # torch knows only of the main stream, and would reuse their memory

    def pin(self, memory: np.ndarray) -> bool:
        """Pin a host allocation until `close`, and return whether the system allowed that."""
        with self._guarded(), _pinning, torch.cuda.device(self._main.device):
            cupy.cuda.runtime.setDevice(self._main.device.index)
            try:
                pinned = _pinned.get(memory.ctypes.data) or _Pinned(memory)
            except cupy.cuda.runtime.CUDARuntimeError:
                return False
            self._pins.append(_pinned.setdefault(memory.ctypes.data, pinned))
            return True

    def upload(self, copies: Sequence[Copy]) -> Upload:
        """Start copies that follow all earlier uploads, and the work that the main stream has now."""
        if self._latest:
            self._latest.exception()  # waits until it is all queued
        with self._guarded():
            self._stream.wait_stream(self._main)
        self._copies = copies
        if all(any(source.ctypes.data in pin.addresses for pin in self._pins) for *_, source in copies):
            queued: Future[torch.cuda.Event] = Future()
            queued.set_result(self._queue(copies))
        else:
            queued = self._bouncer.submit(self._bounce, copies)
        self._latest = queued

        def is_done() -> bool:
            with self._guarded():
                return queued.done() and (queued.exception() is not None or queued.result().query())

        def join() -> None:
            arrival = queued.result()
            with self._guarded():
                self._main.wait_event(arrival)

        return Upload(is_done, join)

    def close(self) -> None:
        """Wait for both streams, and let go of the uploads' sources and targets."""
        self._bouncer.shutdown()
        with suppress(RuntimeError):  # after a fatal error, nothing is running
            self._stream.synchronize()
            self._main.synchronize()
        self._pins, self._copies, self._bounce_buffers = [], (), []

    def _queue(self, copies: Sequence[Copy]) -> torch.cuda.Event:
        """Upload pinned memory. This goes by addresses, since torch takes longer for a copy than CUDA does."""
        runtime, stream = cupy.cuda.runtime, self._stream.cuda_stream
        with self._guarded(), torch.cuda.device(self._main.device):
            runtime.setDevice(self._main.device.index)  # torch leaves a new thread with no context
            for target, offset, source in copies:
                address = target.data_ptr() + offset
                runtime.memcpyAsync(address, source.ctypes.data, len(source), runtime.memcpyHostToDevice, stream)
            return self._stream.record_event()

    def _bounce(self, copies: Sequence[Copy]) -> torch.cuda.Event:
        """Upload pageable memory through two pinned buffers, of which one is filled while the other is read."""
        with self._guarded(), torch.cuda.device(self._main.device):
            while len(self._bounce_buffers) < 2:
                pinned = torch.empty(_BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._bounce_buffers.append((pinned.numpy(), torch.cuda.Event(blocking=True)))
        for target, offset, source in copies:
            for start in range(0, len(source), _BOUNCE_BYTES):
                self._bounce_buffers.reverse()
                (buffer, arrival), part = self._bounce_buffers[0], source[start : start + _BOUNCE_BYTES]
                with self._guarded():
                    arrival.synchronize()
                    buffer[: len(part)] = part
                    self._queue([(target, offset + start, buffer[: len(part)])])
                    arrival.record(self._stream)
        return self._queue([])


def _unpin(memory: np.ndarray) -> None:
    with suppress(cupy.cuda.runtime.CUDARuntimeError):  # after a fatal error, every call fails
        cupy.cuda.runtime.hostUnregister(memory.ctypes.data)
