"""The ops of hyper-connections, which read and write several residual streams of `[tokens, streams, size]`."""

from gpullm.graph.ops.views import node
from gpullm.graph.tensor import Tensor


def mix_streams(x: Tensor, gates: Tensor) -> Tensor:
    """Return the mean over the streams of `x * sigmoid(gates)`."""
    tokens, _, size = x.shape
    if gates.shape != x.shape:
        raise ValueError(f"mix_streams: {gates} is not one gate for each value of {x}")
    return node("mix_streams", "F32", (tokens, size), x, gates, like=x)


def add_to_streams(x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    """Add `y` of `[tokens, size]` to each stream, times `2 * sigmoid(gate / streams)` of `[tokens, streams]` gates."""
    if (y.shape, gates.shape) != (x.shape[::2], x.shape[:2]):
        raise ValueError(f"add_to_streams: cannot add {y} to {x} by {gates}")
    return node("add_to_streams", "F32", x.shape, x, y, gates, like=x)
