"""Vision encoders and their projectors, which turn an image into embeddings for a text model."""

import importlib
import pkgutil

from gpullm.errors import UnsupportedError
from gpullm.files import ProjectorFile
from gpullm.models import Model
from gpullm.vision import projectors
from gpullm.vision.layers import Grid, PatchBatch
from gpullm.vision.projector import EMBEDDING_MARK, Layout, Projector

__all__ = ["EMBEDDING_MARK", "Grid", "Layout", "PatchBatch", "Projector", "load_projector"]


def load_projector(file: ProjectorFile, model: Model, max_tokens: int | None = None) -> Projector:
    """Return the projector in an mmproj file, for a text model. `max_tokens` is the user's limit for one image."""
    metadata = file.metadata
    # A file that also has an audio encoder names a type for each.
    kind = metadata.text("clip.vision.projector_type", "") or metadata.text("clip.projector_type")
    if kind not in (known := [module.name for module in pkgutil.iter_modules(projectors.__path__)]):
        raise UnsupportedError(f"unknown projector type {kind!r:.80}; gpullm runs {', '.join(known)}")
    projector: type[Projector] = importlib.import_module(f"{projectors.__name__}.{kind}").PROJECTOR
    return projector(file, model, max_tokens)
