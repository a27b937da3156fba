"""Arrays in memory, with the interface of a GGUF file."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gpullm.files.header import TensorEntry
from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile


class ArrayFile(GgufFile):
    """Keys and float32 tensors that read as a GGUF file's do. It has no paths."""

    def __init__(self, keys: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> None:
        self.paths, self.statuses, self.header, self.metadata = [], [], b"", Metadata(keys)
        self._bytes = {name: np.ascontiguousarray(array, np.float32).view(np.uint8) for name, array in arrays.items()}
        self.tensors = {name: TensorEntry(name, "F32", x.shape, 0, 4 * x.size) for name, x in arrays.items()}

    def data(self, name: str) -> np.ndarray:
        return self._bytes[name].copy()

    def reading(self, name: str, start: int, stop: int) -> AbstractContextManager[np.ndarray]:
        return nullcontext(self._bytes[name].reshape(-1)[start:stop])

    def extent(self, name: str, start: int, stop: int) -> None:
        return None

    def close(self) -> None:
        self._bytes.clear()
