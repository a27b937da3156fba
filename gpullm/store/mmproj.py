"""Finding a model's vision projector."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpullm.conversion import sources
from gpullm.progress import Progress
from gpullm.store.local_model import LocalModel


class Mmproj(NamedTuple):
    """A vision projector that may not be on this machine yet."""

    name: str  # for messages
    fetch: Callable[[Progress], Path]  # returns its file, after downloading or converting it if need be


def find_mmproj(local: LocalModel) -> Mmproj | None:
    """Return a model's projector, or None if it has none. This downloads and converts nothing."""
    found = sorted(local.path.parent.glob("*mmproj*.gguf"))
    return named_mmproj(found[0]) if len(found) == 1 else None


def named_mmproj(name: str | os.PathLike[str]) -> Mmproj:
    """Return the projector that a user names: a path, or `owner/repo:FILE.gguf` on the hub."""
    return Mmproj(os.fspath(name), lambda progress: sources.locate(name, progress))
