"""T5's relative position bias: a learned bias on attention scores, by the distance from query to key."""

import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.models.layers import Layer

MAX_DISTANCE = 128
"""All distances beyond it share a bucket."""


def relative_position_bias(layer: Layer, distances: Tensor, *, bidirectional: bool) -> Tensor:
    """Return a layer's bias, `[tokens, heads, keys]`. `distances` is `ForwardBatch.distances(MAX_DISTANCE)`."""
    count = layer.settings.integer("attention.relative_buckets_count", minimum=4, maximum=MAX_DISTANCE)
    by_distance = layer.table("attn_rel_b.weight", count, layer.heads, index=buckets(count, bidirectional).tolist())
    return ops.cont(ops.transpose(stored_rows(by_distance, distances)))


def suited(bias: Tensor | None, layer: Layer) -> Tensor | None:
    """Return a bias for a layer to attend with. Its keys count from a sequence's start, which a window's do not."""
    if bias and layer.window:
        raise UnsupportedError("a layer with T5's bias by distance cannot have a sliding window")
    return bias


def buckets(count: int, bidirectional: bool) -> np.ndarray:
    """Return the bucket of each distance from `-MAX_DISTANCE` to `MAX_DISTANCE`.

    Half of a direction's buckets hold one distance each, and the rest are spaced logarithmically.
    """
    distances, each_way = np.arange(-MAX_DISTANCE, MAX_DISTANCE + 1), count // 2 if bidirectional else count
    exact, far = each_way // 2, abs(distances)
    beyond = np.log2(np.maximum(far / exact, 1)) / np.log2(MAX_DISTANCE / exact) * (each_way - exact)
    in_direction = np.minimum(np.minimum(far, exact) + beyond.astype(int), each_way - 1)
    return in_direction + each_way * (bidirectional & (distances > 0))
