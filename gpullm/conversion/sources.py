"""The resolution of a model's name to a local GGUF file or checkpoint.

What only a download or a conversion needs is imported when it is, so that a plain load starts quickly.
"""

import hashlib
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpullm.conversion import cached
from gpullm.conversion.mixes import canonical_mix
from gpullm.errors import ModelError
from gpullm.files import Metadata, ModelFile
from gpullm.files.hub_choice import is_file_name, is_sidecar
from gpullm.progress import Progress
from gpullm.storage import atomic_write, cache_root, user_path

if TYPE_CHECKING:
    from gpullm.files.hub import Repository

CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".jinja", ".md")

_DEFAULT_TYPE = "Q8_0"
_WITH_QUANTIZATION = re.compile(r"(?P<name>.+?)(:(?P<quantization>[A-Za-z0-9_-]+|[^:]+\.gguf))?", re.DOTALL)
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def locate(model: str | os.PathLike[str], progress: Progress) -> Path:
    """Return the GGUF file for a path, a folder of safetensors, or `owner/repo`. Local paths take precedence.

    The last two take `:QUANT`, and a repository also takes `:FILE.gguf`, which may be a glob.
    """
    place, quantization = parse_name(model)
    if isinstance(place, str):
        return _from_hub(place, quantization, progress)
    return _from_folder(place, quantization, progress) if place.is_dir() else place


def read_metadata(model: str | os.PathLike[str], progress: Progress) -> Metadata:
    """Return the metadata of what `locate` would give, without downloading or converting a checkpoint's weights."""
    place, quantization = parse_name(model)
    path = _from_hub(place, quantization, progress, needs_weights=False) if isinstance(place, str) else place
    if path.is_dir():
        _require_config(path)
        return _folder_metadata(path)
    with closing(ModelFile(path)) as file:
        return file.metadata


def parse_name(model: str | os.PathLike[str]) -> tuple[Path | str, str | None]:
    """Split a name into an existing path or a hub repository, and its tag: an upper-case type or a file name."""
    if not (parts := _WITH_QUANTIZATION.fullmatch(os.fspath(model))):
        raise ModelError("the model's name is empty")
    whole, name = user_path(model), user_path(parts["name"])
    is_named = is_file_name(tag := parts["quantization"])
    quantization = tag.upper() if tag and not is_named else tag
    # Unlike Path's methods, these take a name that is too long, or forbidden, for one that does not exist.
    if os.path.exists(whole):  # noqa: PTH110
        return whole, None
    if os.path.isdir(name) and not is_named:  # noqa: PTH112
        return name, quantization
    if isinstance(model, str) and _HUB_NAME.fullmatch(parts["name"]) and name.suffix != ".gguf":
        return parts["name"], quantization
    raise ModelError(f"{whole}: no such file or folder")


def checkpoint_folder(place: Path | str, progress: Progress) -> Path:
    """Return the checkpoint's folder for a result of `parse_name`, downloading it if it is on the hub."""
    if isinstance(place, str):
        from gpullm.files.hub import Repository

        return _download_checkpoint(Repository(place, progress))
    if not place.is_dir():
        raise ModelError(f"{place} is not a folder of safetensors; `gpullm quantize` takes a GGUF file")
    _require_config(place)
    return place


def _require_config(folder: Path) -> None:
    if not (folder / "config.json").exists():
        hint = (
            f"; give one of its files, such as {found}" if (found := min(folder.glob("*.gguf"), default=None)) else ""
        )
        raise ModelError(f"{folder}: a folder without config.json is not a model{hint}")


def _from_folder(folder: Path, quantization: str | None, progress: Progress) -> Path:
    _require_config(folder)
    found = [*folder.iterdir(), *folder.glob("*Pooling/config.json")]
    files = sorted(path for path in found if path.suffix in CHECKPOINT_SUFFIXES and path.exists())
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    mix = canonical_mix(quantization or _DEFAULT_TYPE)
    converted = cache_root() / "models" / f"folder-{_digest(folder.resolve())}" / f"{mix}-{_digest(stamps)}.gguf"
    if not cached.is_current(converted, progress):
        cached.reconvert(converted, lambda: _convert(folder, converted, mix, progress), progress)
        for outdated in set(converted.parent.glob(f"{mix}-*.gguf")) - {converted}:
            cached.remove(outdated)
    return converted


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _from_hub(name: str, quantization: str | None, progress: Progress, *, needs_weights: bool = True) -> Path:
    """Return the local file for a hub model.

    After the first time this needs no network, and does not even import the hub's client.

    Without `needs_weights`, a checkpoint that has not been converted gives its folder.
    """
    folder = cache_root() / "models" / name.replace("/", "--")
    is_named = is_file_name(quantization)
    key = f"file-{_digest(quantization)}" if is_named else quantization
    converted, pointer = folder / f"{key or _DEFAULT_TYPE}.gguf", folder / f"{key or 'default'}.path"
    if pointer.exists() and (downloaded := Path(os.fsdecode(pointer.read_bytes()))).exists():
        in_repository = downloaded.as_posix().rpartition("/snapshots/")[2]
        if is_named or not is_sidecar(in_repository):  # a stored pointer may lead to a draft head
            return downloaded
    if cached.is_current(converted, progress):
        return converted

    from gpullm.files.hub import Repository

    def convert(repository: Repository) -> None:
        _convert(_download_checkpoint(repository), converted, canonical_mix(quantization or _DEFAULT_TYPE), progress)

    if converted.exists() and needs_weights:
        cached.reconvert(converted, lambda: convert(Repository(name, progress)), progress)
        return converted
    repository = Repository(name, progress)
    if shards := [repository.download(file) for file in repository.gguf_files(quantization)]:
        # Without the pointer, the next load asks the hub again. It must, if this one could not see all the choices.
        if not repository.is_cached_only:
            with suppress(OSError), atomic_write(pointer) as partial:
                partial.write_bytes(os.fsencode(shards[0]))
        return shards[0]
    if not needs_weights:
        return _download_settings(repository)
    cached.reconvert(converted, lambda: convert(repository), progress)
    return converted


def _download_checkpoint(repository: "Repository") -> Path:
    _folder_metadata(folder := _download_settings(repository))  # which may refuse it, before the gigabytes
    for file in repository.checkpoint_files():
        if file.endswith(".safetensors"):
            repository.download(file)
    return folder


def _download_settings(repository: "Repository") -> Path:
    """Download all of a checkpoint but its weights, and return its folder."""
    if not (files := repository.checkpoint_files()):
        raise ModelError(f"{repository.name} has no safetensors to convert")
    config = repository.download("config.json")
    for file in files:
        if not file.endswith(".safetensors"):
            repository.download(file)
    return config.parent


def _folder_metadata(folder: Path) -> Metadata:
    from gpullm.conversion.convert import converted_metadata
    from gpullm.files.checkpoint import ModelFolder

    return converted_metadata(ModelFolder(folder))


def _convert(folder: Path, output: Path, mix: str, progress: Progress) -> None:
    from gpullm.conversion.convert import convert
    from gpullm.conversion.recoding import Options
    from gpullm.files.checkpoint import Checkpoint

    try:
        convert(Checkpoint(folder), output, mix, Options(), progress)
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror or error}; GPULLM_CACHE chooses the folder") from None
