"""The part of the memory plan that sizes a GPU's expert cache."""

from collections.abc import Sequence
from typing import NamedTuple

from gpullm.engine.footprint import Footprint
from gpullm.runtime.expert_cache import STREAMING_TOKENS_PER_EXPERT, ExpertCacheSize

_ACTIVATIONS_PER_PAIR = 6  # live at once where nothing is fused: gate and up, their biases, and the CPU's results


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
    return ExpertCachePlan(tuple(layers), ExpertCacheSize(slots, used, streams=False))


def would_stream(footprint: Footprint, batch_tokens: int) -> bool:
    """Return whether a step of so many tokens is large enough for its experts to be streamed."""
    return batch_tokens * footprint.used_experts >= STREAMING_TOKENS_PER_EXPERT * footprint.expert_count
