"""Sequence state: a pool of token slots, each sequence's list of them, and the cache that they index."""

from gpullm.memory.annex import Annex, Snapshots, Windows, ladder
from gpullm.memory.batch import Batch, whole_batch
from gpullm.memory.cache import Cache, CacheMoves, CacheRows, Shelf
from gpullm.memory.sequences import Memory
from gpullm.memory.state import VECTOR, Move, SequenceState, Tail
from gpullm.memory.steps import CachedStep, WholeStep

__all__ = [
    "VECTOR",
    "Annex",
    "Batch",
    "Cache",
    "CacheMoves",
    "CacheRows",
    "CachedStep",
    "Memory",
    "Move",
    "SequenceState",
    "Shelf",
    "Snapshots",
    "Tail",
    "WholeStep",
    "Windows",
    "ladder",
    "whole_batch",
]
