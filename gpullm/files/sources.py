"""From what a user calls a model to a GGUF file on this machine."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from gpullm import quant
from gpullm.errors import ModelError, UnsupportedError
from gpullm.progress import Progress
from gpullm.storage import cache_root, written_atomically

_DEFAULT_TYPE = "Q8_0"
_WITH_QUANTIZATION = re.compile(r"(?P<name>.+?)(:(?P<quantization>[A-Za-z0-9_-]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def locate(model: str | os.PathLike[str], progress: Progress) -> Path:
    """A GGUF file, a folder of safetensors, or `owner/repo`. The last two take `:QUANT`. The disk comes first."""
    if not (parts := _WITH_QUANTIZATION.fullmatch(os.fspath(model))):
        raise ModelError("the model's name is empty")
    whole, name = Path(os.path.expanduser(model)), Path(os.path.expanduser(parts["name"]))  # noqa: PTH111  (never raises)
    quantization = parts["quantization"] and parts["quantization"].upper()
    # Unlike Path's methods, these take a name that is too long, or forbidden, for one that does not exist.
    if os.path.isdir(whole):  # noqa: PTH112
        return _from_folder(whole, None, progress)
    if os.path.exists(whole):  # noqa: PTH110
        return whole
    if os.path.isdir(name):  # noqa: PTH112
        return _from_folder(name, quantization, progress)
    if isinstance(model, str) and _HUB_NAME.fullmatch(parts["name"]) and name.suffix != ".gguf":
        return _from_hub(parts["name"], quantization, progress)
    raise ModelError(f"{whole}: no such file or folder")


def _from_folder(folder: Path, quantization: str | None, progress: Progress) -> Path:
    if not (folder / "config.json").exists():
        hint = (
            f"; give one of its files, such as {found}" if (found := min(folder.glob("*.gguf"), default=None)) else ""
        )
        raise ModelError(f"{folder}: a folder without config.json is not a model{hint}")
    files = sorted(
        path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".jinja") and path.exists()
    )
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    dtype = _encodable(quantization)
    converted = cache_root() / "models" / f"folder-{_digest(folder.resolve())}" / f"{dtype}-{_digest(stamps)}.gguf"
    if not converted.exists():
        from gpullm.files.convert import convert

        convert(folder, converted, dtype, progress)
        for outdated in set(converted.parent.glob(f"{dtype}-*.gguf")) - {converted}:
            outdated.unlink(missing_ok=True)
    return converted


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _from_hub(name: str, quantization: str | None, progress: Progress) -> Path:
    """After the first time this needs no network, and does not even import the hub's client."""
    folder = cache_root() / "models" / name.replace("/", "--")
    converted, pointer = folder / f"{quantization or _DEFAULT_TYPE}.gguf", folder / f"{quantization or 'default'}.path"
    if pointer.exists() and (downloaded := Path(os.fsdecode(pointer.read_bytes()))).exists():
        return downloaded
    if converted.exists():
        return converted

    from gpullm.files.checkpoint import read_json
    from gpullm.files.convert import check_convertible, convert
    from gpullm.files.hub import Repository

    repository = Repository(name, progress)
    if shards := [repository.download(file) for file in repository.gguf_files(quantization)]:
        with suppress(OSError), written_atomically(pointer) as partial:  # without it, the next load asks the hub again
            partial.write_bytes(os.fsencode(shards[0]))
        return shards[0]
    dtype, config = _encodable(quantization), repository.download("config.json")
    check_convertible(read_json(config))  # before the gigabytes
    for file in repository.checkpoint_files():
        repository.download(file)
    convert(config.parent, converted, dtype, progress)
    return converted


def _encodable(quantization: str | None) -> str:
    if quantization and quantization not in quant.ENCODABLE:
        raise UnsupportedError(f"cannot convert to {quantization}; the choices are {', '.join(quant.ENCODABLE)}")
    return quantization or _DEFAULT_TYPE
