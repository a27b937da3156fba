"""The fusion and lowering passes, after which each node of a graph is one kernel of a back end.

`fuse` runs before placement, and `lower` after it, for one back end at a time. Each fusion is a pattern of ops. Where
that does not match, or the back end lacks the fused op, the plain nodes stay.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpullm.backends import Backend, fused
from gpullm.backends.fused import FusedElementwise
from gpullm.backends.multi_output import part
from gpullm.graph import Tensor, count_uses, ordered, rewrite
from gpullm.graph.definitions import FUSED_OPS
from gpullm.graph.ops.rows import repeats_along
from gpullm.graph.ops.views import reshape

Supports = Callable[[Tensor], bool]


def fuse(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Fuse each producer with its only consumer where `FUSED_OPS` has an op for them, and return the new outputs."""
    uses = count_uses(outputs)

    def absorb(node: Tensor, original: Tensor) -> Tensor:
        sole_use = [uses[source] == 1 for source in original.inputs]
        if moved := _residual_into_shared_expert(node, original, uses):
            return moved if supports(moved.input("addend")) else node
        return next(filter(supports, _fusions(node, sole_use)), node)

    return rewrite(outputs, absorb)


def lower(outputs: Sequence[Tensor], backend: Backend) -> list[Tensor]:
    """Fuse and lower ops into the back end's kernels, merge equal nodes, and return the new outputs."""
    outputs = fuse_branches(_merge_equals(outputs), backend.supports)
    outputs = _merge_equals(rewrite(outputs, lambda node, original: backend.lower(node)))
    return fuse_elementwise(backend.fuse(outputs), backend.supports)


def _merge_equals(outputs: Sequence[Tensor]) -> list[Tensor]:
    distinct: dict[Hashable, Tensor] = {}

    def share(node: Tensor, original: Tensor) -> Tensor:
        key = node.op, node.dtype, node.shape, node.view, node.length, node.inputs, *map(repr, node.options.items())
        return distinct.setdefault(key, node)

    return rewrite(outputs, share)


def _fusions(node: Tensor, sole_use: Sequence[bool]) -> Iterator[Tensor]:
    for side, producer in enumerate(node.inputs):
        is_alike = (producer.shape, producer.length) == (node.shape, node.length)
        op = FUSED_OPS.get((producer.op, node.op))
        if op and sole_use[side] and is_alike and (last := _last_input(producer, node.inputs[1 - side])):
            yield replace(producer, op=op, inputs=(*producer.inputs, last))


def _residual_into_shared_expert(node: Tensor, original: Tensor, uses: Mapping[Tensor, int]) -> Tensor | None:
    """Return `x + (experts + shared)` as `experts + (shared + x)`, in which neither sum needs a kernel of its own."""
    for side, mix in enumerate(node.inputs if node.op == "add" else ()):
        if mix.op == "mix_experts_add" and (shared := mix.input("addend")).op == "mul_mat":
            total, x = original.inputs[side], node.inputs[1 - side]
            is_alike = (shared.shape, shared.length) == (node.shape, node.length) and repeats_along(x, shared)
            if is_alike and all(uses[part] == 1 for part in (total, *total.inputs)):
                shared = replace(shared, op="mul_mat_add", inputs=(*shared.inputs, x))
                return replace(mix, inputs=(*mix.inputs[:-1], shared))
    return None


def _last_input(producer: Tensor, other: Tensor) -> Tensor | None:
    """Return `other` as the fused op reads it, or None. Experts take the table that their biases were gathered from."""
    if not producer.definition.is_expert_matmul:
        return other if repeats_along(other, producer) else None
    experts, _, ids = producer.inputs
    if other.op != "gather" or other.options["batch_axes"] or other.input("indexes") is not ids:
        return None
    table = other.input("source")
    return table if (table.dtype, table.shape) == ("F32", experts.shape[:2]) else None


