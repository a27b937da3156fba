"""The functions that walk and rewrite graphs."""

from collections import Counter
from collections.abc import Callable, Sequence

from gpullm.graph.tensor import Tensor


def ordered(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return every node that the outputs need, by distance from the leaves, so independent nodes are neighbours."""
    depths: dict[Tensor, int] = {}
    pending = list(reversed(outputs))  # a model is deeper than Python's stack
    while pending:
        node, depth = pending[-1], 0
        for source in node.inputs:
            if (known := depths.get(source)) is None:
                pending.append(source)
                break
            if known >= depth:
                depth = known + 1
        else:
            if node.length is None or node.length in depths:
                depths[pending.pop()] = depth
            else:
                pending.append(node.length)
    return sorted(depths, key=depths.__getitem__)


def rewrite(outputs: Sequence[Tensor], rule: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """Rebuild a graph from the leaves up, and return its new outputs. Leaves keep their identity.

    `rule` gets a node on its new inputs, then the original, and returns what stands for it.
    """
    replacements: dict[Tensor, Tensor] = {}
    for node in ordered(outputs):
        inputs = tuple(map(replacements.__getitem__, node.inputs))
        replacements[node] = rule(node.with_inputs(inputs), node) if inputs else node
    return [replacements[output] for output in outputs]


def count_uses(outputs: Sequence[Tensor]) -> Counter[Tensor]:
    """Return how often each node is read. Being an output counts too."""
    return Counter([*outputs, *(source for node in ordered(outputs) for source in node.inputs)])
