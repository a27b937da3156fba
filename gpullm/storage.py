"""Where gpullm keeps what it derives, and how it writes there."""

import atexit
import functools
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)


def cache_root() -> Path:
    """The folder for converted models and compiled kernels. It may not exist yet."""
    if chosen := os.environ.get("GPULLM_CACHE"):
        return user_path(chosen)
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gpullm"


def kernel_cache(device: str) -> Path:
    """A writable folder for a device's compiled kernels: a temporary one if the cache cannot be written."""
    folder = cache_root() / "kernels" / device
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _temporary_cache(folder, str(error.strerror))
    return folder


@functools.cache
def _temporary_cache(wanted: Path, reason: str) -> Path:
    logger.warning("cannot write to %s (%s), so each run compiles its kernels again; set GPULLM_CACHE", wanted, reason)
    folder = Path(tempfile.mkdtemp(prefix="gpullm-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a name to write to. The file takes the place of `path` only when the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` raises for a name such as `~$notes.txt`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
