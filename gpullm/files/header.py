"""The GGUF header parser. Nothing in a header is trusted: every count and offset is checked against the file's size."""

import math
import struct
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

import gguf
import numpy as np

from gpullm import quant
from gpullm.errors import ModelError
from gpullm.files.metadata import Metadata

MAX_ARRAY_NESTING = 4
# These two count over the whole header, and so bound the time that it takes to read.
MAX_ENTRIES = 1 << 15  # keys, tensors, or arrays in arrays
MAX_STRINGS = 1 << 21  # in arrays; the largest vocabularies have about 800,000 tokens and merges
MAX_KEY_BYTES, MAX_NAME_BYTES = 65_535, 64  # as the specification has them

_SCALARS = {kind: np.dtype(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_BOOL, _STRING, _ARRAY = 7, 8, 9
_TYPE_NAMES = {code: name for name, code in quant.TYPE_CODES.items()}
_RETIRED_TYPES = {
    **{4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
    **{36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"},
}
_PRISM_TYPES = {142: "PQ2_0", 143: "PTQ1_0"}  # those of Ternary Bonsai 2's main files


class TensorEntry(NamedTuple):
    """A tensor's type, shape and position in its file."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # in NumPy's order, the reverse of the file's
    offset: int  # from the start of the file
    size: int


class IncompleteHeaderError(Exception):
    """The header goes on beyond the bytes that were given, though not beyond the file."""


def parse(data: bytes, file_size: int) -> tuple[Metadata, list[TensorEntry]]:
    """Return the metadata and the tensors from `data`, the start of a file.

    Errors leave out the file's name, which the caller adds.
    """
    if data[:4] != b"GGUF":
        raise ModelError(f"not a GGUF file{_format_hint(data[:256])}")
    cursor = _Cursor(data, file_size)
    version = cursor.scalar("I")
    if version not in (2, 3):
        kind = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ModelError(f"{kind}; only little-endian versions 2 and 3 are read")
    tensor_count = cursor.count("tensors", min_bytes=24, max_total=MAX_ENTRIES)
    entries: dict[str, Any] = {}
    for _ in range(cursor.count("metadata keys", min_bytes=13, max_total=MAX_ENTRIES)):
        key = cursor.name("key", MAX_KEY_BYTES)
        if key in entries:
            raise ModelError(f"the metadata key {key[:200]!r} appears twice")
        cursor.place = f"the metadata key {key[:200]!r}"
        entries[key] = cursor.value(cursor.kind())
        cursor.place = f"the entry after {key[:200]!r}"
    metadata = Metadata(entries)
    alignment = metadata.integer("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment % 8:
        raise ModelError(f"the metadata key general.alignment must be a multiple of 8, but is {alignment}")

    cursor.place = "the list of tensors"
    relative = [_tensor_entry(cursor, alignment) for _ in range(tensor_count)]
    start = -(-cursor.position // alignment) * alignment
    tensors = sorted(
        (entry._replace(offset=start + entry.offset) for entry in relative), key=lambda entry: entry.offset
    )
    for entry in tensors:
        if entry.offset + entry.size > file_size:
            needed = max(other.offset + other.size for other in tensors)
            raise ModelError(
                f"truncated: it has {file_size:,} of {needed:,} bytes, and ends before {entry.name!r} does"
            )
    for earlier, later in pairwise(tensors):
        if earlier.offset + earlier.size > later.offset:
            raise ModelError(f"the tensors {earlier.name!r} and {later.name!r} overlap")
    return metadata, tensors


def stored_values(data: bytes) -> dict[str, bytes]:
    """Return each key's type and value as raw bytes, from a header that `parse` accepts."""
    cursor, values = _Cursor(data, len(data)), {}
    _version, _tensor_count, key_count = map(cursor.scalar, "IQQ")
    for _ in range(key_count):
        key, start = cursor.string(), cursor.position
        cursor.value(cursor.kind())
        values[key] = data[start : cursor.position]
    return values


def _tensor_entry(cursor: "_Cursor", alignment: int) -> TensorEntry:
    name = cursor.name("name", MAX_NAME_BYTES)
    if (axes := cursor.scalar("I")) > 4:
        raise ModelError(f"the tensor {name!r} has {axes} axes, and GGUF allows 4")
    shape = tuple(reversed([cursor.scalar("Q") for _ in range(axes)])) or (1,)
    code, offset = cursor.scalar("I"), cursor.scalar("Q")
    if code in _PRISM_TYPES:
        raise ModelError(
            f"the tensor {name!r} has the type {_PRISM_TYPES[code]} ({code}), which is from Prism ML's fork of "
            f"llama.cpp; get this model in a type other than {' or '.join(_PRISM_TYPES.values())}, such as Q2_0 or F16"
        )
    if code not in _TYPE_NAMES:
        kind = f"the retired type {_RETIRED_TYPES[code]}" if code in _RETIRED_TYPES else f"the unknown type {code}"
        raise ModelError(f"the tensor {name!r} has {kind}")
    dtype = _TYPE_NAMES[code]
    if 0 in shape:
        raise ModelError(f"the tensor {name!r} has the shape {list(shape)}, which is empty")
    if shape[-1] % quant.block_values(dtype):
        raise ModelError(
            f"the tensor {name!r} has the shape {list(shape)}, whose rows are not a multiple of the {dtype} block size"
        )
    if offset % alignment:
        raise ModelError(f"the tensor {name!r} is at offset {offset}, which is not a multiple of {alignment}")
    return TensorEntry(name, dtype, shape, offset, quant.storage_bytes(dtype, shape))


def _format_hint(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer; fetch the real file with `git lfs pull`"
    if text.startswith((b"<!doctype html", b"<html")):
        return " but an HTML page; download the file itself, not the page about it"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        return " but one in the old GGML format; get a GGUF file of this model"
    if start[8:10] == b'{"':
        return " but a safetensors file; give the folder that holds it and its config.json"
    if start.startswith(b"PK\x03\x04"):
        return " but a zip archive, such as a PyTorch checkpoint"
    return f": it starts with {start[:4]!r}"


class _Cursor:
    def __init__(self, data: bytes, file_size: int) -> None:
        self._data, self._file_size = data, file_size
        self.position = 4
        self.place = "the header"
        self._totals = Counter[str]()

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self._advance(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return self._strings(1)[0]

    def name(self, what: str, max_bytes: int) -> str:
        start, text = self.position + 8, self.string()
        if not 0 < (size := self.position - start) <= max_bytes:
            raise ModelError(
                f"{self.place} has the {what} {text[:80]!r} of {size:,} bytes, and GGUF allows 1 to {max_bytes:,}"
            )
        return text

    def kind(self) -> int:
        kind: int = self.scalar("I")
        if kind not in _SCALARS and kind not in (_STRING, _ARRAY):
            raise ModelError(f"{self.place} has the unknown value type {kind}")
        return kind

    def count(self, things: str, *, min_bytes: int, max_total: float = math.inf) -> int:
        """Read a count of items of at least `min_bytes` each, which must fit the file. `max_total` bounds its sum."""
        count: int = self.scalar("Q")
        if count * min_bytes > self._file_size - self.position:
            raise ModelError(f"truncated or damaged: {self.place} counts {count:,} {things}, more than the file holds")
        self._totals[things] += count
        if (total := self._totals[things]) > max_total:
            raise ModelError(f"{self.place} brings the count of {things} to {total:,}, and the limit is {max_total:,}")
        return count

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(self.kind(), depth + 1)
        return self._numbers(kind, 1).item()

    def _array(self, kind: int, depth: int) -> Any:
        if depth > MAX_ARRAY_NESTING:
            raise ModelError(f"{self.place} nests arrays more than {MAX_ARRAY_NESTING} deep")
        if kind in _SCALARS:
            return self._numbers(kind, self.count("numbers", min_bytes=_SCALARS[kind].itemsize))
        if kind == _STRING:
            return tuple(self._strings(self.count("strings", min_bytes=8, max_total=MAX_STRINGS)))
        return tuple(self.value(kind, depth) for _ in range(self.count("arrays", min_bytes=12, max_total=MAX_ENTRIES)))

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        start = self._advance(count * _SCALARS[kind].itemsize)
        data = self._data[start : self.position]
        if kind == _BOOL and data.strip(b"\0\1"):
            raise ModelError(f"{self.place} has a boolean that is neither 0 nor 1")
        return np.frombuffer(data, _SCALARS[kind])

    def _strings(self, count: int) -> list[str]:
        # A vocabulary is hundreds of thousands of strings, so this loop calls nothing that is written in Python.
        data, position, size, read_length = self._data, self.position, len(self._data), struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            position = start + read_length(data, position)[0] if start <= size else start
            if position > size:
                break
            strings.append(data[start:position].decode("utf-8", "surrogateescape"))
        self._advance(position - self.position)
        return strings

    def _advance(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > self._file_size:
            raise ModelError(f"truncated or damaged: the file ends inside {self.place}")
        if self.position > len(self._data):
            raise IncompleteHeaderError
        return start
