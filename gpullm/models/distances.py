"""Relative positions: a learned bias of attention's scores, by how far the key is from the token."""

import numpy as np

from gpullm.graph import Tensor, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.models.layers import Layer

FARTHEST = 128
"""All distances beyond it share a bucket."""


def distance_bias(layer: Layer, distances: Tensor, *, looks_ahead: bool) -> Tensor:
    """`[tokens, heads, keys]`, from `ForwardBatch.distances(FARTHEST)`."""
    count = layer.settings.integer("attention.relative_buckets_count", minimum=4, maximum=FARTHEST)
    by_distance = layer.table("attn_rel_b.weight", count, layer.heads, index=buckets(count, looks_ahead).tolist())
    return ops.cont(ops.transpose(stored_rows(by_distance, distances)))


def buckets(count: int, looks_ahead: bool) -> np.ndarray:
    """For each distance. Half of a direction's buckets hold one each, and the rest hold ever more."""
    distances, each_way = np.arange(-FARTHEST, FARTHEST + 1), count // 2 if looks_ahead else count
    exact, far = each_way // 2, abs(distances)
    beyond = np.log2(np.maximum(far / exact, 1)) / np.log2(FARTHEST / exact) * (each_way - exact)
    in_direction = np.minimum(np.minimum(far, exact) + beyond.astype(int), each_way - 1)
    return in_direction + each_way * (looks_ahead & (distances > 0))
