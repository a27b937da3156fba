"""Computing only the rows of a result that are wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpullm.graph.ops.elementwise import ELEMENTWISE
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.tensor import Tensor
from gpullm.graph.traversal import ordered

_NORMS = ("norm", "rms_norm", "l2_norm", "soft_max")
_ROW_BY_ROW = {*ELEMENTWISE, *_NORMS, "sort", "rope", "mul_mat", "mul_mat_id", "mix_experts", "reshape", "view"}


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, with the selection moved back through every op that treats each token by itself.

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
            selected[node] = stored_rows(node, rows)
        return selected.get(node, node)

    for node in nodes:
        if node not in whole:
            shape, inputs = (*rows.shape, *node.shape[1:]), tuple(map(select, node.inputs))
            selected[node] = replace(node, shape=shape, inputs=inputs, length=rows.length)
    return select(x)


def _needing_every_row(nodes: Sequence[Tensor], length: Tensor) -> Iterator[Tensor]:
    filled: set[Tensor] = set()  # the caches that an earlier attention has read
    for node in nodes:
        if node.op == "flash_attn_ext" and node.inputs[1].owner.op == "state":
            is_row_by_row = node.inputs[1] in filled
            filled.add(node.inputs[1])
        elif node.op == "gather":
            is_row_by_row = node.options["batch_axes"] > 0 or node.inputs[0].op == "constant"
        else:
            is_row_by_row = node.op in _ROW_BY_ROW
        if node.length is not length or not is_row_by_row:
            yield node
