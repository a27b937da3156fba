"""Computing only the rows of a result that are wanted."""

from dataclasses import replace

from gpullm.graph.ops.elementwise import ELEMENTWISE
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.tensor import Tensor
from gpullm.graph.traversal import ordered

_ROW_BY_ROW = {
    *ELEMENTWISE,
    "norm",
    "rms_norm",
    "l2_norm",
    "soft_max",
    "sort",
    "mul_mat",
    "mul_mat_id",
    "mix_experts",
    "reshape",
    "view",
}


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, with the selection moved back through every op that treats each token by itself.

    So after the last attention, a prompt's tokens are computed only if they need logits.
    """
    assert x.length, "only a length tells an axis of tokens from another of the same size"
    if rows.shape[0] == x.shape[0]:
        return stored_rows(x, rows)
    nodes = ordered([x])
    whole = set(ordered([node for node in nodes if not _is_row_by_row(node, x.length)]))
    selected: dict[Tensor, Tensor] = {}

    def select(node: Tensor) -> Tensor:
        if node.length is x.length and node not in selected:
            if node in whole:
                selected[node] = stored_rows(node, rows)
            else:
                shape, inputs = (*rows.shape, *node.shape[1:]), tuple(map(select, node.inputs))
                selected[node] = replace(node, shape=shape, inputs=inputs, length=rows.length)
        return selected.get(node, node)

    return select(x)


def _is_row_by_row(node: Tensor, length: Tensor) -> bool:
    mixes_no_tokens = node.op == "gather" and (node.options["batch_axes"] > 0 or node.inputs[0].op == "constant")
    return node.length is length and (node.op in _ROW_BY_ROW or mixes_no_tokens)
