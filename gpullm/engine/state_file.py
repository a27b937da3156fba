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
from gpullm.engine.graphs import RowsKey, rows_graph
from gpullm.engine.model_runner import ModelRunner
from gpullm.engine.request import prefix_scope
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, writer
from gpullm.files.header import TensorEntry
from gpullm.graph import Tensor
from gpullm.kv_cache import FULL, RECURRENT, VECTOR, CacheSpec, SequenceState
from gpullm.models import Model, ScaledAdapter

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
    def of(cls, model: Model, adapters: Sequence[ScaledAdapter]) -> "Origin":
        fingerprints = ", ".join(sorted(adapter.fingerprint for adapter in adapters))
        return cls(
            model.fingerprint, fingerprints, " ".join([model.digest, *sorted(one.weights.digest for one in adapters)])
        )


def save(runner: ModelRunner, sequence: SequenceState, path: Path, origin: Origin, numerics: str) -> None:
    """Write the state file of a sequence that has caught up. `numerics` names how this engine rounds."""
    checksum = 0

    def summed(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal checksum
        for chunk in chunks:
            checksum = zlib.crc32(chunk.data, checksum)
            yield chunk

    def last() -> Iterator[np.ndarray]:
        yield np.array([checksum], np.uint32)

    streams, own_slots = [], {FULL: sequence.slots} | {one.spec: one.recent(sequence) for one in runner.kv.groups}
    if length := len(sequence):  # GGUF has no empty tensors
        tokens = [max(token, VECTOR) for token in sequence.tokens]  # an image is kept only as its keys and values
        for name, values in (("tokens", tokens), ("positions", sequence.positions)):
            streams.append(writer.TensorStream(name, "I32", (length,), summed(iter([np.array(values, np.int32)]))))
        for spec, slots in own_slots.items():
            for name, tensor in runner.cache.groups[spec].tensors.items():
                rows = summed(_read_rows(runner, tensor, slots))
                streams.append(writer.TensorStream(name, tensor.dtype, (len(slots), *tensor.shape[1:]), rows))
    entries = {
        "general.type": writer.text("state"),
        "gpullm.state.version": writer.uint32(VERSION),
        **{f"gpullm.state.{key}": writer.text(value) for key, value in origin._asdict().items()},
        "gpullm.state.keys": writer.text(_KEY_KINDS[sequence.is_long]),
        "gpullm.state.source": writer.uint32(sequence.encoder_length),
        "gpullm.state.unedited": writer.uint32(sequence.unedited_length),
        "gpullm.state.numerics": writer.text("" if sequence.is_foreign else numerics),
    }
    streams.append(writer.TensorStream("checksum", "I32", (1,), last()))
    checksum = _header_checksum(entries, streams)
    writer.write(path, entries, streams, _ALIGNMENT)


class StateFile:
    """A saved sequence. Opening one checks all of it, and needs no device."""

    def __init__(self, path: Path, runner: ModelRunner, origin: Origin, numerics: str) -> None:
        self._runner, self._file = runner, GgufFile(path, is_mapped=False)
        try:
            self._version = self._check_origin(origin)
            length = self._file.tensors["tokens"].shape[0] if "tokens" in self._file.tensors else 0
            runner.kv.require_context(length)
            self._rows, self._source = self._row_counts(length), self._encoder_length(length)
            self._check_tensors(length)
            self._tokens, self._positions = map(self._integers, ("tokens", "positions")) if length else ([], [])
            is_sound = all(VECTOR <= token < runner.model.vocabulary for token in self._tokens)
            bounded = [0, *self._positions, 2**31 - 1 - runner.kv.context_length]
            if not is_sound or bounded != sorted(bounded):
                raise ModelError("damaged: its tokens or positions are out of range")
            if self._source and self._tokens[self._source] != runner.model.start_token:
                raise ModelError("damaged: the decoder does not start after its count of source tokens")
            self._is_long, metadata = self._kind_of_keys(), self._file.metadata
            self._is_foreign = metadata.text("gpullm.state.numerics", "") != numerics
            # An older file does not say, and then only an edit that has left its mark on the positions shows.
            in_order = [*(at == position for at, position in enumerate(self._positions)), False].index(False)
            self._unedited = min(in_order, metadata.integer("gpullm.state.unedited", length, minimum=0))
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{path}: {error}") from None

    def restore(self, sequence: SequenceState, adapters: Sequence[ScaledAdapter]) -> None:
        """Restore it into an empty sequence, converting to the type of the cache if need be.

        What this engine would have computed in the same way also goes into the prefix cache.
        """
        kv, cache, length = self._runner.kv, self._runner.cache, len(self._tokens)
        if not length:
            return
        kv.extend(sequence, self._tokens, self._positions)
        sequence.encoder_length, sequence.is_long = self._source, self._is_long
        own_slots = {FULL: sequence.slots}
        for group in kv.groups:
            own_slots[group.spec] = group.adopt(
                sequence, range(length)[-min(self._rows[group.spec], group.reach + 1) :]
            )
        for spec, all_slots in own_slots.items():
            for name, tensor in cache.groups[spec].tensors.items():
                entry, slot_parts = self._file.tensors.get(name), _in_parts(all_slots, tensor)
                key = RowsKey(name, _rows_at_once(tensor.shape), (entry or tensor).dtype)
                graph = rows_graph(cache, key)
                program = self._runner.program(graph.outputs, key)
                zeros = (np.zeros(len(part) * tensor.nbytes // tensor.shape[0], np.uint8) for part in slot_parts)
                parts = self._parts(name, last=len(all_slots)) if entry else zeros
                for slots, data in zip(slot_parts, parts, strict=True):
                    program.run(graph.inputs(slots, data), [0])
        sequence.mark_edited(self._unedited)
        sequence.is_foreign = self._is_foreign
        if not self._is_foreign and self._is_long is not None:
            kv.cache_unedited(sequence, prefix_scope(adapters, self._is_long, self._tokens[: self._source]))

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
        metadata, groups = self._file.metadata, self._runner.kv.groups
        if self._version > 1:
            return {text: kind for kind, text in _KEY_KINDS.items()}.get(metadata.text("gpullm.state.keys"))
        # The writer of version 1 inferred no settings, and ran some of Phi-3's files without their window.
        is_wrong = self._runner.model.has_inferred_settings or any(self._rows[x.spec] > x.reach + 1 for x in groups)
        if is_wrong and VECTOR not in self._tokens:
            return None
        return metadata.text("gpullm.state.model").endswith(" long")

    def _row_counts(self, length: int) -> dict[CacheSpec, int]:
        """Return for each cache group how many of the last tokens have a row, which its first tensor's shape says."""
        counts = {FULL: length}
        for group in self._runner.kv.groups:
            name = next(iter(self._runner.cache.groups[group.spec].tensors))
            rows = counts[group.spec] = entry.shape[0] if (entry := self._file.tensors.get(name)) else min(length, 1)
            lacked_window = self._version == 1 and group.spec.window and rows == length
            if rows > min(length, group.reach + 1) and not lacked_window:
                raise ModelError(f"damaged: the tensor {name} has more rows than its sequence can need")
        return counts

    def _encoder_length(self, length: int) -> int:
        count = self._file.metadata.integer("gpullm.state.source", 0, minimum=0)
        if count not in (range(1, length) if self._runner.model.start_token is not None and length else [0]):
            raise ModelError("damaged: its count of source tokens does not suit its length")
        return count

    def _check_tensors(self, length: int) -> None:
        cache = self._runner.cache
        wanted: dict[str, tuple[Sequence[str], tuple[int, ...]]]
        wanted = dict.fromkeys(("tokens", "positions"), (("I32",), (length,)))
        for spec, group in cache.groups.items():
            formats = ("F32",) if spec == RECURRENT else quant.CACHE_TYPES
            wanted |= {name: (formats, (self._rows[spec], *x.shape[1:])) for name, x in group.tensors.items()}
        # A draft head's tensors change no result, so they may be only in the file, or only in the cache.
        for name in [name for name in wanted if _is_for_drafts(name, self._runner.model)]:
            if name not in self._file.tensors:
                del wanted[name]
        checksum = _header_checksum(self._file.entries(), self._file.tensors.values()) if self._version > 1 else 0
        for name, (types, shape) in {**(wanted if length else {}), "checksum": (("I32",), (1,))}.items():
            if not (entry := self._file.tensors.get(name)) or entry.dtype not in types or entry.shape != shape:
                raise ModelError(f"damaged: the tensor {name} is missing, or is not {list(shape)}")
        for name in self._file.tensors:
            if name != "checksum":
                checksum = functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), self._parts(name), checksum)
        if checksum != self._integers("checksum")[0] % 2**32:
            raise ModelError("damaged: its checksum is wrong")
        # In version 1 no checksum covers the types, and some take the same bytes as others.
        attended = [name for spec, group in cache.groups.items() if spec != RECURRENT for name in group.tensors]
        attended = [name for name in attended if name in wanted]
        if length and self._version == 1 and len({self._file.tensors[name].dtype for name in attended}) > 1:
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


def _is_for_drafts(name: str, model: Model) -> bool:
    return bool(model.head) and name.endswith(f".{model.layers}")


def _rows_at_once(shape: Sequence[int]) -> int:
    """Return how many rows to move at once. One of a recurrent state can be larger than hundreds of keys."""
    return max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // math.prod(shape[1:])))


def _in_parts(slots: list[int], tensor: Tensor) -> list[np.ndarray]:
    most = _rows_at_once(tensor.shape)
    return np.split(np.array(slots, np.int32), range(most, len(slots), most))


def _read_rows(runner: ModelRunner, tensor: Tensor, all_slots: list[int]) -> Iterator[np.ndarray]:
    key = RowsKey(tensor.name, _rows_at_once(tensor.shape))
    graph = rows_graph(runner.cache, key)
    program = runner.program(graph.outputs, key)
    for slots in _in_parts(all_slots, tensor):
        (rows,) = program.run(graph.inputs(slots))
        # A Program widens BF16, which narrowing undoes exactly.
        yield quant.encode(rows, "BF16") if tensor.dtype == "BF16" else rows
