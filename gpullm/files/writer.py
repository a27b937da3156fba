"""A streaming GGUF writer, which never needs a whole tensor in memory."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from gpullm import quant
from gpullm.storage import atomic_write

Entries = Mapping[str, bytes]
"""Metadata as a file has it: for each key, the value's type and then the value."""


class TensorStream(NamedTuple):
    """A tensor to be written, with its data as an iterable of chunks."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    chunks: Iterable[np.ndarray]  # its bytes, in order


def uint32(value: int) -> bytes:
    """Serialize a metadata value as a uint32."""
    return struct.pack("<II", gguf.GGUFValueType.UINT32, value)


def text(value: str) -> bytes:
    """Serialize a metadata value as a string."""
    return struct.pack("<I", gguf.GGUFValueType.STRING) + _string(value)


def encoded(value: Any) -> bytes:
    """Serialize a metadata value with the type that llama.cpp expects.

    An int is uint32 alone and int32 in a list, a float is float32, and bytes are uint8. An array of uint64 stays so.
    """
    if isinstance(value, np.ndarray) and value.dtype == np.uint64:
        return struct.pack("<IIQ", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64, len(value)) + value.tobytes()
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if type(value) is int:
        return uint32(value)
    if not isinstance(value, list | bytes):
        return struct.pack("<I", gguf.GGUFValueType.get_type(value)) + _packed([value])
    kind = gguf.GGUFValueType.UINT8 if isinstance(value, bytes) else gguf.GGUFValueType.get_type(value[0])
    items = value if isinstance(value, bytes) else _packed(value)
    return struct.pack("<IIQ", gguf.GGUFValueType.ARRAY, kind, len(value)) + items


def write(path: Path, entries: Entries, tensors: Sequence[TensorStream], alignment: int) -> None:
    """Write a GGUF file atomically. `alignment` must be what the entries say, or GGUF's default."""
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(header(entries, tensors, alignment))
        for tensor in tensors:
            for chunk in tensor.chunks:
                file.write(chunk.data)
            file.write(bytes(-file.tell() % alignment))


def header(entries: Entries, tensors: Sequence[TensorStream], alignment: int) -> bytes:
    """Return all that comes before the tensors' data. Its length does not depend on their types."""
    parts, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(entries))], 0
    for key, value in entries.items():
        parts += _string(key), value
    for name, dtype, shape, _ in tensors:
        details = len(shape), *reversed(shape), quant.TYPE_CODES[dtype], offset
        parts.append(_string(name) + struct.pack(f"<I{len(shape)}QIQ", *details))
        offset += padded_bytes(dtype, shape, alignment)
    return b"".join([*parts, bytes(-sum(map(len, parts)) % alignment)])


def padded_bytes(dtype: str, shape: tuple[int, ...], alignment: int) -> int:
    """Return the room that a tensor's data takes in a file."""
    return -(-quant.storage_bytes(dtype, shape) // alignment) * alignment


def _packed(values: list[Any]) -> bytes:
    if isinstance(values[0], str):
        return b"".join(map(_string, values))
    return struct.pack(f"<{len(values)}{ {bool: '?', float: 'f'}.get(type(values[0]), 'i') }", *values)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded
