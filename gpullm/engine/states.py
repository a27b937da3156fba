"""State files: one sequence's tokens, positions, keys and values, as a GGUF file. docs/sequences.md has the format."""

import functools
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpullm import quant
from gpullm.engine.runner import Runner
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, writer
from gpullm.graph import Tensor, placeholder
from gpullm.graph.ops.indexing import stored_rows, write_rows
from gpullm.memory import VECTOR, SequenceState

VERSION = 1

_ALIGNMENT = 32
_ROWS_AT_ONCE = 256


def save(runner: Runner, sequence: SequenceState, path: Path, *, model: str, adapters: str) -> None:
    """`model` and `adapters` are fingerprints."""
    checksum = 0

    def summed(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal checksum
        for chunk in chunks:
            checksum = zlib.crc32(chunk.data, checksum)
            yield chunk

    def last() -> Iterator[np.ndarray]:
        yield np.array([checksum], np.uint32)

    streams = []
    if length := len(sequence):  # GGUF has no empty tensors
        for name, values in (("tokens", sequence.tokens), ("positions", sequence.positions)):
            streams.append(writer.TensorStream(name, "I32", (length,), summed(iter([np.array(values, np.int32)]))))
        for name, tensor in runner.cache.tensors.items():
            rows = summed(_read_rows(runner, tensor, sequence.slots))
            streams.append(writer.TensorStream(name, tensor.dtype, (length, *tensor.shape[1:]), rows))
    entries = {
        "general.type": writer.text("state"),
        "gpullm.state.version": writer.uint32(VERSION),
        "gpullm.state.model": writer.text(model),
        "gpullm.state.adapters": writer.text(adapters),
    }
    writer.write(path, entries, [*streams, writer.TensorStream("checksum", "I32", (1,), last())], _ALIGNMENT)


class StateFile:
    """Opening one checks all of it, and needs no device."""

    def __init__(self, path: Path, runner: Runner, *, model: str, adapters: str) -> None:
        self._runner, self._file = runner, GgufFile(path, is_mapped=False)
        try:
            self._check_origin(model, adapters)
            length = self._file.tensors["tokens"].shape[0] if "tokens" in self._file.tensors else 0
            runner.memory.require_context(length)
            self._check_tensors(length)
            self._tokens, self._positions = map(self._integers, ("tokens", "positions")) if length else ([], [])
            is_sound = all(VECTOR <= token < runner.model.vocabulary for token in self._tokens)
            bounded = [0, *self._positions, 2**31 - 1 - runner.memory.context_length]
            if not is_sound or bounded != sorted(bounded):
                raise ModelError("damaged: its tokens or positions are out of range")
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{path}: {error}") from None

    def restore(self, sequence: SequenceState) -> None:
        """Into an empty sequence, converting to the type of the cache if need be."""
        self._runner.memory.extend(sequence, self._tokens, self._positions)
        for name, tensor in self._runner.cache.tensors.items() if self._tokens else ():
            rows, slots, count = _row_inputs(self._file.tensors[name].dtype, tensor)
            program = self._runner.program([write_rows(tensor, rows, slots)])
            for chosen, data in zip(_in_parts(sequence.slots), self._parts(name), strict=True):
                program.run({rows: data, slots: chosen, count: np.array([len(chosen)], np.int32)}, [0])

    def _check_origin(self, model: str, adapters: str) -> None:
        metadata = self._file.metadata
        if metadata.text("general.type", "model") != "state":
            raise ModelError("not a state file")
        if (version := metadata.integer("gpullm.state.version")) > VERSION:
            raise UnsupportedError(f"a state file of version {version}, and this gpullm reads up to {VERSION}")
        if metadata.text("gpullm.state.model") != model:
            raise ModelError("it was saved from another model, or with other overrides of its architecture's keys")
        if metadata.text("gpullm.state.adapters") != adapters:
            raise ModelError("it was saved with other adapters, or with other scales")

    def _check_tensors(self, length: int) -> None:
        expected = dict.fromkeys(("tokens", "positions"), (("I32",), (length,)))
        caches = self._runner.cache.tensors.items()
        wanted = {**expected, **{name: (quant.CACHE_TYPES, (length, *tensor.shape[1:])) for name, tensor in caches}}
        checksum = 0
        for name, (types, shape) in {**(wanted if length else {}), "checksum": (("I32",), (1,))}.items():
            if not (entry := self._file.tensors.get(name)) or entry.dtype not in types or entry.shape != shape:
                raise ModelError(f"damaged: the tensor {name} is missing, or is not {list(shape)}")
            if name != "checksum":
                checksum = functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), self._parts(name), checksum)
        if checksum != self._integers("checksum")[0] % 2**32:
            raise ModelError("damaged: its checksum is wrong")

    def _integers(self, name: str) -> list[int]:
        return list(self._file.data(name).view(np.int32).tolist())

    def _parts(self, name: str) -> Iterator[np.ndarray]:
        entry = self._file.tensors[name]
        at_once = entry.size // entry.shape[0] * _ROWS_AT_ONCE
        for start in range(0, entry.size, at_once):
            with self._file.reading(name, start, min(entry.size, start + at_once)) as data:
                yield data


def _row_inputs(dtype: str, tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of a cache, their slots, and their number."""
    count = placeholder("I32", (1,))
    rows = placeholder(dtype, (_ROWS_AT_ONCE, *tensor.shape[1:]), length=count)
    return rows, placeholder("I32", (_ROWS_AT_ONCE,), length=count), count


def _in_parts(slots: list[int]) -> list[np.ndarray]:
    return np.split(np.array(slots, np.int32), range(_ROWS_AT_ONCE, len(slots), _ROWS_AT_ONCE))


def _read_rows(runner: Runner, tensor: Tensor, all_slots: list[int]) -> Iterator[np.ndarray]:
    _, slots, count = _row_inputs(tensor.dtype, tensor)
    program = runner.program([stored_rows(tensor, slots)])
    for chosen in _in_parts(all_slots):
        (rows,) = program.run({slots: chosen, count: np.array([len(chosen)], np.int32)})
        # A Program widens BF16, which narrowing undoes exactly.
        yield quant.encode(rows, "BF16") if tensor.dtype == "BF16" else rows
