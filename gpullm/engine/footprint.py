"""What a model needs of memory, layer by layer, read from one trace of it. Nothing is allocated."""

from collections import Counter

from gpullm.backends import Backend, is_gpu
from gpullm.graph import Tensor, ordered, rewrite
from gpullm.memory import CachedStep, KeyValueCache
from gpullm.models import Model
from gpullm.runtime import working_bytes
from gpullm.runtime.residents import residents_of

BUCKETS = (1, 4, 16, 64, 512)
"""The capacities that Programs are planned for. Unused capacity is not computed, so they only choose kernels."""

MOST_OUTPUTS = 128
"""The tokens that get logits in one step. With a large vocabulary, those are most of a device's working memory."""


class Footprint:
    """Tracing also checks every tensor of the file. Layers are numbered as in `Weights`, and None is for all."""

    def __init__(self, model: Model, cache_type: str, backend: Backend) -> None:
        self.blocks = model.layers
        self.trained_context = model.trained_context
        self.weights: Counter[int | None] = Counter()  # without the experts
        self.experts: Counter[int | None] = Counter()
        self.cache_per_token: Counter[int | None] = Counter()
        step = CachedStep(KeyValueCache(cache_type, 1, 1), BUCKETS[-1], MOST_OUTPUTS)
        forward = model.forward(step)  # type: ignore[arg-type]
        model.refuse_unused()
        self.largest_step: Tensor = forward.logits or forward.final
        nodes = ordered([self.largest_step])
        stacks = {node.inputs[0] for node in nodes if node.op == "mul_mat_id"}
        for leaf, buffer_type in residents_of(nodes, backend):
            tally = self.cache_per_token if leaf.op == "state" else self.experts if leaf in stacks else self.weights
            tally[leaf.layer] += buffer_type.size(leaf)
        self._residual_bytes = 4 * BUCKETS[-1] * model.width
        self._working: dict[tuple[type, bool], tuple[int, int]] = {}

    def working(self, backend: Backend, *, has_output: bool, has_experts: bool) -> int:
        """The arena for the largest step, with room for the residual stream to arrive from another device and leave.

        Log-probabilities take as much room again as the logits, and on a GPU so does picking tokens.
        """
        lacks_experts = bool(self.experts) and not has_experts
        if (key := (type(backend), lacks_experts)) not in self._working:
            (graph,) = rewrite([self.largest_step], _without_experts) if lacks_experts else [self.largest_step]
            self._working[key] = working_bytes(graph, backend)
        readout_bytes = has_output * (1 + is_gpu(backend)) * self.largest_step.nbytes
        return self._working[key][has_output] + 2 * self._residual_bytes + readout_bytes


def _without_experts(node: Tensor, original: Tensor) -> Tensor:
    """Of what the CPU does for a GPU, only what goes there and what comes back takes room on the GPU."""
    if node.op != "mul_mat_id" and (node.is_alias or any(x.op != "elsewhere" for x in node.inputs)):
        return node
    sent = (source for x in node.inputs for source in (x.inputs if x.op == "elsewhere" else [x]))
    return Tensor("elsewhere", node.dtype, node.shape, tuple(sent), {"instead_of": id(original)}, node.length)
