"""From a model's graph to one in which each node is a kernel of the back end."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from gpullm.backends import Backend
from gpullm.graph import Tensor, ordered, rewrite

# A consumer, and the producer that absorbs it. The fused op takes the consumer's other operand as a last input.
_FUSIONS = {("mul", "rms_norm"): "rms_norm_mul", ("add", "mul_mat"): "mul_mat_add"}


def to_kernels(outputs: Sequence[Tensor], backend: Backend) -> list[Tensor]:
    """Fuse, lower, and compute only once what lowering made twice. Gives the new outputs."""
    uses = Counter([*outputs, *(source for node in ordered(outputs) for source in node.inputs)])

    def fuse(node: Tensor, original: Tensor) -> Tensor:
        sole_use = [uses[source] == 1 for source in original.inputs]
        return next(filter(backend.supports, _fusions(node, sole_use)), node)

    distinct: dict[Hashable, Tensor] = {}

    def share(node: Tensor, original: Tensor) -> Tensor:
        return distinct.setdefault((node.op, node.dtype, node.shape, node.inputs, *node.options.items()), node)

    return rewrite(rewrite(rewrite(outputs, fuse), lambda node, original: backend.lower(node)), share)


def _fusions(node: Tensor, sole_use: Sequence[bool]) -> Iterator[Tensor]:
    for side, producer in enumerate(node.inputs):
        fused = _FUSIONS.get((node.op, producer.op))
        if fused and sole_use[side] and producer.shape == node.shape:
            yield replace(producer, op=fused, inputs=(*producer.inputs, node.inputs[1 - side]))
