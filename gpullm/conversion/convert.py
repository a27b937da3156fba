"""Conversion of a transformers checkpoint to a GGUF file that llama.cpp also reads, in chunks and without torch."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from gpullm import quant
from gpullm.conversion.cached import FORMAT_VERSION
from gpullm.conversion.families import family_of
from gpullm.conversion.family import Family, Keys
from gpullm.conversion.fp8 import FP8
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.mixes import may_be_rounded, tower_type
from gpullm.conversion.recoding import Options, SourceTensor, write_mix
from gpullm.conversion.towers import tower_of
from gpullm.errors import Error, ModelError
from gpullm.files import Metadata, writer
from gpullm.files.checkpoint import Checkpoint, ModelFolder
from gpullm.progress import Progress

_Contents = tuple[Metadata, writer.Entries, dict[str, SourceTensor]]

_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def convert(checkpoint: Checkpoint, output: Path, mix: str, options: Options, progress: Progress) -> None:
    """Write a checkpoint's language model as a GGUF file.

    Matrices take their types from the mix, unless they come quantized. The rest is F32.
    """
    with _naming_errors(checkpoint):
        family = family_of(checkpoint)
        metadata, tensors = _metadata(family), family.tensors(checkpoint)
        rotation = family.rotation.keys(tensors, cycles_value_heads=family.cycles_value_heads)
        contents = _contents(metadata.overridden(_flattened({"prism.hadamard": rotation})), tensors, mix)
    write_mix(output, mix, *contents, options, partial(progress, f"Converting to {mix}"))


def convert_mmproj(checkpoint: Checkpoint, output: Path, mix: str, options: Options, progress: Progress) -> None:
    """Write a checkpoint's vision tower as an mmproj file, in the type that goes with a model of this mix."""
    contents = _mmproj_contents(checkpoint, mix := tower_type(mix))
    write_mix(output, mix, *contents, options, partial(progress, f"Converting the vision tower to {mix}"))


def mmproj_obstacle(checkpoint: Checkpoint) -> Error | None:
    """Return why a checkpoint's vision tower cannot be converted, or None if it can."""
    try:
        _mmproj_contents(checkpoint, "F32")
    except Error as error:
        return error
    return None


def lossless_type(checkpoint: Checkpoint) -> str:
    """Return the float type that holds all of the checkpoint's matrices without rounding."""
    types = {checkpoint.dtypes[name] for name, shape in checkpoint.shapes.items() if len(shape) > 1}
    types = {"F32"} if FP8 in types else types & set(quant.FLOAT_TYPES)
    return types.pop() if len(types) == 1 else "F32"


def converted_metadata(folder: ModelFolder) -> Metadata:
    """Return the metadata that conversion would write, without reading weights.

    It rejects what cannot be converted, as far as that can be told without them.
    """
    with _naming_errors(folder):
        return Metadata({key: _as_read(value) for key, value in _metadata(family_of(folder)).items()})


def _contents(metadata: Metadata, tensors: dict[str, LazyTensor], mix: str) -> _Contents:
    entries = {key: writer.encoded(value) for key, value in metadata.items()}
    return metadata, entries, {name: _source(name, tensor, mix) for name, tensor in tensors.items()}


def _mmproj_contents(checkpoint: Checkpoint, mix: str) -> _Contents:
    with _naming_errors(checkpoint):
        tower, general = tower_of(checkpoint), {"architecture": "clip", "type": "mmproj", "name": checkpoint.name}
        return _contents(_flattened({"general": general, "clip": tower.settings()}), tower.tensors(checkpoint), mix)


def _as_read(value: object) -> object:
    if isinstance(value, list):
        return tuple(value) if all(isinstance(entry, str) for entry in value) else np.array(value)
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value


@contextmanager
def _naming_errors(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if str(folder.path) in str(error):
            raise
        raise type(error)(f"{folder.path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise ModelError(f"{folder.path}: an entry of its JSON files is missing or wrong ({error!r})") from None


def _metadata(family: Family) -> Metadata:
    settings = family.settings() | family.modules.settings()
    groups = {
        "general": {"architecture": family.architecture, "type": "model", "name": family.folder.name},
        "general.sampling": _sampling(family.folder),
        family.architecture: {  # as a reader gets them, since the mixes read some
            key: np.array(value) if isinstance(value, list) else value for key, value in settings.items()
        },
        "tokenizer": family.tokenizer(),
        "gpullm.embedding": family.modules.prompts(),
    }
    return _flattened(groups)


def _flattened(groups: dict[str, Keys]) -> Metadata:
    """Return groups of keys, each under its prefix, and the converter's version."""
    groups = groups | {"gpullm": {"converter_version": FORMAT_VERSION}}
    keys = {f"{stem}.{key}": value for stem, group in groups.items() for key, value in group.items()}
    return Metadata({key: value for key, value in keys.items() if value is not None})


def _sampling(folder: ModelFolder) -> Keys:
    """Return the sampling defaults that generation_config.json recommends."""
    generation = folder.json("generation_config.json", required=False)
    given = Metadata({entry: value for entry, value in generation.items() if value is not None})
    top_k = max(0, given.integer("top_k", minimum=-1)) if "top_k" in given else None
    return {"top_k": top_k} | {key: given.real(entry) for entry, key in _SAMPLING.items() if entry in given}


def _source(name: str, tensor: LazyTensor, mix: str) -> SourceTensor:
    is_float = tensor.dtype in quant.FLOAT_TYPES
    if is_float and (mix == "F32" or not may_be_rounded(name, tensor.shape)):
        tensor = tensor.mapped(np.asarray)
    return SourceTensor(
        tensor.dtype, tensor.shape, lambda start, stop: tensor.read(np.arange(start, stop)).view(np.uint8), not is_float
    )
