"""From a model's graph to one in which each node is a kernel of a back end."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from gpullm.backends import Backend
from gpullm.graph import Tensor, rewrite
from gpullm.graph.ops.rows import repeats_along
from gpullm.runtime.wide_fusion import count_uses, fuse_branches

# A consumer, and the producer that absorbs it. The fused op takes the consumer's other operand as a last input.
_FUSIONS = {("mul", "rms_norm"): "rms_norm_mul", ("add", "mul_mat"): "mul_mat_add"}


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
    return _merge_equals(rewrite(outputs, lambda node, original: backend.lower(node)))


def _merge_equals(outputs: Sequence[Tensor]) -> list[Tensor]:
    distinct: dict[Hashable, Tensor] = {}

    def share(node: Tensor, original: Tensor) -> Tensor:
        key = node.op, node.dtype, node.shape, node.view, node.inputs, *map(repr, node.options.items())
        return distinct.setdefault(key, node)

    return rewrite(outputs, share)


def _fusions(node: Tensor, sole_use: Sequence[bool]) -> Iterator[Tensor]:
    for side, producer in enumerate(node.inputs):
        fused = _FUSIONS.get((node.op, producer.op))
        is_alike = (producer.shape, producer.length) == (node.shape, node.length)
        if fused and sole_use[side] and is_alike and repeats_along(other := node.inputs[1 - side], node):
            yield replace(producer, op=fused, inputs=(*producer.inputs, other))
