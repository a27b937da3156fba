"""Resolving any model's name, and listing, pulling and removing the models on this machine.

A name means the first of these that it can: a local path, a model in gpullm's cache, a model in Ollama's store, and a
model on the hub.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from gpullm.arguments import require_text
from gpullm.conversion import cached, hub_models, sources
from gpullm.conversion.hub_models import HubModel, HubName
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, Metadata, ModelFile
from gpullm.files.mmproj_choice import is_mmproj
from gpullm.progress import Progress, no_progress
from gpullm.storage import user_path
from gpullm.store import modelfile, ollama
from gpullm.store.local_model import LocalModel, describe
from gpullm.store.mmproj import find_mmproj

logger = logging.getLogger(__name__)

_MAX_MODELFILES = 16  # in one chain of FROM lines


def local_models() -> list[LocalModel]:
    """Return the models in gpullm's cache and in Ollama's store, newest first. A damaged one is left out."""
    models = list(_cached_models())
    models += [
        replace(one, name=ollama.full_name(one.name)) if _is_cached(one.name) else one for one in ollama.models()
    ]
    return sorted(models, key=lambda model: (-model.modified, model.name))


def resolve(
    model: str | os.PathLike[str] | LocalModel, progress: Progress = no_progress, revision: str | None = None
) -> LocalModel:
    """Return the model for any name that `LLM` takes, after downloading or converting it if need be."""
    if isinstance(model, LocalModel):
        if revision is not None:
            raise ValueError(f"{model.name} is already resolved, so it takes no revision")
        return model
    return _resolve(model if revision is None else at_revision(model, revision), progress, 0)


def resolve_unquantized(model: str, progress: Progress) -> LocalModel:
    """Do what `resolve` does, but take a folder's or a repository's unrounded weights unless the name has a type."""
    return _by_name(model) or resolve(sources.unquantized(model, progress), progress)


def at_revision(model: str | os.PathLike[str], revision: str) -> str:
    """Return a hub name with a revision in it, as `owner/repo@REVISION:TAG`. No other name can have one."""
    require_text("revision", revision)
    if not isinstance(model, str) or sources.local_path(model) or not (name := HubName.parse(model, revision)):
        raise ValueError(f"only a name on the hub can have a revision, which {model} is not")
    return str(name._replace(revision=revision))


def read_metadata(model: str, progress: Progress) -> Metadata:
    """Return the metadata of what `resolve` would give, without downloading or converting a checkpoint's weights."""
    place = None if _by_name(model) else sources.parse_name(model)[0]
    if isinstance(place, HubName):
        path = hub_models.locate_metadata(place, progress)
    elif place and place.is_dir():
        path = sources.checkpoint_folder(place, progress)
    else:
        path = resolve(model, progress).path
    if path.is_dir():
        return cached.folder_metadata(path)
    with closing(ModelFile(path)) as file:
        return file.metadata


def pull(name: str, progress: Progress = no_progress, revision: str | None = None) -> LocalModel:
    """Download a model and its vision projector from the hub, or bring them up to date. The name is never a path."""
    if not (parsed := HubName.parse(name, revision)):
        raise ModelError(
            f"{name} is not a name on Hugging Face, such as owner/repo or owner/repo:Q4_K_M. "
            "A model of Ollama's library loads once Ollama has pulled it."
        )
    model = _from_hub(parsed, hub_models.pull(parsed, progress))
    if (projector := find_mmproj(model)) and projector.doubt:
        logger.warning("%s", projector.doubt)
    elif projector:
        try:
            projector.fetch(progress)
        except UnsupportedError as error:
            logger.warning("%s runs without images: %s", model.name, error)
    return _from_hub(parsed, model.path)


def remove(name: str) -> int:
    """Delete a model that gpullm downloaded or converted, and return the bytes that this frees.

    Files that another name needs stay, and so does all that is outside gpullm's cache. The name is never a path.
    """
    if path := sources.folder_conversions().get(name):
        return sources.remove_conversion(path)
    if not _is_cached(name) and (theirs := ollama.find(name)):
        raise ModelError(f"{name} is in Ollama's store, which gpullm never changes; use `ollama rm {theirs.name}`")
    if (parsed := HubName.parse(name)) and hub_models.find(parsed):
        return hub_models.remove(parsed)
    others = sorted(str(one.name) for one in hub_models.models() if parsed and one.name.repository == parsed.repository)
    hint = f"it has {', '.join(others)}" if others else "`gpullm list` shows the names"
    raise ModelError(f"gpullm has no model named {name}; {hint}")


