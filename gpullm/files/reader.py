"""A GGUF model on disk, whole or in shards."""

import mmap
import os
import re
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from gpullm.errors import ModelError
from gpullm.files.header import IncompleteError, TensorEntry, parse
from gpullm.files.metadata import Metadata

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)

_USUAL_HEADER_BYTES = 16 << 20


class GgufFile:
    """Opens any shard. Files are mapped into memory, or without `is_mapped` are read a part at a time."""

    def __init__(self, path: Path, *, is_mapped: bool = True) -> None:
        shards = [_Shard(path, is_mapped)]
        if (count := shards[0].split_key("count", 1)) > 1:
            shards = [_sibling(path, index, count, is_mapped) for index in range(count)]
        self.paths = [shard.path for shard in shards]
        self.metadata: Metadata = shards[0].metadata
        self.tensors: dict[str, TensorEntry] = {}
        self._shards: dict[str, _Shard] = {}
        for shard in shards:
            for entry in shard.tensors:
                if self.tensors.setdefault(entry.name, entry) is not entry:
                    raise ModelError(f"{path}: the tensor {entry.name!r} appears twice")
                self._shards[entry.name] = shard
        if (promised := shards[0].split_key("tensors.count", len(self.tensors))) != len(self.tensors):
            raise ModelError(
                f"{path}: the shards hold {len(self.tensors)} tensors, but split.tensors.count is {promised}"
            )

    def data(self, name: str) -> np.ndarray:
        """A tensor's bytes, as read-only uint8 `[..., bytes per row]`."""
        entry = self.tensors[name]
        return self._shards[name].read(entry.offset, entry.size).reshape(*entry.shape[:-1], -1)

    @contextmanager
    def reading(self, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
        """Some of a tensor's bytes. Afterwards their pages no longer count against this process."""
        shard, offset = self._shards[name], self.tensors[name].offset + start
        yield shard.read(offset, stop - start)
        shard.release(offset, stop - start)

    def close(self) -> None:
        """Let go of the files. An array that is still held keeps its own mapping."""
        self._shards.clear()


class _Shard:
    def __init__(self, path: Path, is_mapped: bool) -> None:
        self.path, self._mapping = path, None
        with self._naming_the_file():
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
                raise ModelError("not a regular file")
            if not status.st_size:
                raise ModelError("the file is empty")
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            if is_mapped:
                self._mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            self.metadata, self.tensors = self._header(status.st_size)

    def split_key(self, name: str, default: int) -> int:
        with self._naming_the_file():
            return self.metadata.integer(f"split.{name}", default, minimum=0)

    def read(self, offset: int, size: int) -> np.ndarray:
        if self._mapping:
            return np.frombuffer(self._mapping, np.uint8, size, offset)
        with self._naming_the_file():
            return self._copied(offset, size)

    def release(self, offset: int, size: int) -> None:
        if self._mapping and hasattr(mmap, "MADV_DONTNEED"):
            slack = offset % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, offset - slack, size + slack)

    def _header(self, file_size: int) -> tuple[Metadata, list[TensorEntry]]:
        size = _USUAL_HEADER_BYTES
        while True:
            with suppress(IncompleteError):
                return parse(self._mapping or self._copied(0, min(size, file_size)).tobytes(), file_size)
            size *= 4

    def _copied(self, offset: int, size: int) -> np.ndarray:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := os.preadv(self._descriptor, [data[done:].data], offset + done)):
                raise ModelError("the file was truncated while it was being read")
            done += count
        return data

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(f"{self.path}: {error.strerror}") from None
        except ModelError as error:
            raise ModelError(f"{self.path}: {error}") from None


def _sibling(path: Path, index: int, count: int, is_mapped: bool) -> _Shard:
    if not (name := SHARD_NAME.fullmatch(path.name)):
        raise ModelError(f"{path}: one of {count} shards, which must be named like NAME-00001-of-{count:05}.gguf")
    sibling = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}.gguf")
    if not sibling.exists():
        raise ModelError(f"{sibling}: shard {index + 1} of {count} is missing")
    shard = _Shard(sibling, is_mapped)
    if (shard.split_key("no", count), shard.split_key("count", 1)) != (index, count):
        raise ModelError(f"{sibling}: its split.no and split.count do not say that it is shard {index + 1} of {count}")
    return shard
