"""Safe reads of a large file that another program may overwrite meanwhile."""

import fcntl
import mmap
import os
import signal
import stat
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpullm.errors import ModelError
from gpullm.files.mapping import FileMapping, catch_bus_errors


class InputFile:
    """An open file, whose reads either give the bytes that it had when it was opened or raise a `ModelError`.

    Touching a mapping beyond a truncated file's end kills the process. So `reading` uses the mapping only under a file
    lease, which makes any writer wait on Linux. Where the system grants none, the bytes are copied. A lease lasts too
    short a time for a model that runs from the mapping, which does so within `guarding`.
    """

    def __init__(self, path: Path, *, is_mapped: bool = True) -> None:
        self.path, self._mapping = path, None
        with self.naming_errors():
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise ModelError("not a regular file")
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self.status = os.fstat(self._descriptor)
            if not self.status.st_size:
                raise ModelError("the file is empty")
            if is_mapped and hasattr(fcntl, "F_SETLEASE"):
                with suppress(OSError):  # as under a limit on the address space
                    self._mapping = FileMapping(self._descriptor, self.status.st_size)

    def read(self, offset: int, size: int) -> np.ndarray:
        """Return a copy of some bytes."""
        data, done = np.empty(size, np.uint8), 0
        with self.naming_errors():
            while done < size and (count := os.preadv(self._descriptor, [data[done:].data], offset + done)):
                done += count
        self._require_unchanged(is_short=done < size)
        return data

    @contextmanager
    def reading(self, offset: int, size: int) -> Iterator[np.ndarray]:
        """Yield a range of bytes, valid only within the block. Afterwards their pages no longer count toward RSS."""
        with ExitStack() as lease:
            if not (self._mapping and self._take_lease(lease)):
                yield self.read(offset, size)
                return
            self._require_unchanged()
            yield self._mapping.data[offset : offset + size]
            with suppress(OSError):  # a page that it shares with a locked tensor stays
                self._mapping.advise(mmap.MADV_DONTNEED, offset, size)

    def extent(self, offset: int, size: int) -> "Extent | None":
        """Return a range of bytes that can be read in place, or None if the file is not mapped."""
        return Extent(self, self._mapping, offset, size) if self._mapping else None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Let this block read the file's extents, and raise afterwards if they may have had other bytes than at first.

        A write changes the file's time before it changes a page. A file that is deleted, or replaced by a rename, stays
        as it was for whoever has it open.
        """
        catch_bus_errors()
        yield
        if self._has_changed():
            raise ModelError(f"{self.path}: the file changed while the model was running from it; load it again")
        if self._mapping and self._mapping.is_lost:
            raise ModelError(f"{self.path}: a part of the file could not be read while the model was running from it")

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Put the file's path in front of an error's message."""
        try:
            yield
        except OSError as error:
            raise ModelError(f"{self.path}: {error.strerror}") from None
        except ModelError as error:
            raise ModelError(f"{self.path}: {error}") from None

    def _take_lease(self, stack: ExitStack) -> bool:
        """Try to hold off writers until the stack closes. That fails for another user's file, or while one writes."""
        try:
            own = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_NONBLOCK)  # threads share no lease
            stack.callback(os.close, own)
            fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)  # a waiting writer sends SIGIO, which would be fatal
            fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            return False
        stack.callback(_give_up_lease, own)
        return True

    def _require_unchanged(self, *, is_short: bool = False) -> None:
        if is_short or self._has_changed():
            raise ModelError(f"{self.path}: the file changed while it was being read; try again once it is complete")

    def _has_changed(self) -> bool:
        now = os.fstat(self._descriptor)
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)


class Extent(NamedTuple):
    """A range of a mapped file. It keeps the file open, and may be read only within `file.guarding()`."""

    file: InputFile
    mapping: FileMapping
    offset: int
    size: int

    def view(self, *, is_sparse: bool = False) -> np.ndarray:
        """Return the bytes in place. If reads of them are few and far apart, the system does not read ahead."""
        self.mapping.advise(mmap.MADV_RANDOM if is_sparse else mmap.MADV_NORMAL, self.offset, self.size)
        return self.mapping.data[self.offset : self.offset + self.size]


def _give_up_lease(descriptor: int) -> None:
    """Release a lease. Closing the descriptor is not enough, since a forked child may have a copy of it."""
    with suppress(OSError):  # the kernel has taken it away already
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