def _resolve(model: str | os.PathLike[str], progress: Progress, depth: int) -> LocalModel:
    if found := _by_name(model):
        return found
    place, _ = sources.parse_name(model)
    if isinstance(place, Path) and modelfile.is_modelfile(place):
        return _from_modelfile(place, progress, depth)
    path = sources.locate(model, progress)
    if isinstance(place, HubName):
        return _from_hub(place, path)
    try:
        if place.is_dir():
            return replace(_conversion(os.fspath(model), path), source=place.absolute())
        return describe(os.fspath(model), path, "user")
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def _by_name(model: str | os.PathLike[str]) -> LocalModel | None:
    """Return the model of Ollama's, or the conversion of a folder, that a name means. Return None for any other."""
    if not isinstance(model, str) or sources.local_path(model):
        return None
    if _is_cached(model):
        return None
    path = sources.folder_conversions().get(model)
    found = _conversion(model, path) if path else ollama.find(model)
    if path and not cached.is_intact(path, no_progress):
        raise ModelError(f"{path} is damaged; load the folder that it was converted from")
    if not found and not HubName.parse(model) and ollama.is_name(model) and not model.endswith(".gguf"):
        raise ModelError(f"{model}: no such file or folder, and Ollama has no such model on this machine")
    return found


def _is_cached(name: str) -> bool:
    """Return whether a name leads to gpullm's cache before Ollama's store, as one that has a host does not."""
    return name.count("/") == 1 and bool((parsed := HubName.parse(name)) and hub_models.find(parsed))


def _from_modelfile(path: Path, progress: Progress, depth: int) -> LocalModel:
    if depth == _MAX_MODELFILES:
        raise ModelError(f"{path}: its FROM leads back to itself, or through more than {_MAX_MODELFILES} Modelfiles")
    names, preset = modelfile.read(path)
    places = [_beside(path, name) for name in names]
    projectors = list(filter(_is_projector, places)) if len(places) > 1 else []
    if len(places := [place for place in places if place not in projectors]) != 1:
        raise ModelError(f"{path}: its FROM lines must name one model, and they name {len(places)}")
    if len(projectors) > 1:
        raise ModelError(f"{path}: its FROM lines may name one vision projector, and they name {len(projectors)}")
    try:
        base = _resolve(places[0], progress, depth + 1)
    except ModelError as error:
        raise error if depth else ModelError(f"{path}: FROM {error}") from None
    projector = next((one.absolute() if isinstance(one, Path) else one for one in projectors), base.mmproj)
    found = describe(str(path), base.path, "user", path)
    return replace(found, preset=preset.over(base.preset), source=base.source, mmproj=projector)


def _beside(path: Path, name: str) -> str | Path:
    """Return what a FROM line names. A relative path starts at the Modelfile, and never at the working directory."""
    beside = path.parent / user_path(name)
    is_name = HubName.parse(name) or (ollama.is_name(name) and not name.endswith(".gguf"))
    return name if is_name and not sources.local_path(beside) and not sources.local_path(name) else beside


def _is_projector(place: str | Path) -> bool:
    if isinstance(place, str):
        return is_mmproj(place.partition(":")[2])
    if not os.path.isfile(place):  # noqa: PTH113, since `Path.is_file` raises for a name that is too long
        return False
    with closing(GgufFile(place)) as file:
        return file.metadata.get("general.architecture") == "clip"


def _from_hub(name: HubName, path: Path) -> LocalModel:
    found = hub_models.find(name)
    return _listed(found) if found and found.path == path else describe(str(name), path, "gpullm")


def _listed(model: HubModel) -> LocalModel:
    return replace(describe(name := str(model.name), model.path, "gpullm", model.files[0], model.mmproj), source=name)


def _conversion(name: str, path: Path) -> LocalModel:
    return describe(name, path, "gpullm", projector=cached.mmproj_of(path))


def _cached_models() -> Iterator[LocalModel]:
    for model in hub_models.models():
        with suppress(OSError):
            yield _listed(model)
    for name, path in sources.folder_conversions().items():
        with suppress(OSError):
            yield _conversion(name, path)
