"""The pass that computes only the wanted rows of a result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.tensor import Tensor
from gpullm.graph.traversal import ordered


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]`, with the selection moved back through every op that treats each token by itself.

    So after the last layer that adds to a cache, a prompt's tokens are computed only if they need logits.
    """
    assert x.length, "only a length tells an axis of tokens from another of the same size"
    if rows.shape[0] == x.shape[0]:
        return stored_rows(x, rows)
    nodes = ordered([x])
    whole = set(ordered(list(_needing_every_row(nodes, x.length))))
    selected: dict[Tensor, Tensor] = {}

    def select(node: Tensor) -> Tensor:
        if node.length is x.length and node not in selected:
            # A norm is computed again, so that a matmul can take it over, and round alike, in steps of every size.
            selected[node] = on_rows(node) if _is_norm(node) else stored_rows(node, rows)
        return selected.get(node, node)

    def on_rows(node: Tensor) -> Tensor:
        shape, inputs = (*rows.shape, *node.shape[1:]), tuple(map(select, node.inputs))
        return replace(node, shape=shape, inputs=inputs, length=rows.length)

    for node in nodes:
        if node not in whole:
            selected[node] = on_rows(node)
    return select(x)


def _is_norm(node: Tensor) -> bool:
    """Return whether a node is an RMS norm, with or without its weight."""
    return (node.inputs[0] if node.op == "mul" else node).op == "rms_norm"


def _needing_every_row(nodes: Sequence[Tensor], length: Tensor) -> Iterator[Tensor]:
    filled: set[Tensor] = set()  # the caches that an earlier attention has read
    for node in nodes:
        if node.definition.is_attention and (keys := node.input("keys")).owner.op == "state":
            is_per_token = keys in filled
            filled.add(keys)
        elif node.op == "gather":
            is_per_token = node.options["batch_axes"] > 0 or node.input("source").op == "constant"
        else:
            is_per_token = node.definition.is_per_token
        if node.length is not length or not is_per_token:
            yield node
