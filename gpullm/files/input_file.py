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

import numpy as np

from gpullm.errors import ModelError


class InputFile:
    """An open file, whose reads either give the bytes that it had when it was opened or raise a `ModelError`.

    Touching a mapping beyond a truncated file's end kills the process. So the mapping is read only under a file lease,
    which makes any writer wait on Linux. Where the system grants none, the bytes are copied.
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
                with suppress(OSError, ValueError):  # as under a limit on the address space
                    self._mapping = mmap.mmap(self._descriptor, self.status.st_size, access=mmap.ACCESS_READ)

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
            yield np.frombuffer(self._mapping, np.uint8, size, offset)
            slack = offset % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, offset - slack, size + slack)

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
        now = os.fstat(self._descriptor)
        if is_short or (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise ModelError(f"{self.path}: the file changed while it was being read; try again once it is complete")


def _give_up_lease(descriptor: int) -> None:
    """Release a lease. Closing the descriptor is not enough, since a forked child may have a copy of it."""
    with suppress(OSError):  # the kernel has taken it away already
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
