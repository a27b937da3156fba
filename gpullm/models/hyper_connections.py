"""Gated hyper-connections, in which the residual is several streams of `[tokens, streams, hidden size]`."""

from collections.abc import Callable

from gpullm.graph import Tensor, ops
from gpullm.graph.ops.streams import add_to_streams, mix_streams
from gpullm.models.layers import join_heads, split_heads
from gpullm.models.scope import Scope

_RANK = "hyper_connection.low_rank"


def stream_norm(x: Tensor, scope: Scope, name: str) -> Tensor:
    """Apply an RMS norm to each stream, with weights of its own."""
    _, streams, size = x.shape
    weights = ops.reshape(scope.table(f"{name}.weight", streams * size), streams, size)
    return ops.rms_norm(x, epsilon=scope.epsilon) * weights


def collapse(x: Tensor, scope: Scope, stem: str) -> Tensor:
    """Return the mean of the normed streams, in which a low-rank MLP of all of them gates each value."""
    normed = stream_norm(x, scope, f"{stem}_norm")
    return _mixed(normed, scope.linear(join_heads(normed), f"{stem}_down", scope.settings.integer(_RANK)), scope, stem)


def connect(x: Tensor, scope: Scope, stem: str, branch: Callable[[Tensor], Tensor]) -> Tensor:
    """Run a branch on what `collapse` gives, and add its result to each stream through a gate."""
    normed = stream_norm(x, scope, f"{stem}_norm")
    outputs = {f"{stem}_down": scope.settings.integer(_RANK), f"{stem}_inject": x.shape[1]}
    narrow, gates = scope.linears(join_heads(normed), f"{stem}_down_inject", outputs)
    return add_to_streams(x, branch(_mixed(normed, narrow, scope, stem)), gates)


def _mixed(normed: Tensor, narrow: Tensor, scope: Scope, stem: str) -> Tensor:
    _, streams, size = normed.shape
    gates = scope.linear(ops.silu(ops.scale(narrow, 1 / streams)), f"{stem}_up", streams * size)
    return mix_streams(normed, split_heads(gates, size))