def fuse_branches(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Fuse gated matmuls, matmuls of one input, and RoPE with the KV cache writes.

    Equal nodes must have been merged, since branches are matched by the identity of what they share.
    """
    uses = count_uses(outputs)

    def joined(node: Tensor, original: Tensor) -> Tensor:
        is_sole = [uses[source] == 1 for source in original.inputs]
        if node.definition.is_elementwise and is_sole == [True, True]:
            return _gated(node, supports)
        if node.op == "flash_attn_ext" and all(is_sole[:3]):
            return _with_rope_and_store(node, supports)
        return node

    return _side_by_side(rewrite(outputs, joined), supports)


def fuse_elementwise(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Fuse the element-wise ops and norms that no other kernel took over. Each absorbs those that only it reads."""
    uses = count_uses(outputs)

    def joined(node: Tensor, original: Tensor) -> Tensor:
        if not _is_fusable(node):
            return node
        chain, result = FusedElementwise.of(node), node
        for position in reversed(range(len(node.inputs))):  # so that those still to come keep their positions
            *_, source = _through_reshapes(node.inputs[position])
            if _is_fusable(source) and all(uses[x] == 1 for x in _through_reshapes(original.inputs[position])):
                larger = chain.absorbing(position, FusedElementwise.of(source))
                if larger and supports(whole := larger.node(node.length)):
                    chain, result = larger, reshape(whole, node.shape)
        return result

    return rewrite(outputs, joined)


def _is_fusable(node: Tensor) -> bool:
    is_fusable = node.definition.is_elementwise or node.definition.is_norm or node.op == "formula"
    return is_fusable and all(x.dtype == "F32" for x in (node, *node.inputs))


def _through_reshapes(node: Tensor) -> list[Tensor]:
    return [node, *_through_reshapes(node.inputs[0])] if node.op == "reshape" else [node]


def _gated(node: Tensor, supports: Supports) -> Tensor:
    """Fuse an element-wise op with its two matmuls of one input, as in a gated feed-forward."""
    if any(not side.definition.is_matmul or side.shape != node.shape for side in node.inputs):
        return node
    gate, up = (side.inputs_named("x", "ids") for side in node.inputs)
    is_alike = gate == up and len({side.input("matrix").shape for side in node.inputs}) == 1
    return whole if is_alike and supports(whole := fused.matmuls(node.inputs, node)) else node


def _side_by_side(outputs: Sequence[Tensor], supports: Supports) -> list[Tensor]:
    """Fuse matmuls of one input, such as Q, K and V. All else that they read is constant, so none waits for another."""
    groups: dict[Tensor, list[list[Tensor]]] = defaultdict(list)  # by their input
    for node in ordered(outputs):
        if node.op == "mul_mat" or (node.op == "mul_mat_add" and node.input("addend").op == "constant"):
            others = groups[node.input("x")]
            have_room = (group for group in others if len(group) < fused.MAX_MATMULS)
            if group := next((group for group in have_room if supports(fused.matmuls([*group, node]))), None):
                group.append(node)
            else:
                others.append([node])
    group_of = {node: group for others in groups.values() for group in others if len(group) > 1 for node in group}
    parts: dict[Tensor, Tensor] = {}

    def as_part(node: Tensor, original: Tensor) -> Tensor:
        if original not in parts and (group := group_of.get(original)):
            x = node.input("x")
            members = [replace(one, inputs=(one.input("matrix"), x, *one.inputs_named("addend"))) for one in group]
            whole = fused.matmuls(members)
            parts.update((member, part(whole, at)) for at, member in enumerate(group))
        return parts.get(original, node)

    return rewrite(outputs, as_part)


def _with_rope_and_store(attention: Tensor, supports: Supports) -> Tensor:
    """Fuse the RoPE and the KV cache writes before attention.

    The queries and the new keys must have one rope, and attention alone may read the writes. It then reads the states
    themselves, and runs after the writes because it needs their queries.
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
