"""Fusions that span several branches or a chain of a graph. They are found after placement, for one back end at a time.

Each is a pattern of ops, and where it does not match, or the back end lacks the fused op, the plain nodes stay.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpullm.backends import fused
from gpullm.backends.bundles import part
from gpullm.backends.formulas import Formula
from gpullm.graph import Tensor, ordered, rewrite
from gpullm.graph.ops.views import reshape

Supports = Callable[[Tensor], bool]


def count_uses(outputs: Sequence[Tensor]) -> Counter[Tensor]:
    return Counter([*outputs, *(source for node in ordered(outputs) for source in node.inputs)])


def fuse_branches(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Equal nodes must have been merged, since branches are matched by the identity of what they share."""
    uses = count_uses(outputs)

    def joined(node: Tensor, original: Tensor) -> Tensor:
        is_sole = [uses[source] == 1 for source in original.inputs]
        if node.definition.is_elementwise and is_sole == [True, True]:
            return _gated(node, supports)
        if node.op == "flash_attn_ext" and all(is_sole[:3]):
            return _with_rope_and_store(node, supports)
        return node

    return _side_by_side(rewrite(outputs, joined), supports)


def fuse_formulas(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Of the element-wise ops and norms that no other kernel took over, each absorbs those that only it reads."""
    uses = count_uses(outputs)

    def joined(node: Tensor, original: Tensor) -> Tensor:
        if not _is_formula(node):
            return node
        formula, result = Formula.of(node), node
        for position in reversed(range(len(node.inputs))):  # so that those still to come keep their positions
            *_, source = _through_reshapes(node.inputs[position])
            if _is_formula(source) and all(uses[x] == 1 for x in _through_reshapes(original.inputs[position])):
                larger = formula.absorbing(position, Formula.of(source))
                if larger and supports(whole := larger.node(node.length)):
                    formula, result = larger, reshape(whole, node.shape)
        return result

    return rewrite(outputs, joined)


def _is_formula(node: Tensor) -> bool:
    is_fusable = node.definition.is_elementwise or node.definition.is_norm or node.op == "formula"
    return is_fusable and all(x.dtype == "F32" for x in (node, *node.inputs))


def _through_reshapes(node: Tensor) -> list[Tensor]:
    return [node, *_through_reshapes(node.inputs[0])] if node.op == "reshape" else [node]


def _gated(node: Tensor, supports: Supports) -> Tensor:
    """An element-wise op of two products of one input, as in a gated feed-forward."""
    if any(not side.definition.is_matmul or side.shape != node.shape for side in node.inputs):
        return node
    gate, up = (side.inputs_named("x", "ids") for side in node.inputs)
    is_alike = gate == up and len({side.input("matrix").shape for side in node.inputs}) == 1
    return whole if is_alike and supports(whole := fused.products(node.inputs, node)) else node


def _side_by_side(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Products of one input, as Q, K and V are. All else that they read is constant, so none can wait for another."""
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in ordered(outputs):
        if node.op == "mul_mat" or (node.op == "mul_mat_add" and node.input("addend").op == "constant"):
            readers[node.input("x")].append(node)
    most = fused.MAX_PRODUCTS
    groups = [nodes[start : start + most] for nodes in readers.values() for start in range(0, len(nodes), most)]
    group_of = {node: group for group in groups if len(group) > 1 and supports(fused.products(group)) for node in group}
    parts: dict[Tensor, Tensor] = {}

    def as_part(node: Tensor, original: Tensor) -> Tensor:
        if original not in parts and (group := group_of.get(original)):
            x = node.input("x")
            members = [replace(one, inputs=(one.input("matrix"), x, *one.inputs_named("addend"))) for one in group]
            whole = fused.products(members)
            parts.update((member, part(whole, at)) for at, member in enumerate(group))
        return parts.get(original, node)

    return rewrite(outputs, as_part)


def _with_rope_and_store(attention: Tensor, supports: Supports) -> Tensor:
    """Attention whose queries and new keys have one rope, and which alone reads the writes to its cache.

    It then reads the states themselves, and runs after the writes because it needs their queries.
    """
    q, *writes = attention.inputs_named("q", "keys", "values")
    if q.op != "rope" or any(write.op != "set_rows" or write.input("target").op != "state" for write in writes):
        return attention
    (keys, k, slots), (values, v, value_slots) = (write.inputs for write in writes)
    k, v = (rows.input("x") if rows.op == "encode" else rows for rows in (k, v))
    has_one_rope = (k.op, k.inputs[1:], k.options) == (q.op, q.inputs[1:], q.options)
    has_one_row_each = slots is value_slots and slots.shape == q.shape[:1] and slots.length is q.length
    if not (has_one_rope and has_one_row_each and v.dtype == "F32"):
        return attention
    turned = fused.rope_and_store(q, k, v, keys, values, slots)
    return replace(attention, inputs=(turned, keys, values, *attention.inputs[3:])) if supports(turned) else attention
