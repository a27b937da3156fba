"""The cache of converted models. Each has a manifest of checksums beside it, which detects corruption."""

import hashlib
import json
import logging
import stat
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from gpullm.errors import ModelError
from gpullm.files import GgufFile, Metadata, weights_digest
from gpullm.progress import Progress
from gpullm.storage import atomic_write, cannot_write

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
"""Stored as `gpullm.converter_version`, so that a later release knows what an earlier one wrote."""

DEFAULT_TYPE = "Q8_0"

_MANIFEST_VERSION = 1
_EMBEDDER_POOLINGS = 1, 2, 3  # mean, CLS and last


def is_current(path: Path, progress: Progress) -> bool:
    """Return whether a converted model exists, is intact, and holds all that the current converter would write."""
    metadata = _verified(path, progress)
    return metadata is not None and not _may_lack_keys(metadata)


def is_intact(path: Path, progress: Progress) -> bool:
    """Return whether a converted model exists and matches its manifest."""
    return _verified(path, progress) is not None


def reconvert(path: Path, convert: Callable[[], None], progress: Progress) -> None:
    """Convert a model, and write its manifest. An intact file of an older version stays if its source is gone."""
    try:
        convert()
    except ModelError as error:
        if not is_intact(path, progress):
            raise
        logger.warning("%s is from an older converter, and could not be converted again: %s", path, error)
        return
    with closing(GgufFile(path)) as file:
        _write_manifest(path, _manifest(file, progress))


def convert_folder(folder: Path, output: Path, progress: Progress) -> None:
    """Convert a checkpoint to a file of the cache, whose name begins with the type."""
    _convert(folder, output, mix_of(output), progress, is_mmproj=False)


def has_vision_tower(folder: Path) -> bool:
    """Return whether a checkpoint has a vision tower and the settings of its processor. This reads only config.json.

    Converting the tower may still be refused, with an error that names the setting.
    """
    from gpullm.files.checkpoint import ModelFolder

    return any(folder.glob("*processor_config.json")) and ModelFolder(folder).has_vision_tower


def mmproj_of(model: Path) -> Path:
    """Return where the vision tower of a converted model is kept."""
    return model.with_name(f"mmproj-{model.name}")


def fetch_mmproj(model: Path, checkpoint: Callable[[], Path], progress: Progress) -> Path:
    """Return the mmproj file of a converted model. If none is intact, convert the folder that `checkpoint` returns."""
    if not is_intact(path := mmproj_of(model), progress):
        reconvert(path, lambda: _convert(checkpoint(), path, mix_of(model), progress, is_mmproj=True), progress)
    return path


def folder_metadata(folder: Path) -> Metadata:
    """Return the metadata that converting a checkpoint would write. This reads no weights."""
    from gpullm.conversion.convert import converted_metadata
    from gpullm.files.checkpoint import ModelFolder

    return converted_metadata(ModelFolder(folder))


def lossless_type(folder: Path) -> str:
    """Return the float type that holds all of a checkpoint's matrices without rounding."""
    from gpullm.conversion import convert
    from gpullm.files.checkpoint import Checkpoint

    return convert.lossless_type(Checkpoint(folder))


def file_name(mix: str, source: object) -> str:
    """Return the name for a conversion. `source` is any value that changes when the checkpoint does."""
    return f"{mix}-{short_digest(source)}.gguf"


def mix_of(path: Path) -> str:
    """Return the type that a conversion's name begins with."""
    return path.stem.partition("-")[0]


def short_digest(value: object) -> str:
    """Return a digest of a value, for a file's name."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def with_manifest(path: Path) -> list[Path]:
    """Return the files of a converted model, with those that its vision tower has once it is converted."""
    return [file for one in (path, mmproj_of(path)) for file in (one, _manifest_path(one))]


def own_bytes(file: Path) -> int:
    """Return the bytes that deleting a file would free. A link frees none, and nor does a file with a hard link."""
    try:
        status = file.lstat()
    except OSError:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 else 0


def delete(files: Iterable[Path]) -> int:
    """Delete files, and return the bytes that this frees."""
    freed = 0
    for file in files:
        freed += own_bytes(file)
        file.unlink(missing_ok=True)
    return freed


def _convert(folder: Path, output: Path, mix: str, progress: Progress, *, is_mmproj: bool) -> None:
    from gpullm.conversion.convert import convert, convert_mmproj
    from gpullm.conversion.recoding import Options
    from gpullm.files.checkpoint import Checkpoint

    try:
        (convert_mmproj if is_mmproj else convert)(Checkpoint(folder), output, mix, Options(), progress)
    except OSError as error:
        raise cannot_write(output, error) from None


def _verified(path: Path, progress: Progress) -> Metadata | None:
    """Return a file's metadata if it is intact, or None. A file that has no manifest yet gets one."""
    try:
        with closing(GgufFile(path)) as file:
            actual = _manifest(file, progress)
    except ModelError:
        return None
    try:
        return file.metadata if _manifest_path(path).read_bytes() == actual else None
    except OSError:
        _write_manifest(path, actual)
        return file.metadata


def _may_lack_keys(metadata: Metadata) -> bool:
    """Return whether an older converter may have left out keys.

    Version 1 kept only three end tokens, and did not say where SentencePiece adds its space. Version 2 had no
    prompts for embedders.
    """
    version = metadata.integer("gpullm.converter_version", 1)
    if version < 3 and metadata.get(f"{metadata.get('general.architecture')}.pooling_type") in _EMBEDDER_POOLINGS:
        return True
    if version >= 2:
        return False
    return "tokenizer.ggml.eom_token_id" in metadata or metadata.flag("tokenizer.ggml.add_space_prefix", False)


def _manifest(file: GgufFile, progress: Progress) -> bytes:
    digests = {"header": hashlib.sha256(file.header).hexdigest(), "weights": weights_digest(file, progress)}
    return json.dumps({"version": _MANIFEST_VERSION, **digests}).encode()


def _manifest_path(path: Path) -> Path:
    return path.with_suffix(".json")


def _write_manifest(path: Path, manifest: bytes) -> None:
    with suppress(OSError), atomic_write(_manifest_path(path)) as partial:  # a cache may be read-only
        partial.write_bytes(manifest)
