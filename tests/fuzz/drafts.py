"""A GGUF file taken apart, so that any part can be changed, and put together again with no check."""

import struct
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGUFValueType

from gpullm import quant
from gpullm.files import GgufFile

NUMBERS = {np.dtype(kind.name.lower()): kind for kind in GGUFValueType if kind.name not in ("STRING", "ARRAY")}


@dataclass(frozen=True)
class Tensor:
    name: str
    code: int
    shape: tuple[int, ...]
    data: bytes
    shift: int = 0  # of its stated offset from its true one

    def resized(self, shape, dtype=None):
        """Return the tensor in a new shape or type, with its data repeated or cut to fit."""
        dtype = dtype or self.dtype
        size = quant.storage_bytes(dtype, shape) if shape[-1] % quant.block_values(dtype) == 0 else len(self.data)
        data = (self.data * (size // len(self.data) + 1))[:size]
        return replace(self, code=quant.TYPE_CODES[dtype], shape=tuple(shape), data=data)

    @property
    def dtype(self):
        return next(name for name, code in quant.TYPE_CODES.items() if code == self.code)


@dataclass
class Draft:
    """The keys and tensors of a GGUF file.

    A value is a string, a NumPy number or array, or a tuple of strings or of arrays.
    """

    keys: dict
    tensors: list[Tensor]
    alignment: int = 32

    @classmethod
    def read(cls, path):
        file, stored = GgufFile(path, is_mapped=False), GgufFile(path).entries()
        scalars = {kind: dtype.type for dtype, kind in NUMBERS.items()}
        keys = {key: scalars.get(stored[key][0], lambda same: same)(value) for key, value in file.metadata.items()}
        tensors = [
            Tensor(name, quant.TYPE_CODES[entry.dtype], entry.shape, file.data(name).tobytes())
            for name, entry in file.tensors.items()
        ]
        return cls(keys, tensors)

    def copy(self):
        return Draft(dict(self.keys), list(self.tensors), self.alignment)

    def fields(self):
        """Return the header, in pieces that each begin with a count, a length, a type or an offset."""
        fields = [b"GGUF", struct.pack("<I", 3), _count(len(self.tensors)), _count(len(self.keys))]
        for key, value in self.keys.items():
            fields += [_string(key), struct.pack("<I", _kind(value)), *_value(value)]
        offset = 0
        for tensor in self.tensors:
            fields += [_string(tensor.name), struct.pack("<I", len(tensor.shape)), *map(_count, tensor.shape[::-1])]
            fields += [struct.pack("<I", tensor.code), _count(offset + tensor.shift)]
            offset += len(tensor.data) + -len(tensor.data) % self.alignment
        return fields

    def joined(self, fields):
        parts = b"".join(fields), *(tensor.data for tensor in self.tensors)
        return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % self.alignment)))


def _kind(value):
    if isinstance(value, np.generic):
        return NUMBERS[value.dtype]
    return GGUFValueType.STRING if isinstance(value, str) else GGUFValueType.ARRAY


def _value(value):
    if isinstance(value, str):
        return [_string(value)]
    if isinstance(value, np.generic):
        return [value.tobytes()]
    if isinstance(value, np.ndarray):
        return [struct.pack("<I", NUMBERS[value.dtype]), _count(len(value)), value.tobytes()]
    items = b"".join(field for item in value for field in _value(item))
    return [struct.pack("<I", _kind(value[0] if value else "")), _count(len(value)), items]


def _count(number):
    return struct.pack("<Q", number % 2**64)


def _string(text):
    data = text.encode("utf-8", "surrogateescape")
    return _count(len(data)) + data
