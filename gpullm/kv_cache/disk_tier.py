"""The prompt cache on disk: a file for each block, in a private folder that processes and models may share.

A file appears by a rename, and is checked whenever it is read, so readers take no lock. Writers take one to count
their bytes in the folder's ledger. A file's time says when its block was last used.
"""

import errno
import fcntl
import math
import os
import re
import stat
import struct
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

VERSION = 1

_HEADER = struct.Struct("<12sI32sQI")  # the magic, the version, the key, and the size and CRC-32 of the rows
_LEDGER = struct.Struct("<qq")  # the bytes in use, and their complement
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.kv|[0-9a-f]{32}\.partial")

_PAGE = 4096
_ENTRY_BYTES = 128  # that a name takes in its folder
_LEFT_FREE = 1 << 30  # of the file system, or a twentieth of a small one
_LOCK_SECONDS = 5
_CLOCK_SKEW_SECONDS = 3600  # a file from further in the future counts as the oldest, or it would never be evicted


class DiskTier:
    """The blocks in a folder, within a bound in bytes. Any thread may read, and one at a time may write.

    Its methods raise an `OSError` for any trouble.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        """Make the private folder inside `folder`. That may fail for lack of space, and is then tried again later."""
        self.path, self._limit = folder.absolute() / f"gpullm-prefixes-{os.geteuid()}", limit
        self.known: set[bytes] = set()  # the keys that were there when last looked for
        self._lock_seconds = _LOCK_SECONDS
        try:
            with self._folder():
                pass
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, f"prompt_cache cannot use {self.path}: {error.strerror}") from None

    @contextmanager
    def touching(self) -> Iterator[Callable[[bytes, int], bool]]:
        """Yield a function that returns whether a key is there, and gives it a time of use in nanoseconds."""

        def touch(key: bytes, used: int) -> bool:
            try:
                os.utime(_name(key), ns=(used, used), dir_fd=folder, follow_symlinks=False)
            except FileNotFoundError:
                self.known.discard(key)
                return False
            self.known.add(key)
            return True

        with self._folder() as folder:
            yield touch

    def read(self, key: bytes, shape: tuple[int, int]) -> np.ndarray | None:
        """Return a block's rows, or None if it has been evicted. A damaged file is removed."""
        with self._folder() as folder, suppress(FileNotFoundError):
            with _open(folder, _name(key), os.O_RDONLY) as file:
                header, rows = file.read(_HEADER.size), np.frombuffer(file.read(math.prod(shape) + 1), np.uint8)
            if rows.size == math.prod(shape) and header == _header(key, rows):
                return rows.reshape(shape)
            os.unlink(_name(key), dir_fd=folder)
            raise OSError(errno.EBADMSG, "a file was damaged, and has been removed")
        return None

    def write(self, key: bytes, rows: np.ndarray, used: int) -> bool:
        """Store a block with its time of use. Return False if only blocks that were used later could make room."""
        partial, size = f"{uuid.uuid4().hex}.partial", _HEADER.size + rows.size
        with self._folder() as folder, ExitStack() as stack:
            with self._ledger(folder) as ledger:
                if not self._reserve(folder, ledger, _cost(size), used):
                    return False
                stack.callback(_remove, folder, partial)
                file = stack.enter_context(_open(folder, partial, os.O_RDWR | os.O_CREAT | os.O_EXCL))
                fcntl.flock(file, fcntl.LOCK_EX)  # until this process ends, if it is killed
                file.truncate(size)  # so that a recount finds all that is reserved
            file.write(_header(key, rows))
            file.write(rows.reshape(-1).data)
            file.flush()
            os.utime(file.fileno(), ns=(used, used))
            with self._ledger(folder):  # or a recount could miss both names
                os.rename(partial, _name(key), src_dir_fd=folder, dst_dir_fd=folder)
        self.known.add(key)
        return True

    def trim(self) -> None:
        """Remove what killed writers have left, and what exceeds the bound."""
        with self._folder() as folder, self._ledger(folder) as ledger:
            _record(ledger, self._evict(folder, self._limit - 2 * _PAGE, 2**63))

    def _reserve(self, folder: int, ledger: int, cost: int, used: int) -> bool:
        """Count more bytes in the ledger, and evict for them. It may overstate, which the next eviction corrects."""
        total, complement = _LEDGER.unpack(os.pread(ledger, _LEDGER.size, 0).ljust(_LEDGER.size, b"\0"))
        if total != ~complement or total < 0:
            total = self._evict(folder, self._limit, used)
        space = os.fstatvfs(folder)
        free = space.f_bavail * space.f_frsize - min(_LEFT_FREE, space.f_blocks * space.f_frsize // 20)
        limit = min(self._limit - 2 * _PAGE, total + free)  # the ledger and the folder take a page each
        if cost > self._limit - 2 * _PAGE:
            raise OSError(errno.EFBIG, f"a block of {cost / 2**20:.1f} MiB exceeds prompt_cache_size")
        if cost > limit:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        if total + cost > limit:  # with some to spare, since this lists the folder
            total = self._evict(folder, limit - max(cost, limit // 20), used)
        fits = total + cost <= limit
        _record(ledger, total + cost * fits)
        return fits

    def _evict(self, folder: int, target: int, before: int) -> int:
        """Remove the blocks that were used least recently, and before some time. Return the bytes that are left."""
        total, blocks, future = 0, [], time.time_ns() + _CLOCK_SKEW_SECONDS * 10**9
        with os.scandir(folder) as entries:
            own = [one for one in entries if _OWN_NAME.fullmatch(one.name) and one.is_file(follow_symlinks=False)]
        for entry in own:
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if entry.name.endswith(".kv"):
                    used = status.st_mtime_ns if status.st_mtime_ns < future else 0
                    blocks.append((used, entry.name, _cost(status.st_size)))
                elif _is_abandoned(folder, entry.name):
                    _remove(folder, entry.name)
                    continue
                total += _cost(status.st_size)
        blocks.sort(reverse=True)
        while total > target and blocks and blocks[-1][0] < before:
            _, name, cost = blocks.pop()
            _remove(folder, name)
            total -= cost
        self.known &= {bytes.fromhex(name.removesuffix(".kv")) for _, name, _ in blocks}
        return total

    @contextmanager
    def _folder(self) -> Iterator[int]:
        """Yield a descriptor of the private folder, which stays that folder whatever others rename.

        It is opened for each use, so that users may delete it at any time.
        """
        if not self.path.exists():
            with suppress(FileExistsError):  # if that is a file, the next line says so
                self.path.parent.mkdir(0o700, parents=True)
            self.path.mkdir(0o700, exist_ok=True)
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise OSError(errno.EPERM, "another user owns it or may write to it")
            if status.st_mode & 0o077:
                os.fchmod(folder, 0o700)
            yield folder
        finally:
            os.close(folder)

    @contextmanager
    def _ledger(self, folder: int) -> Iterator[int]:
        """Yield a descriptor of the ledger, under its lock. A holder that is suspended is waited for only once."""
        with _open(folder, "gpullm.ledger", os.O_RDWR | os.O_CREAT) as file:
            deadline = time.monotonic() + self._lock_seconds
            while not _try_lock(file):
                if time.monotonic() >= deadline:
                    self._lock_seconds = 0
                    raise OSError(errno.EBUSY, "another process has locked it")
                time.sleep(0.002)
            self._lock_seconds = _LOCK_SECONDS
            yield file.fileno()


def _name(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _header(key: bytes, rows: np.ndarray) -> bytes:
    return _HEADER.pack(b"gpullm block", VERSION, key, rows.size, zlib.crc32(rows.reshape(-1).data))


def _cost(size: int) -> int:
    return size + -size % _PAGE + _ENTRY_BYTES


def _record(ledger: int, total: int) -> None:
    os.pwrite(ledger, _LEDGER.pack(total, ~total), 0)


def _open(folder: int, name: str, flags: int) -> BinaryIO:
    try:
        descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.EISDIR, errno.ELOOP):
            raise
    else:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.fdopen(descriptor, "r+b" if flags & os.O_RDWR else "rb")
        os.close(descriptor)
    raise OSError(errno.EINVAL, f"{name} is not a regular file; remove it")


def _remove(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_abandoned(folder: int, name: str) -> bool:
    with _open(folder, name, os.O_RDWR) as file:
        return _try_lock(file)
