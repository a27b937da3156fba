"""A GGUF model on disk, whole or in shards."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.header import IncompleteHeaderError, TensorEntry, parse, stored_values
from gpullm.files.input_file import Extent, InputFile
from gpullm.files.metadata import Metadata
from gpullm.files.ollama import IMAGE_KEYS, translate

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)

_USUAL_HEADER_BYTES = 16 << 20


class GgufFile:
    """A GGUF file as it is stored, opened by any of its shards. `is_mapped` is as for an `InputFile`."""

    part = ""  # a name for its tensors, if they are only some of the file's

    def __init__(self, path: Path, *, is_mapped: bool = True) -> None:
        shards = [_Shard(path, is_mapped)]
        if (count := shards[0].split_key("count", 1)) > 1:
            shards = [_sibling(path, index, count, is_mapped) for index in range(count)]
        self.paths = [shard.path.absolute() for shard in shards]
        self.statuses: list[os.stat_result] = [shard.status for shard in shards]
        self.header = shards[0].header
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

    def entries(self) -> dict[str, bytes]:
        """Return each key's type and value as raw bytes."""
        return stored_values(self.header)

    def data(self, name: str) -> np.ndarray:
        """Return a copy of a tensor's bytes, as uint8 `[..., bytes per row]`."""
        entry = self.tensors[name]
        return self._shards[entry.name].read(entry.offset, entry.size).reshape(*entry.shape[:-1], -1)

    def reading(self, name: str, start: int, stop: int) -> AbstractContextManager[np.ndarray]:
        """Yield a range of a tensor's bytes, valid only within the block."""
        entry = self.tensors[name]
        return self._shards[entry.name].reading(entry.offset + start, stop - start)

    def extent(self, name: str, start: int, stop: int) -> Extent | None:
        """Return a range of a tensor's bytes that outlasts `close`, or None if its file is not mapped."""
        entry = self.tensors[name]
        return self._shards[entry.name].extent(entry.offset + start, stop - start)

    def close(self) -> None:
        """Release the files."""
        self._shards.clear()
        self.header = b""


class ModelFile(GgufFile):
    """A GGUF file as a model reads it: with llama.cpp's names in place of Ollama's, and with a user's overrides.

    `stored_metadata` has the overrides too, but is not translated. In an override's key, `{arch}` is the architecture,
    as it is in `gguf.Keys`.
    """

    def __init__(self, path: Path, overrides: Mapping[str, Any] | None = None, *, is_mapped: bool = True) -> None:
        super().__init__(path, is_mapped=is_mapped)
        try:
            keys, self.tensors = translate(self.metadata, self.tensors)
        except UnsupportedError as error:
            self.close()
            raise UnsupportedError(f"{path}: {error}") from None
        stem = f"{keys.get('general.architecture')}."
        overrides = {str(key).replace("{arch}.", stem): value for key, value in (overrides or {}).items()}
        self.new_keys = overrides.keys() - keys.keys()  # overrides that replace nothing
        changed = (keys.keys() ^ self.metadata.keys()) - {stem + key for key in IMAGE_KEYS}
        self.has_translated_settings = any(key.startswith(stem) for key in changed)
        self.stored_metadata, self.metadata = self.metadata.overridden(overrides), Metadata(keys).overridden(overrides)


class _Shard(InputFile):
    def __init__(self, path: Path, is_mapped: bool) -> None:
        super().__init__(path, is_mapped=is_mapped)
        size = _USUAL_HEADER_BYTES
        while True:
            start = self.read(0, min(size, self.status.st_size)).tobytes()
            with self.naming_errors(), suppress(IncompleteHeaderError):
                self.metadata, self.tensors = parse(start, self.status.st_size)
                break
            size *= 4
        self.header = start[: self.tensors[0].offset] if self.tensors else start

    def split_key(self, name: str, default: int) -> int:
        with self.naming_errors():
            return self.metadata.integer(f"split.{name}", default, minimum=0)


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
