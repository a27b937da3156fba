"""Quantization on the CPU: the `encode` op's launcher, and the same kernels for arrays on their way to a file."""

import functools
from collections.abc import Sequence

import numpy as np

from gpullm import quant
from gpullm.backends.cpu.operands import ELEMENTS, array, length, tasks
from gpullm.backends.protocol import Operand
from gpullm.quant.encoder import encoded_shape
from gpullm.quant.encodings import ENCODINGS
from gpullm.quant.feedback import CALIBRATED_ENCODINGS, Band
from gpullm.quant.grids import GridEncoding
from gpullm.storage import kernel_cache
from kernels_cpu import encoding_tables
from kernels_cpu.library import Library
from kernels_cpu.sizes import LANES
from kernels_cpu.team import Launch, Team

_VALUES_PER_TASK = 4096  # sixteen of the largest blocks, which the kernels take at once


def encode(threads: int, output: Operand, x: Operand) -> Launch:
    """Return the launch that converts F32 to the output's format."""
    return _launch(threads, output.tensor.dtype, output.memory, array(x).reshape(x.tensor.shape[0], -1), length(output))


class HostEncoder:
    """A multi-threaded `quant.encode` and `quant.decode`. It is not thread-safe, and its caller must close it."""

    def __init__(self, threads: int) -> None:
        self._team = Team(threads, Library(kernel_cache("cpu")))

    def encode(self, values: np.ndarray, dtype: str) -> np.ndarray:
        quant.check_encodable(dtype)
        output = np.empty(encoded_shape(values.shape, dtype), np.uint8)
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        self._team.schedule([_launch(self._team.threads, dtype, output, rows, _count(rows))])()
        return output

    def encode_calibrated(self, values: np.ndarray, dtype: str, bands: Sequence[Band]) -> np.ndarray:
        """Quantize finite rows as `quant.feedback` has planned."""
        output, rows = np.empty(encoded_shape(values.shape, dtype), np.uint8), np.ascontiguousarray(values, np.float32)
        launches, start = [], 0
        for band in bands:
            launches.append(_band_launch(dtype, output, rows, start, band))
            start += len(band.order)
        self._team.schedule(launches)()
        return output

    def decode(self, data: np.ndarray, dtype: str) -> np.ndarray:
        if dtype not in quant.FLOAT_TYPES:
            return quant.decode(data, dtype)
        floats = np.ascontiguousarray(data).view(ELEMENTS[dtype])
        if dtype == "F32":
            return floats
        output, rows = np.empty(floats.shape, np.float32), floats.reshape(-1, floats.shape[-1])
        self._team.schedule([_converting(self._team.threads, output, rows, _count(rows))])()
        return output

    def close(self) -> None:
        self._team.close()


def _launch(threads: int, dtype: str, output: np.ndarray, entries: np.ndarray, used: np.ndarray) -> Launch:
    if dtype in quant.FLOAT_TYPES:
        return _converting(threads, output.view(ELEMENTS[dtype]), entries, used)
    arguments = output, entries, used, entries.shape[1] // quant.block_values(dtype)
    if dtype == "F8_E4M3":
        return Launch("encoding.e4m3", arguments, _tasks(threads, entries))
    encoding = ENCODINGS[dtype]
    scratch_bytes = encoding_tables.scratch_bytes(encoding)
    count = _tasks(threads, entries)
    return Launch("encoding.blocks", (*arguments, *_tables(dtype)), count, (encoding.searches,), scratch_bytes)


def _band_launch(dtype: str, output: np.ndarray, rows: np.ndarray, start: int, band: Band) -> Launch:
    encoding, columns = CALIBRATED_ENCODINGS[dtype], len(band.order)
    blocks, values = output.reshape(-1)[quant.storage_bytes(dtype, [start]) :], rows.reshape(-1)[start:]
    feedback = (band.costs, 0) if band.feedback is None else (band.feedback, 1)  # the first is then not read
    arguments = blocks, values, len(rows), rows.shape[1], columns, band.order, band.costs, *feedback
    return Launch(
        "error_feedback.band",
        (*arguments, *_calibrated_tables(dtype)),
        -(-len(rows) // LANES),
        (isinstance(encoding, GridEncoding),),
        encoding_tables.band_scratch_bytes(encoding, columns),
    )


def _converting(threads: int, output: np.ndarray, entries: np.ndarray, used: np.ndarray) -> Launch:
    return Launch("encoding.floats", (output, entries, used, entries.shape[1]), _tasks(threads, entries))


@functools.cache
def _tables(dtype: str) -> tuple[np.ndarray, np.ndarray]:
    return encoding_tables.settings(ENCODINGS[dtype]), encoding_tables.packing(ENCODINGS[dtype])


@functools.cache
def _calibrated_tables(dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    encoding, grid = CALIBRATED_ENCODINGS[dtype], np.zeros(1, np.int32)
    if isinstance(encoding, GridEncoding):
        grid = encoding_tables.grid(encoding.points, has_parity=encoding.has_parity)
    return encoding_tables.settings(encoding), encoding_tables.packing(encoding), grid


def _tasks(threads: int, entries: np.ndarray) -> int:
    return tasks(threads, entries.size, _VALUES_PER_TASK)


def _count(rows: np.ndarray) -> np.ndarray:
    return np.array([len(rows)], np.int32)
