"""A mapping of a file that may be truncated, or become unreadable, while kernels read it.

Touching such a page raises SIGBUS, which would kill the process. The handler here puts zeros in the whole mapping's
place, so that the kernel runs to its end, and marks the mapping as lost, so that its results are thrown away.
"""

import ctypes
import mmap
import os
import signal
import weakref

import numpy as np

SLACK_BYTES = 16 << 20
"""How far a mapping can be read beyond its file's end, where it has zeros."""

_HUGE_PAGE = 2 << 20
_MAP_FIXED, _SA_SIGINFO = 0x10, 4


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`. All zeros are the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Cause(ctypes.Structure):
    """The start of Linux's `siginfo_t`. A code above zero is a fault, and any other a signal that was sent."""

    _fields_ = (("signal", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t

_mappings: dict[range, "weakref.ref[FileMapping]"] = {}  # by their addresses
_displaced: list[_Action] = []  # the action that SIGBUS had before ours


class FileMapping:
    """A read-only mapping of a whole file, which lasts as long as any view of its `data`. Raises `OSError`."""

    def __init__(self, descriptor: int, size: int) -> None:
        reserved = -(-(size + SLACK_BYTES) // _HUGE_PAGE) * _HUGE_PAGE  # which Linux then aligns for huge pages
        self._memory = mmap.mmap(-1, reserved, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.data, self.is_lost = np.frombuffer(self._memory, np.uint8, size), False
        self._addresses = addresses = range(self.data.ctypes.data, self.data.ctypes.data + size)
        self._map(mmap.MAP_SHARED, descriptor)
        _mappings[addresses] = weakref.ref(self, lambda _: _mappings.pop(addresses, None))

    def advise(self, advice: int, offset: int, size: int) -> None:
        """Give the system one of `mmap`'s `MADV_` hints for the pages of some bytes."""
        before = offset % mmap.PAGESIZE
        self._memory.madvise(advice, offset - before, size + before)

    def give_up(self) -> None:
        """Replace the file's pages with zeros."""
        self.is_lost = True
        self._map(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    def _map(self, flags: int, descriptor: int) -> None:
        start, size = self._addresses.start, len(self._addresses)
        if _libc.mmap(start, size, mmap.PROT_READ, flags | _MAP_FIXED, descriptor, 0) != start:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def catch_bus_errors() -> None:
    """Install the handler. Call this before each use of a mapping, since `faulthandler` may have taken its place."""
    _libc.sigaction(signal.SIGBUS, ctypes.byref(_OURS), ctypes.byref(old := _Action()))
    if old.handler != _OURS.handler:
        _displaced[:] = [old]


def _on_bus_error(number: int, cause: "ctypes._Pointer[_Cause]", context: int) -> None:
    """Handle SIGBUS on the thread that faulted. Python may run here, since a kernel holds no lock."""
    for addresses, reference in _mappings.copy().items():
        if cause[0].code > 0 and cause[0].address in addresses and (mapping := reference()):
            return mapping.give_up()
    # The other handler may pass the signal back to this one, and then the default action ends the process.
    _libc.sigaction(number, ctypes.byref(_displaced.pop() if _displaced else _Action()), None)
    return signal.raise_signal(number)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Cause), ctypes.c_void_p)(_on_bus_error)
_OURS = _Action(handler=ctypes.cast(_HANDLER, ctypes.c_void_p), flags=_SA_SIGINFO)
