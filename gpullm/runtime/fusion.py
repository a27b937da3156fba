"""From a model's graph to one in which each node is a kernel of a back end."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from gpullm.backends import Backend
from gpullm.graph import Tensor, rewrite
from gpullm.graph.definitions import FUSED_OPS
from gpullm.graph.ops.rows import repeats_along
from gpullm.runtime.wide_fusion import count_uses, fuse_branches, fuse_formulas


def fuse(outputs: Sequence[Tensor], is_supported: Callable[[Tensor], bool]) -> list[Tensor]:
    """Gives the new outputs."""
    uses = count_uses(outputs)

    def fused(node: Tensor, original: Tensor) -> Tensor:
        sole_use = [uses[source] == 1 for source in original.inputs]
        return next(filter(is_supported, _fusions(node, sole_use)), node)

    return rewrite(outputs, fused)


def lower(outputs: Sequence[Tensor], backend: Backend) -> list[Tensor]:
    """Join and cut ops into the back end's kernels, and compute nothing twice. Gives the new outputs."""
    outputs = fuse_branches(_merge_equals(outputs), backend.supports)
    outputs = _merge_equals(rewrite(outputs, lambda node, original: backend.lower(node)))
    return fuse_formulas(outputs, backend.supports)


def _merge_equals(outputs: Sequence[Tensor]) -> list[Tensor]:
    distinct: dict[Hashable, Tensor] = {}

    def share(node: Tensor, original: Tensor) -> Tensor:
        key = node.op, node.dtype, node.shape, node.view, node.inputs, *map(repr, node.options.items())
        return distinct.setdefault(key, node)

    return rewrite(outputs, share)


def _fusions(node: Tensor, sole_use: Sequence[bool]) -> Iterator[Tensor]:
    for side, producer in enumerate(node.inputs):
        is_alike = (producer.shape, producer.length) == (node.shape, node.length)
        op = FUSED_OPS.get((producer.op, node.op))
        if op and sole_use[side] and is_alike and (last := _last_input(producer, node.inputs[1 - side])):
            yield replace(producer, op=op, inputs=(*producer.inputs, last))


def _last_input(producer: Tensor, other: Tensor) -> Tensor | None:
    """`other` as the fused op reads it, if it can. Experts take the table that their biases were gathered from."""
    if not producer.definition.is_expert_matmul:
        return other if repeats_along(other, producer) else None
    experts, _, ids = producer.inputs
    if other.op != "gather" or other.options["batch_axes"] or other.input("indexes") is not ids:
        return None
    table = other.input("source")
    return table if (table.dtype, table.shape) == ("F32", experts.shape[:2]) else None
