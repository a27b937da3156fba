"""The choice of a repository's GGUF files for a tag. It needs only their names, and no hub client."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from gpullm.errors import ModelError
from gpullm.files.reader import SHARD_NAME

PEFT_FILES = "adapter_config.json", "adapter_model.safetensors"
IS_AN_ADAPTER = "is a PEFT adapter; load its base model, and give this name to load_adapter or --lora"

_PREFERRED = ("Q4_K_M", "Q8_0", "Q4_0", "MXFP4", "F16", "BF16")
# "MTP" elsewhere in a name usually marks a whole model that has kept its head.
_SIDECAR = re.compile(r"mmproj|(^|/)(imatrix[^/]*$|(mtp|eagle3|dflash|dspark)(/|[-_.][^/]*$))", re.IGNORECASE)

Models = dict[str, list[str]]
"""The files of each model, by its name without `.gguf` and without a shard's number."""


def is_file_name(tag: str | None) -> bool:
    """Return whether a tag is a file's name or a glob, and not a type such as Q4_K_M."""
    return bool(tag and tag.endswith(".gguf"))


def is_sidecar(file: str) -> bool:
    """Return whether a file is a vision projector, an importance matrix or a draft head, and so not a model."""
    return bool(_SIDECAR.search(file))


def models_in(files: Iterable[str]) -> Models:
    """Group the GGUF files by model, with the shards of one model together."""
    models: Models = {}
    for file in sorted(file for file in files if file.endswith(".gguf")):
        shard = SHARD_NAME.fullmatch(file)
        models.setdefault(shard["stem"] if shard else file.removesuffix(".gguf"), []).append(file)
    return models


def choose(repository: str, files: Iterable[str], tag: str | None) -> list[str]:
    """Return the files of the one model that a tag means, or none. Raises `ModelError` if it could mean several."""
    models = models_in(files)
    if tag and is_file_name(tag):
        stems = _named(models, tag)
    else:
        candidates = [stem for stem, members in models.items() if not is_sidecar(members[0])]
        matches = (_of_type(candidates, wanted) for wanted in ([tag] if tag else _PREFERRED))
        stems = next(filter(None, matches), candidates if len(candidates) == 1 and not tag else [])
    if len(stems) > 1:
        choices = ", ".join(f"{repository}:{_copies(models[stem])[0][0]}" for stem in stems)
        raise ModelError(f"{repository}{f':{tag}' if tag else ''} could mean several models; name one of {choices}")
    if not stems:
        return []
    copies = sorted(_copies(models[stems[0]]), key=lambda copy: tag not in copy)
    if whole := next((copy for copy in copies if len(copy) == _shard_count(copy[0])), None):
        return whole
    have, count = len(copies[0]), _shard_count(copies[0][0])
    raise ModelError(f"{repository}: only {have} of the {count} shards of {stems[0]} are available")


def _named(models: Models, pattern: str) -> list[str]:
    """Return the models that have a file of this path, or else one whose path or name this glob matches."""
    exact = [stem for stem, members in models.items() if pattern in members]
    return exact or [
        stem
        for stem, members in models.items()
        if any(fnmatchcase(name, pattern) for file in members for name in (file, file.rpartition("/")[2]))
    ]


def _of_type(stems: list[str], wanted: str) -> list[str]:
    """Return the stems that name a type. Unsloth's UD-Q4_K_M is another type than Q4_K_M, where there are both."""

    def having(before: str) -> list[str]:
        return [stem for stem in stems if re.search(rf"{before}{re.escape(wanted)}($|[-./])", stem, re.IGNORECASE)]

    matches, dynamic = having("(^|[-._/])"), having("(^|[-._/])UD-")
    return [stem for stem in matches if stem not in dynamic] or matches


def _copies(files: list[str]) -> list[list[str]]:
    """Return each form in which one model is stored, whole or in shards, with the fewest files first."""
    return [[file for file in files if _shard_count(file) == count] for count in sorted(set(map(_shard_count, files)))]


def _shard_count(file: str) -> int:
    return int(shard["count"]) if (shard := SHARD_NAME.fullmatch(file)) else 1
