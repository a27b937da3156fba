"""The part of the memory plan that sizes a GPU's expert cache."""

from collections.abc import Sequence
from typing import NamedTuple

from gpullm.engine.footprint import Footprint
from gpullm.runtime.expert_cache import STREAMING_TOKENS_PER_EXPERT, ExpertCacheSize

_BUFFERED_LAYERS = 2  # the most experts that the upload and staging buffers hold
_ACTIVATIONS_PER_PAIR = 6  # live at once where nothing is fused: the input, gate and up, their biases, and the result
_PAGE_TABLE_RATIO = 512  # a GPU keeps 8 bytes for each 4 KiB page of pinned host memory

# These two are calculated for a CPU that reads 60 GB/s, and have not been timed on a card.
_MISSED_BYTES_PER_UPLOAD = 64 << 20  # a millisecond of the CPU's, so that an upload's host time is a small part of it
_TOKEN_BYTES_PER_ROUND_TRIP = 32 << 20  # a layer whose used experts are smaller takes less time than its round trip
_MAX_MISSED_TOKENS_PER_UPLOAD = 4


class ExpertCachePlan(NamedTuple):
    """A GPU's offloaded layers, and the size of its cache for them."""

    layers: tuple[int, ...]
    size: ExpertCacheSize

    def resized(self, *, slots: int | None = None, streams: bool | None = None) -> "ExpertCachePlan":
        size = self.size._replace(slots=slots or self.size.slots)
        return self._replace(size=size if streams is None else size._replace(streams=streams))

    def nbytes(self, footprint: Footprint) -> int:
        """Return the bytes of its slots, and of its upload and staging buffers."""
        return self.size.nbytes(footprint.expert_count, [footprint.experts[layer] for layer in self.layers])

    def working_bytes(self, footprint: Footprint, batch_tokens: int) -> int:
        """Return what a step that is split between the GPU and the CPU may need on each, beyond a plain one."""
        pairs = batch_tokens * footprint.used_experts
        pairs = min(pairs, STREAMING_TOKENS_PER_EXPERT * footprint.expert_count) if self.size.streams else pairs
        widest = max(max(leaf.shape[1:]) for layer in self.layers for leaf in footprint.expert_matrices[layer])
        return _ACTIVATIONS_PER_PAIR * 4 * pairs * widest


def smallest_cache(footprint: Footprint, layers: Sequence[int], mebibytes: float | None) -> ExpertCachePlan:
    """Return a cache of the size that was asked for, or else with slots for one token. It does not stream."""
    experts, used = footprint.expert_count, footprint.used_experts
    slot_bytes = sum(footprint.experts[layer] for layer in layers) // experts
    slots = min(experts, round(mebibytes * 2**20) // slot_bytes) if mebibytes else used
    if slots < used:
        raise ValueError(
            f"expert_cache must hold one token's experts of each offloaded layer, which take "
            f"{used * slot_bytes / 2**20:,.2f} MiB, and it is {mebibytes:g}; 0 turns it off"
        )
    misses_per_upload = min(
        -(-_MISSED_BYTES_PER_UPLOAD * len(layers) // slot_bytes), _MAX_MISSED_TOKENS_PER_UPLOAD * used
    )
    return ExpertCachePlan(tuple(layers), ExpertCacheSize(slots, used, False, misses_per_upload))


def layers_to_offload(footprint: Footprint, needed: int) -> int:
    """Return the fewest layers whose experts leave the GPU for the sake of its cache, if so many must.

    With twice as many, the cache holds half of their experts. The CPU then has as much work as before if routing is
    uniform, and less the more it is skewed. But each layer adds a round trip, which small experts do not repay.
    """
    token_bytes = max(footprint.experts.values()) * footprint.used_experts // footprint.expert_count
    return 2 * needed + _BUFFERED_LAYERS if token_bytes >= _TOKEN_BYTES_PER_ROUND_TRIP else needed


def page_table_bytes(footprint: Footprint, layers: Sequence[int]) -> int:
    """Return the GPU memory that the driver takes for itself when these layers' experts are pinned."""
    return sum(footprint.experts[layer] for layer in layers) // _PAGE_TABLE_RATIO


def would_stream(footprint: Footprint, batch_tokens: int) -> bool:
    """Return whether a step of so many tokens is large enough for its experts to be streamed."""
    return batch_tokens * footprint.used_experts >= STREAMING_TOKENS_PER_EXPERT * footprint.expert_count
