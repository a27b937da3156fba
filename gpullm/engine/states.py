"""State files: one sequence's tokens, positions and cache, as a GGUF file. docs/sequences.md has the format."""

import functools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpullm import quant
from gpullm.engine.blueprints import StateRows
from gpullm.engine.runner import Runner
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, writer
from gpullm.files.header import TensorEntry
from gpullm.graph import Tensor
from gpullm.memory import VECTOR, SequenceState
from gpullm.models import Adaptation, Model

VERSION = 2

_ALIGNMENT = 32
_KEY_KINDS = {False: "usual", True: "long", None: "stale"}  # by a sequence's `is_long`
_ROWS_AT_ONCE = 256
_VALUES_AT_ONCE = 1 << 20


class Origin(NamedTuple):
    """What a sequence was computed by. Each field is a key of its state file."""

    model: str
    adapters: str
    weights: str

    @classmethod
    def of(cls, model: Model, adaptations: Sequence[Adaptation]) -> "Origin":
        adapters = ", ".join(sorted(adaptation.fingerprint for adaptation in adaptations))
        return cls(model.fingerprint, adapters, " ".join([model.digest, *sorted(one.digest for one in adaptations)]))


def save(runner: Runner, sequence: SequenceState, path: Path, origin: Origin) -> None:
    """Write the state file of a sequence that has caught up."""
    checksum = 0

    def summed(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal checksum
        for chunk in chunks:
            checksum = zlib.crc32(chunk.data, checksum)
            yield chunk

    def last() -> Iterator[np.ndarray]:
        yield np.array([checksum], np.uint32)

    streams, recent = [], runner.memory.annex.recent(sequence) if runner.memory.annex else []
    if length := len(sequence):  # GGUF has no empty tensors
        for name, values in (("tokens", sequence.tokens), ("positions", sequence.positions)):
            streams.append(writer.TensorStream(name, "I32", (length,), summed(iter([np.array(values, np.int32)]))))
        for shelf, slots in ((runner.cache.tokens, sequence.slots), (runner.cache.annex, recent)):
            for name, tensor in shelf.tensors.items():
                rows = summed(_read_rows(runner, tensor, slots))
                streams.append(writer.TensorStream(name, tensor.dtype, (len(slots), *tensor.shape[1:]), rows))
    entries = {
        "general.type": writer.text("state"),
        "gpullm.state.version": writer.uint32(VERSION),
        **{f"gpullm.state.{key}": writer.text(value) for key, value in origin._asdict().items()},
        "gpullm.state.keys": writer.text(_KEY_KINDS[sequence.is_long]),
        "gpullm.state.recent": writer.uint32(len(recent)),
        "gpullm.state.source": writer.uint32(sequence.second_part),
    }
    streams.append(writer.TensorStream("checksum", "I32", (1,), last()))
    checksum = _header_checksum(entries, streams)
    writer.write(path, entries, streams, _ALIGNMENT)


class StateFile:
    """Opening one checks all of it, and needs no device."""

    def __init__(self, path: Path, runner: Runner, origin: Origin) -> None:
        self._runner, self._file = runner, GgufFile(path, is_mapped=False)
        try:
            self._version = self._check_origin(origin)
            length = self._file.tensors["tokens"].shape[0] if "tokens" in self._file.tensors else 0
            runner.memory.require_context(length)
            self._recent, self._source = self._counts(length)
            self._check_tensors(length)
            self._tokens, self._positions = map(self._integers, ("tokens", "positions")) if length else ([], [])
            is_sound = all(VECTOR <= token < runner.model.vocabulary for token in self._tokens)
            bounded = [0, *self._positions, 2**31 - 1 - runner.memory.context_length]
            if not is_sound or bounded != sorted(bounded):
                raise ModelError("damaged: its tokens or positions are out of range")
            if self._source and self._tokens[self._source] != runner.model.start_token:
                raise ModelError("damaged: the decoder does not start after its count of source tokens")
            self._is_long = self._kind_of_keys()
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{path}: {error}") from None

    def restore(self, sequence: SequenceState) -> None:
        """Into an empty sequence, converting to the type of the cache if need be."""
        memory, cache, length = self._runner.memory, self._runner.cache, len(self._tokens)
        if not length:
            return
        memory.extend(sequence, self._tokens, self._positions)
        sequence.second_part, sequence.is_long = self._source, self._is_long
        kept = min(self._recent, memory.annex.reach + 1) if memory.annex else 0
        recent = memory.annex.adopt(sequence, range(length - kept, length)) if memory.annex else []
        for shelf, all_slots in ((cache.tokens, sequence.slots), (cache.annex, recent)):
            for name, tensor in shelf.tensors.items():
                blueprint = StateRows(name, _rows_at_once(tensor.shape), self._file.tensors[name].dtype)
                graph = blueprint.graph(cache)
                program = self._runner.program(graph.outputs, blueprint)
                parts = self._parts(name, last=len(all_slots))
                for slots, data in zip(_in_parts(all_slots, tensor), parts, strict=True):
                    program.run(graph.inputs(slots, data), [0])

    def _check_origin(self, origin: Origin) -> int:
        """Return the file's version."""
        metadata = self._file.metadata
        if metadata.text("general.type", "model") != "state":
            raise ModelError("not a state file")
        if (version := metadata.integer("gpullm.state.version")) > VERSION:
            raise UnsupportedError(f"a state file of version {version}, and this gpullm reads up to {VERSION}")
        if metadata.text("gpullm.state.model").removesuffix(" long") != origin.model:
            raise ModelError("it was saved from another model, or with other overrides of its architecture's keys")
        if metadata.text("gpullm.state.adapters") != origin.adapters:
            raise ModelError("it was saved with other adapters, or with other scales")
        if version > 1 and metadata.text("gpullm.state.weights") != origin.weights:
            raise ModelError("it was saved from another model or adapter, which differs in some of its weights")
        return version

    def _kind_of_keys(self) -> bool | None:
        """Return the sequence's `is_long`."""
        metadata, annex = self._file.metadata, self._runner.memory.annex
        if self._version > 1:
            return {text: kind for kind, text in _KEY_KINDS.items()}.get(metadata.text("gpullm.state.keys"))
        # The writer of version 1 inferred no settings, and ran some of Phi-3's files without their window.
        is_wrong = self._runner.model.has_inferred_settings or (annex and self._recent > annex.reach + 1)
        if is_wrong and VECTOR not in self._tokens:
            return None
        return metadata.text("gpullm.state.model").endswith(" long")

    def _counts(self, length: int) -> tuple[int, int]:
        """Of the last tokens, which have rows of the annex, and of the first, which an encoder read."""
        annex, has_encoder = self._runner.memory.annex, self._runner.model.start_token is not None
        recent, source = (
            self._file.metadata.integer(f"gpullm.state.{key}", 0, minimum=0) for key in ("recent", "source")
        )
        if self._version == 1 and self._runner.cache.window and not (recent or source):
            return length, 0  # it was saved without the window, so it has a row for every token
        possible = range(1, min(length, annex.reach + 1) + 1) if annex and length else [0]
        if recent not in possible or source not in (range(1, length) if has_encoder and length else [0]):
            raise ModelError("damaged: its counts of recent and source tokens do not suit its length")
        return recent, source

    def _check_tensors(self, length: int) -> None:
        cache = self._runner.cache
        wanted: dict[str, tuple[Sequence[str], tuple[int, ...]]]
        wanted = dict.fromkeys(("tokens", "positions"), (("I32",), (length,)))
        for shelf, rows in ((cache.tokens, length), (cache.annex, self._recent)):
            formats = ("F32",) if shelf is cache.annex and cache.is_recurrent else quant.CACHE_TYPES
            wanted |= {name: (formats, (rows, *tensor.shape[1:])) for name, tensor in shelf.tensors.items()}
        checksum = _header_checksum(self._file.entries(), self._file.tensors.values()) if self._version > 1 else 0
        for name, (types, shape) in {**(wanted if length else {}), "checksum": (("I32",), (1,))}.items():
            if not (entry := self._file.tensors.get(name)) or entry.dtype not in types or entry.shape != shape:
                raise ModelError(f"damaged: the tensor {name} is missing, or is not {list(shape)}")
            if name != "checksum":
                checksum = functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), self._parts(name), checksum)
        if checksum != self._integers("checksum")[0] % 2**32:
            raise ModelError("damaged: its checksum is wrong")
        # In version 1 no checksum covers the types, and some take the same bytes as others.
        attended = [*cache.tokens.tensors, *(() if cache.is_recurrent else cache.annex.tensors)]
        if length and len({self._file.tensors[name].dtype for name in attended}) > 1:
            raise ModelError("damaged: its keys and values are not all of one type")

    def _integers(self, name: str) -> list[int]:
        return list(self._file.data(name).view(np.int32).tolist())

    def _parts(self, name: str, last: int | None = None) -> Iterator[np.ndarray]:
        """Yield a tensor's rows, or only its `last` ones, a few at a time."""
        entry = self._file.tensors[name]
        row_bytes = entry.size // entry.shape[0]
        at_once = row_bytes * _rows_at_once(entry.shape)
        for start in range(entry.size - row_bytes * (last or entry.shape[0]), entry.size, at_once):
            with self._file.reading(name, start, min(entry.size, start + at_once)) as data:
                yield data


def _header_checksum(entries: writer.Entries, tensors: Iterable[writer.TensorStream | TensorEntry]) -> int:
    keys = {key: value.hex() for key, value in entries.items()}
    return zlib.crc32(json.dumps([keys, [[one.name, one.dtype, one.shape] for one in tensors]]).encode())


def _rows_at_once(shape: Sequence[int]) -> int:
    """One row of a recurrent state can be larger than hundreds of keys."""
    return max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // math.prod(shape[1:])))


def _in_parts(slots: list[int], tensor: Tensor) -> list[np.ndarray]:
    most = _rows_at_once(tensor.shape)
    return np.split(np.array(slots, np.int32), range(most, len(slots), most))


def _read_rows(runner: Runner, tensor: Tensor, all_slots: list[int]) -> Iterator[np.ndarray]:
    blueprint = StateRows(tensor.name, _rows_at_once(tensor.shape))
    graph = blueprint.graph(runner.cache)
    program = runner.program(graph.outputs, blueprint)
    for slots in _in_parts(all_slots, tensor):
        (rows,) = program.run(graph.inputs(slots))
        # A Program widens BF16, which narrowing undoes exactly.
        yield quant.encode(rows, "BF16") if tensor.dtype == "BF16" else rows
