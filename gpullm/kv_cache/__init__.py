"""The KV cache: its pool of token slots, the prefix cache, the cache groups, and the tensors that they index."""

from gpullm.kv_cache.forward_batch import CausalBatch, EncoderBatch
from gpullm.kv_cache.groups import checkpoint_lengths, group_size
from gpullm.kv_cache.manager import KVCacheManager
from gpullm.kv_cache.metadata import BatchMetadata, encoder_metadata
from gpullm.kv_cache.sequence import PENDING, VECTOR, Move, ScheduledChunk, SequenceState
from gpullm.kv_cache.spec import FULL, RECURRENT, CacheSpec, CacheTypes, chunked, sliding_window
from gpullm.kv_cache.storage import CacheMoves, CacheRows, KVCache

__all__ = [
    "FULL",
    "PENDING",
    "RECURRENT",
    "VECTOR",
    "BatchMetadata",
    "CacheMoves",
    "CacheRows",
    "CacheSpec",
    "CacheTypes",
    "CausalBatch",
    "EncoderBatch",
    "KVCache",
    "KVCacheManager",
    "Move",
    "ScheduledChunk",
    "SequenceState",
    "checkpoint_lengths",
    "chunked",
    "encoder_metadata",
    "group_size",
    "sliding_window",
]
