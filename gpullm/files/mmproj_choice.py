"""The choice of the vision projector that belongs to a model, among the files of a folder or a repository.

A projector of another model of the same size runs without an error and gives nonsense. So one is chosen only if
both its header and the names speak for it.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from gpullm.files.hub_choice import is_sidecar
from gpullm.files.metadata import Metadata

_TYPES = {
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4v", "gemma4uv"),
    "mistral3": ("pixtral",),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"), ("qwen3vl_merger",)),
}
# Most models of the llama architecture read no images. Those that do have their projector's tokens.
_LLAMA_TYPES = {"<fake_token_around_image>": "idefics3", "[IMG_END]": "pixtral"}
_FLOATS = "F16", "BF16", "F32"
_PREFERRED = *_FLOATS, "Q8_0"
_PRECISION = re.compile(
    r"(?<![a-z0-9])(?:(?:[it]?q[1-8]|mxfp4|nvfp4)(?:_(?:[01kslm]|x+[sl]|nl|moe))*|bf16|fp?16|fp?32)(?![a-z0-9])"
)
_SHARD_NUMBER = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")
_FILLER = {"mmproj", "model", "gguf", "ggml", "hf", "merged", "ud", "i1", "imat", "imatrix"}


class Named(NamedTuple):
    """A file, with the `general.name` in its header if that has been read."""

    file: str  # its path, with slashes
    title: str = ""

    @classmethod
    def of(cls, file: str, metadata: Metadata) -> "Named":
        """Return the names of a file whose header has been read."""
        return cls(file, title if isinstance(title := metadata.get("general.name"), str) else "")


class Choice(NamedTuple):
    """The projectors that may be a model's."""

    files: list[str]  # the best first
    is_certain: bool = False  # whether the first is the model's own, and any others are copies of it


class _Evidence(IntEnum):
    """What speaks for a projector, from the weakest."""

    NONE = 0
    PLACE = 1  # it lies with the model, and its names do not speak against that
    TITLE = 2  # its `general.name` is the model's
    FILE_NAME = 3  # its file is named after the model's


def is_mmproj(file: str) -> bool:
    """Return whether a file's path marks it as a projector."""
    return file.endswith(".gguf") and "mmproj" in file.lower() and not PurePosixPath(file).name.startswith(".")


def projector_types(model: Metadata) -> tuple[str, ...]:
    """Return the values of `clip.projector_type` that gpullm runs with a model. For most models there are none."""
    if (architecture := model.text("general.architecture")) != "llama":
        return _TYPES.get(architecture, ())
    return tuple(kind for token, kind in _LLAMA_TYPES.items() if token in model.token_texts())


def text_only_reason(model: Mapping[str, Any]) -> str | None:
    """Return why no projector's file could make a model read images, or None if one could."""
    if projector_types(Metadata(model)):
        return None
    return f"gpullm runs this {model['general.architecture']} for text only, and has no vision projector for it"


def projector_type(projector: Metadata) -> str:
    """Return a projector's type. A file that also has an audio encoder keeps it under another key."""
    return projector.text("clip.vision.projector_type", projector.text("clip.projector_type", ""))


def mismatch(model: Metadata, projector: Metadata) -> str | None:
    """Return why a projector cannot be a model's, or None if their headers agree."""
    architecture = model.text("general.architecture")
    if (kind := projector_type(projector)) not in projector_types(model):
        return f"its type {kind!r:.80} is not one that gpullm runs with this {architecture} model"
    width = model.integer(f"{architecture}.embedding_length")
    if (given := projector.integer("clip.vision.projection_dim", 0, minimum=0)) not in (0, width):
        return f"it gives embeddings of {given} values, and the model takes {width}"
    layers = model.integer(f"{architecture}.n_deepstack_layers", 0, minimum=0)
    flags = projector.get("clip.vision.is_deepstack_layers")
    if (given := int(np.count_nonzero(flags)) if isinstance(flags, np.ndarray) else 0) != layers:
        return f"it has {given} deepstack layers, and the model takes {layers}"
    return None


