"""The cache of converted models. Each has a manifest of checksums beside it, which detects corruption."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from gpullm.errors import ModelError
from gpullm.files import GgufFile, Metadata, weights_digest
from gpullm.progress import Progress
from gpullm.storage import atomic_write

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Stored as `gpullm.converter_version`, so that a later release knows what an earlier one wrote."""

_MANIFEST_VERSION = 1


def is_current(path: Path, progress: Progress) -> bool:
    """Return whether a converted model exists, is intact, and holds all that the current converter would write."""
    metadata = _verified(path, progress)
    return metadata is not None and not _may_lack_keys(metadata)


def reconvert(path: Path, convert: Callable[[], None], progress: Progress) -> None:
    """Convert a model, and write its manifest. An intact file of an older version stays if its source is gone."""
    try:
        convert()
    except ModelError as error:
        if _verified(path, progress) is None:
            raise
        logger.warning("%s is from an older converter, and could not be converted again: %s", path, error)
        return
    with closing(GgufFile(path)) as file:
        _write_manifest(path, _manifest(file, progress))


def remove(path: Path) -> None:
    """Delete a converted model and its manifest."""
    for file in (path, _manifest_path(path)):
        file.unlink(missing_ok=True)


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

    Version 1 kept only three end tokens, and did not say where SentencePiece adds its space.
    """
    if metadata.integer("gpullm.converter_version", 1) >= FORMAT_VERSION:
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
