"""llama.cpp's importance matrices, in GGUF and in its older binary format.

For each weight tensor, one has the sums of the squares of each input column, and how many tokens were summed.
"""

import math
import struct
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from gpullm.errors import ModelError
from gpullm.files import writer
from gpullm.files.input_file import InputFile
from gpullm.files.reader import GgufFile

_SQUARES, _COUNTS = ".in_sum2", ".counts"
_MAX_NAME_BYTES = 1024


class Sums(NamedTuple):
    """The sums for one tensor, with a row and a count for each matrix of a stack."""

    squares: np.ndarray  # the older format has a whole stack in one row
    counts: np.ndarray


class Imatrix(NamedTuple):
    """An importance matrix, with the name of the text that it is from."""

    tensors: Mapping[str, Sums]
    dataset: str
    chunks: int


def read(path: Path) -> Imatrix:
    """Read an importance matrix in either format."""
    file = InputFile(path, is_mapped=False)
    is_gguf = file.read(0, min(4, file.status.st_size)).tobytes() == b"GGUF"
    imatrix = _from_gguf(path) if is_gguf else _from_older_format(file)
    for name, sums in imatrix.tensors.items():
        if not all(np.isfinite(x).all() and (x >= 0).all() for x in sums):
            raise ModelError(f"{path}: the sums for {name!r} are negative, NaN or infinite")
    return imatrix


def write(path: Path, imatrix: Imatrix, chunk_length: int) -> None:
    """Write an importance matrix as GGUF."""
    entries = {
        "general.type": "imatrix",
        "imatrix.datasets": [imatrix.dataset],
        "imatrix.chunk_count": imatrix.chunks,
        "imatrix.chunk_size": chunk_length,
    }
    streams = [
        writer.TensorStream(name + suffix, "F32", values.shape, [values.astype(np.float32)])
        for name, (squares, counts) in sorted(imatrix.tensors.items())
        for suffix, values in ((_SQUARES, squares), (_COUNTS, counts[:, None]))
    ]
    writer.write(path, {key: writer.encoded(x) for key, x in entries.items()}, streams, gguf.GGUF_DEFAULT_ALIGNMENT)


def _from_gguf(path: Path) -> Imatrix:
    with closing(GgufFile(path, is_mapped=False)) as file:
        if not (names := [name.removesuffix(_SQUARES) for name in file.tensors if name.endswith(_SQUARES)]):
            raise ModelError(f"{path}: this GGUF file is not an importance matrix")
        tensors = {}
        for name in names:
            squares, counts = (file.tensors.get(name + suffix) for suffix in (_SQUARES, _COUNTS))
            if not (squares and counts and squares.dtype == counts.dtype == "F32"):
                raise ModelError(f"{path}: {name!r} needs both sums and counts, in F32")
            if math.prod(squares.shape) % (matrices := math.prod(counts.shape)):
                raise ModelError(f"{path}: the sums for {name!r} do not divide among its {matrices} counts")
            values = (file.data(entry.name).view(np.float32).reshape(matrices, -1) for entry in (squares, counts))
            tensors[name] = Sums(next(values), next(values)[:, 0])
        datasets = file.metadata.get("imatrix.datasets")
        dataset = str(datasets[0]) if isinstance(datasets, list | tuple) and datasets else ""
        return Imatrix(tensors, dataset, file.metadata.integer("imatrix.chunk_count", 0, minimum=0, maximum=2**32 - 1))


def _from_older_format(file: InputFile) -> Imatrix:
    """Read a count of entries; for each a name, a count and a list of sums; then perhaps the chunks and the text."""
    offset, size = 0, file.status.st_size
    damaged = ModelError(f"{file.path}: not an importance matrix, or one that is cut short")

    def take(count: int) -> bytes:
        nonlocal offset
        if (offset := offset + count) > size:
            raise damaged
        return file.read(offset - count, count).tobytes()

    def number(minimum: int, maximum: int = 2**31) -> int:
        if not minimum <= (value := struct.unpack("<i", take(4))[0]) <= maximum:
            raise damaged
        return int(value)

    tensors = {}
    for _ in range(number(1)):
        name, count = take(number(1, _MAX_NAME_BYTES)).decode(errors="replace"), number(0)
        tensors[name] = Sums(np.frombuffer(take(4 * number(1)), "<f4")[None], np.array([max(count, 1)], np.float32))
    chunks = number(0) if offset < size else 0
    return Imatrix(tensors, take(number(0)).decode(errors="replace") if offset < size else "", chunks)
