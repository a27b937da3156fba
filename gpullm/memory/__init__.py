"""Sequence state: a pool of token slots, each sequence's list of them, and the cache that they index."""

from gpullm.memory.batch import Batch, Tail, make_batch
from gpullm.memory.cache import CachedStep, CacheMoves, KeyValueCache
from gpullm.memory.sequences import VECTOR, Memory, Move, SequenceState

__all__ = [
    "VECTOR",
    "Batch",
    "CacheMoves",
    "CachedStep",
    "KeyValueCache",
    "Memory",
    "Move",
    "SequenceState",
    "Tail",
    "make_batch",
]
