"""The resolution of a path or a hub name to a local GGUF file or checkpoint, and the conversions of local folders."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gpullm.conversion import cached, hub_models
from gpullm.conversion.hub_models import HubName
from gpullm.conversion.mixes import canonical_mix
from gpullm.errors import ModelError
from gpullm.files.hub_choice import IS_AN_ADAPTER, PEFT_FILES
from gpullm.progress import Progress
from gpullm.storage import cache_root, user_path

CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".jinja", ".md")

_WITH_QUANTIZATION = re.compile(r"(?P<name>.+):(?P<quantization>[A-Za-z0-9_-]+)", re.DOTALL)
_CONVERSION = re.compile(r"folder-[0-9a-f]{16}/\w+-[0-9a-f]{16}\.gguf")


def locate(model: str | os.PathLike[str], progress: Progress) -> Path:
    """Return the GGUF file for a path, a folder of safetensors, or a hub name. Local paths take precedence."""
    place, quantization = parse_name(model)
    if isinstance(place, HubName):
        return hub_models.locate(place, progress)
    return _from_folder(place, quantization, progress) if place.is_dir() else place


def unquantized(model: str, progress: Progress) -> str:
    """Return the name of a folder's or a repository's unrounded weights. A name with a type, or a file's, stays."""
    place, tag = parse_name(model)
    if isinstance(place, HubName):
        return model if tag else str(hub_models.unquantized(place, progress))
    if tag or not place.is_dir():
        return model
    _require_config(place)
    return f"{place}:{cached.lossless_type(place)}"


def parse_name(model: str | os.PathLike[str]) -> tuple[Path | HubName, str | None]:
    """Split a name into an existing path or a hub name, and its tag: an upper-case type or a file name."""
    if found := local_path(model):
        return found
    if isinstance(model, str) and (name := HubName.parse(model)):
        return name, name.tag
    raise ModelError(f"{user_path(model)}: no such file or folder")


def local_path(model: str | os.PathLike[str]) -> tuple[Path, str | None] | None:
    """Return the existing path that a name means, with the type that follows a folder, or None."""
    if not (text := os.fspath(model)):
        raise ModelError("the model's name is empty")
    # Unlike Path's methods, these take a name that is too long, or forbidden, for one that does not exist.
    if os.path.exists(whole := user_path(text)):  # noqa: PTH110
        return whole, None
    if (parts := _WITH_QUANTIZATION.fullmatch(text)) and os.path.isdir(folder := user_path(parts["name"])):  # noqa: PTH112
        return folder, parts["quantization"].upper()
    return None


def checkpoint_folder(place: Path | HubName, progress: Progress) -> Path:
    """Return the checkpoint's folder for a result of `parse_name`, downloading it if it is on the hub."""
    if isinstance(place, HubName):
        return hub_models.checkpoint_folder(place, progress)
    if not place.is_dir():
        raise ModelError(f"{place} is not a folder of safetensors; `gpullm quantize` takes a GGUF file")
    _require_config(place)
    return place


def folder_mmproj(folder: Path, converted: Path, progress: Progress) -> Path:
    """Return the vision projector that goes with a local checkpoint's conversion. It is converted at the first call."""

    def unchanged_folder() -> Path:
        if _conversion_path(folder, cached.mix_of(converted)) != converted:
            raise ModelError(f"{folder} has changed since its model was loaded; load it again to use its vision tower")
        return folder

    return cached.fetch_mmproj(converted, unchanged_folder, progress)


def folder_conversions() -> dict[str, Path]:
    """Return the cached conversions of local checkpoints, each by a name that does not reveal its source."""
    paths = sorted((cache_root() / "models").glob("folder-*/*.gguf"))
    return {
        f"{path.parent.name}:{cached.mix_of(path)}": path
        for path in paths
        if _CONVERSION.fullmatch(f"{path.parent.name}/{path.name}")
    }


def remove_conversion(path: Path) -> int:
    """Delete one of the `folder_conversions`, and return the bytes freed."""
    freed = cached.delete(file for one in _versions(path) for file in cached.with_manifest(one))
    with suppress(OSError):
        path.parent.rmdir()
    return freed


def _require_config(folder: Path) -> None:
    if not (folder / "config.json").exists():
        if (folder / PEFT_FILES[0]).exists():
            raise ModelError(f"{folder} {IS_AN_ADAPTER}")
        found = min([*folder.glob("*.gguf"), *folder.glob("Modelfile")], default=None)
        hint = f"; give one of its files, such as {found}" if found else ""
        raise ModelError(f"{folder}: a folder without config.json is not a model{hint}")


def _conversion_path(folder: Path, mix: str) -> Path:
    """Return where the cache keeps the conversion of a checkpoint as its files are now."""
    _require_config(folder)
    found = [*folder.iterdir(), *folder.glob("*Pooling/config.json"), *folder.glob("*Dense/*")]
    files = sorted(path for path in found if path.suffix in CHECKPOINT_SUFFIXES and path.exists())
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return cache_root() / "models" / f"folder-{cached.short_digest(folder.resolve())}" / cached.file_name(mix, stamps)


def _from_folder(folder: Path, quantization: str | None, progress: Progress) -> Path:
    converted = _conversion_path(folder, canonical_mix(quantization or cached.DEFAULT_TYPE))
    if not cached.is_current(converted, progress):
        cached.reconvert(converted, lambda: cached.convert_folder(folder, converted, progress), progress)
        cached.delete(file for old in _versions(converted) - {converted} for file in cached.with_manifest(old))
    return converted


def _versions(path: Path) -> set[Path]:
    """Return the conversions of one folder to one type, made before and after its files changed."""
    return set(path.parent.glob(f"{cached.mix_of(path)}-{'[0-9a-f]' * 16}.gguf"))
