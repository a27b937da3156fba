"""A GGUF model on disk, whole or in shards, mapped into memory."""

import mmap
import re
import stat
from pathlib import Path

import numpy as np

from gpullm.errors import ModelError
from gpullm.files.header import TensorEntry, parse
from gpullm.files.metadata import Metadata

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)


class GgufFile:
    """Opens any shard. The mappings last as long as this object or an array from it does."""

    def __init__(self, path: Path) -> None:
        shards = [_Shard(path)]
        if (count := shards[0].metadata.integer("split.count", 1, minimum=0)) > 1:
            shards = [_sibling(path, index, count) for index in range(count)]
        self.paths = [shard.path for shard in shards]
        self.metadata: Metadata = shards[0].metadata
        self.tensors: dict[str, TensorEntry] = {}
        self._mappings: dict[str, mmap.mmap] = {}
        for shard in shards:
            for entry in shard.tensors:
                if self.tensors.setdefault(entry.name, entry) is not entry:
                    raise ModelError(f"{path}: the tensor {entry.name!r} appears twice")
                self._mappings[entry.name] = shard.mapping
        if (promised := self.metadata.integer("split.tensors.count", len(self.tensors), minimum=0)) != len(
            self.tensors
        ):
            raise ModelError(
                f"{path}: the shards hold {len(self.tensors)} tensors, but split.tensors.count is {promised}"
            )

    def data(self, name: str) -> np.ndarray:
        """A tensor's bytes, as read-only uint8 `[..., bytes per row]`."""
        entry = self.tensors[name]
        return np.frombuffer(self._mappings[name], np.uint8, entry.size, entry.offset).reshape(*entry.shape[:-1], -1)

    def release(self, name: str) -> None:
        """Stop counting a tensor's pages against this process. Reading it again brings them back."""
        if (entry := self.tensors.get(name)) and hasattr(mmap, "MADV_DONTNEED"):
            slack = entry.offset % mmap.PAGESIZE
            self._mappings[name].madvise(mmap.MADV_DONTNEED, entry.offset - slack, entry.size + slack)


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
                raise ModelError("not a regular file")
            if not status.st_size:
                raise ModelError("the file is empty")
            with path.open("rb") as file:
                self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.metadata, self.tensors = parse(self.mapping)
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None


def _sibling(path: Path, index: int, count: int) -> _Shard:
    if not (name := SHARD_NAME.fullmatch(path.name)):
        raise ModelError(f"{path}: one of {count} shards, which must be named like NAME-00001-of-{count:05}.gguf")
    sibling = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}.gguf")
    if not sibling.exists():
        raise ModelError(f"{sibling}: shard {index + 1} of {count} is missing")
    shard = _Shard(sibling)
    if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (index, count):
        raise ModelError(f"{sibling}: its split.no and split.count do not say that it is shard {index + 1} of {count}")
    return shard
