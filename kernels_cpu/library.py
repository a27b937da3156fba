"""Kernels as machine code: compiled once, kept on disk as object files, and loaded without importing numba.

numba's own disk cache would not notice a changed helper, and importing numba to read it takes longer than loading a
small model. Here a file's name is a hash of everything that its code depends on.

Processes that share a folder share the work: each locks the kernel that it compiles, and the others go on to the next.
"""

import fcntl
import functools
import hashlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any, NamedTuple

from llvmlite import binding as llvm

from kernels_cpu.target import current_target

logger = logging.getLogger(__name__)

ENTRY = "gpullm_kernel"

_PATIENCE_SECONDS = 10  # with another process that compiles a kernel, since it may have been stopped

_lock = threading.Lock()
_loaded: dict["Kernel", tuple[int, llvm.ExecutionEngine]] = {}  # an engine owns the memory of its code


class Kernel(NamedTuple):
    """A function of this package, specialised. With `constants`, the function is a factory that takes them."""

    function: str  # "module.name"
    argument_types: tuple[str, ...]
    constants: tuple[Any, ...] = ()


class Library:
    """The cache of compiled kernels, in a folder and in this process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def needs_compiling(self, kernel: Kernel) -> bool:
        """Return whether a kernel is neither loaded nor on disk."""
        return kernel not in _loaded and not self._path(kernel).exists()

    def address(self, kernel: Kernel) -> int:
        """Return a kernel's address, after compiling and loading it if need be.

        It is `void kernel(int64 *arguments, int64 task, int64 tasks, void *scratch)`.
        """
        with _lock:
            if kernel not in _loaded:
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), current_target().machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(self._object_code(kernel)))
                engine.finalize_object()
                _loaded[kernel] = engine.get_function_address(ENTRY), engine
            return _loaded[kernel][0]

    def take_one(self, pending: list[Kernel]) -> None:
        """Remove a kernel from a list and load it. If it can, it chooses one that no other process is compiling."""
        kernel = next((kernel for kernel in pending if not _is_locked(self._path(kernel))), pending[0])
        pending.remove(kernel)
        self.address(kernel)

    def _object_code(self, kernel: Kernel) -> bytes:
        if code := _stored(path := self._path(kernel)):
            return code
        with _locked(path, _PATIENCE_SECONDS):
            return _stored(path) or self._compile(kernel, path)

    def _compile(self, kernel: Kernel, path: Path) -> bytes:
        from kernels_cpu.compiler import compile_kernel

        code: bytes = current_target().machine().emit_object(compile_kernel(kernel))
        try:
            _store(path, hashlib.sha256(code).digest() + code)
        except OSError as error:  # such as a full disk, which need not stop the run
            _warn_once(self.folder, error.strerror)
        return code

    def _path(self, kernel: Kernel) -> Path:
        digest = hashlib.sha256(environment() + repr(kernel).encode()).hexdigest()
        return self.folder / f"{kernel.function}-{digest[:24]}.bin"


@contextmanager
def _locked(path: Path, patience: float) -> Iterator[bool]:
    """Lock a kernel against other processes, and yield whether one of them still has it after so many seconds.

    The lock only saves work, so where the folder allows none, every process compiles for itself.
    """
    deadline, is_taken = time.monotonic() + patience, False
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context((lock := path.with_suffix(".lock")).open("w"))
            while (is_taken := not _try_lock(file)) and time.monotonic() < deadline:
                time.sleep(0.01)
            if not is_taken:
                stack.callback(lock.unlink, missing_ok=True)
        yield is_taken


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: Path) -> bool:
    with _locked(path, 0) as is_taken:
        return is_taken


def _stored(path: Path) -> bytes | None:
    """Return a file's code if it is whole. LLVM ends the process on damaged code, so it is stored behind a checksum."""
    stored = path.read_bytes() if path.exists() else b""
    return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning("cannot write to %s (%s), so new kernels are not kept", folder, reason)


@functools.cache
def environment() -> bytes:
    """Return a hash of what all kernels depend on: their source, the processor and the compilers."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    tools = current_target(), metadata.version("numba"), llvm.llvm_version_info
    return hashlib.sha256(sources + repr(tools).encode()).digest()
