"""Sequence state: a pool of token slots, each sequence's list of them, and the cache that they index."""

from gpullm.memory.cache import CachedStep, KeyValueCache
from gpullm.memory.sequences import Append, Batch, Memory, SequenceState

__all__ = ["Append", "Batch", "CachedStep", "KeyValueCache", "Memory", "SequenceState"]
