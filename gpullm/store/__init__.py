"""The models on this machine: gpullm's cache, Ollama's store and Modelfiles, and what any model's name leads to."""

from gpullm.preset import Preset
from gpullm.store.catalogue import at_revision, local_models, pull, read_metadata, remove, resolve, resolve_unquantized
from gpullm.store.local_model import LocalModel
from gpullm.store.mmproj import Mmproj, find_mmproj, mmproj_finder, named_mmproj

__all__ = [
    "LocalModel",
    "Mmproj",
    "Preset",
    "at_revision",
    "find_mmproj",
    "local_models",
    "mmproj_finder",
    "named_mmproj",
    "pull",
    "read_metadata",
    "remove",
    "resolve",
    "resolve_unquantized",
]