def is_type_folder(name: str) -> bool:
    """Return whether a folder is named after a type, as those are that hold one quantization's shards."""
    return bool(_PRECISION.search(name.lower()))


def choose_published(model: str, files: Collection[str]) -> Choice:
    """Choose among a repository's files by their names. The projectors in the nearest folder are the candidates."""
    projectors = [PurePosixPath(file) for file in files if is_mmproj(file)]
    for folder in PurePosixPath(model).parents:
        if near := [Named(str(path)) for path in projectors if _home(path) == folder]:
            neighbours = (file for file in files if PurePosixPath(file).is_relative_to(folder))
            return choose(Named(model), near, neighbours, is_published=True)
    return Choice([])


def choose(model: Named, projectors: Iterable[Named], neighbours: Iterable[str], *, is_published: bool) -> Choice:
    """Choose among the projectors near a model. `neighbours` are all the files there.

    Files that are published together belong together unless their names say otherwise. A user's folder may hold
    anything, so there it takes a name in common, or else a single model and no name that speaks against it.
    """
    stem, title = _stem(model.file), _words(model.title)
    others = {_stem(x) for x in neighbours if x.endswith(".gguf") and not is_sidecar(x) and "/." not in f"/{x}"}
    others -= {stem}

    def evidence(projector: Named) -> _Evidence | None:
        own_stem, own_title = _stem(projector.file), _words(projector.title)
        has_title, is_variant = bool(own_title) and own_title in (title, stem), _is_variant(stem, own_stem)
        if stem and own_stem == stem:
            return _Evidence.FILE_NAME
        if own_stem in others - {()} and not (is_variant and (has_title or is_published)):
            return None  # it is named after another model
        if has_title:
            return _Evidence.TITLE
        if not own_stem and own_title in others - {()}:
            return None
        if is_published:
            return _Evidence.PLACE if is_variant or not own_stem or not others else _Evidence.NONE
        name = own_stem or own_title
        is_related = not name or _is_variant(stem, name) or _is_variant(title, name)
        return _Evidence.PLACE if is_related and not others else _Evidence.NONE

    ranked = {projector: rank for projector in projectors if (rank := evidence(projector)) is not None}
    strongest = max(ranked.values(), default=_Evidence.NONE)
    best = [projector for projector, rank in ranked.items() if rank == strongest]
    stems, titles = {_stem(one.file) for one in best} - {()}, {_words(one.title) for one in best} - {()}
    are_copies = len(stems) <= 1 and len(titles) <= 1
    is_certain = strongest == _Evidence.FILE_NAME or (strongest > _Evidence.NONE and are_copies)
    order = [*{_precision(model.file)} & {*_FLOATS}, *_PREFERRED]

    def preference(one: Named) -> tuple[bool, int, str]:
        precision = _precision(one.file)
        return _words(one.title) != title, order.index(precision) if precision in order else len(order), one.file

    return Choice([one.file for one in sorted(best, key=preference)], is_certain)


def _home(projector: PurePosixPath) -> PurePosixPath:
    """Return the folder whose models a projector is offered to. That is its own, unless that is only for projectors."""
    return projector.parent.parent if projector.parent.name.lower().startswith("mmproj") else projector.parent


def _stem(file: str) -> tuple[str, ...]:
    """Return the words of a file's name that tell one model from another."""
    return _words(_SHARD_NUMBER.sub("", PurePosixPath(file).name))


def _words(name: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall(r"[^\W_]+", _PRECISION.sub(" ", name.lower())) if word not in _FILLER)


def _is_variant(name: tuple[str, ...], base: tuple[str, ...]) -> bool:
    """Return whether a name holds another, with a publisher before it or a fine-tune's mark after it."""
    return bool(base) and f" {' '.join(base)} " in f" {' '.join(name)} "


def _precision(file: str) -> str:
    found = _PRECISION.findall(PurePosixPath(file).name.lower())
    return str(found[-1]).upper().replace("FP", "F") if found else ""
