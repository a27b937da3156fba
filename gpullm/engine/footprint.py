"""What a model needs of memory, layer by layer, read from one trace of it. Nothing is allocated."""

from collections import Counter
from collections.abc import Sequence

from gpullm.backends import Backend, is_gpu
from gpullm.engine.graphs import BUCKETS, MAX_OUTPUTS, Bucket, build, is_whole
from gpullm.engine.wishes import Wishes
from gpullm.engine.work import Task, Variant
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, ordered, rewrite
from gpullm.memory import Cache, Snapshots, Windows
from gpullm.models import Model
from gpullm.runtime import working_bytes
from gpullm.runtime.residents import residents_of

_LONGEST_DEFAULT_CONTEXT = 32768
_LONGEST_DEFAULT_WHOLE_TEXT = 8192  # which is one step, and so needs working memory


class Footprint:
    """Tracing also checks every tensor of the file. Layers are numbered as in `Weights`, and None is for all."""

    def __init__(self, model: Model, wishes: Wishes, backend: Backend) -> None:
        self.blocks = model.layers
        # An encoder's input and its decoder's output are one sequence, and each may have the trained length.
        self.trained_context = model.trained_context * (1 if model.start_token is None else 2)
        self.context = _context(model, self.trained_context, wishes.context_length)
        cache = Cache(wishes.cache_type, 1, row_length=self.context)
        self.tasks: dict[Task, list[Tensor]] = {}  # the outputs of the largest step of each that has weights of its own
        self._largest: list[Tensor] = []
        last: Task = "logits" if model.is_causal else "vectors"
        for task in (last,) if model.start_token is None else ("source", last):
            tokens = max(BUCKETS[-1], self.context if is_whole(model, task) else 0)
            # Decode attention needs room for its splits, which prefill attention does not.
            step, forward = build(model, cache, Bucket(tokens, MAX_OUTPUTS, Variant(task=task), is_scattered=True))
            if task == "logits" and not forward.logits:
                task = "vectors"
            self._largest.append(forward.logits if forward.logits and task == "logits" else forward.final)
            self.tasks[task] = step.writes or self._largest[-1:]
            if forward.scores:
                self.tasks["scores"] = [forward.scores]
            if _weights([forward.final]) - _weights(self.tasks[task]):  # a projection of the embeddings
                self.tasks["vectors"] = [forward.final]
        model.refuse_unused()
        self.vector_width = forward.final.width
        self.window, self.is_recurrent = cache.window, cache.is_recurrent
        self.outputs = [output for outputs in self.tasks.values() for output in outputs]
        self._cache, self._backend, self._residual_bytes = cache, backend, 4 * BUCKETS[-1] * model.width
        self._working: dict[tuple[type, bool], list[tuple[int, int]]] = {}
        self.count(self.outputs)

    def count(self, outputs: Sequence[Tensor]) -> None:
        """The weights and the cache that these need. A rank counts again, for its share of the `outputs`."""
        cache, nodes = self._cache, ordered(outputs)
        self.weights: Counter[int | None] = Counter()  # without the experts
        self.experts: Counter[int | None] = Counter()
        self.cache_per_token: Counter[int | None] = Counter()
        self.annex_per_slot: Counter[int | None] = Counter()
        self.tables = sum(shelf.table in nodes for shelf in (cache.tokens, cache.annex))
        stacks = {node.inputs[0] for node in nodes if node.op == "mul_mat_id"}
        for leaf, buffer_type in residents_of(nodes, self._backend):
            if leaf.op == "constant":
                (self.experts if leaf in stacks else self.weights)[leaf.layer] += buffer_type.size(leaf)
            elif leaf not in (cache.tokens.table, cache.annex.table):
                tally = self.annex_per_slot if leaf.name in cache.annex.tensors else self.cache_per_token
                tally[leaf.layer] += buffer_type.size(leaf)

    def annex_slots(self, sequences: int, tokens: int) -> int:
        """Beside a cache of so many tokens. It never has a use for more slots than that."""
        if self.window:
            return min(tokens, Windows.size_for(min(self.window, self.context), sequences, BUCKETS[-1]))
        return min(tokens, Snapshots.size_for(sequences)) if self.is_recurrent else 0

    def working(self, backend: Backend, *, has_output: bool, has_experts: bool) -> int:
        """The arena for the largest step, with room for the residual stream to arrive from another device and leave.

        Log-probabilities take as much room again as the logits, and on a GPU so does picking tokens.
        """
        lacks_experts = bool(self.experts) and not has_experts
        if (key := (type(backend), lacks_experts)) not in self._working:
            graphs = rewrite(self._largest, _without_experts) if lacks_experts else self._largest
            self._working[key] = [working_bytes(graph, backend) for graph in graphs]
        readout_bytes = has_output * (1 + is_gpu(backend)) * sum(x.nbytes for x in self.tasks.get("logits", ()))
        return max(sizes[has_output] for sizes in self._working[key]) + 2 * self._residual_bytes + readout_bytes


def _weights(outputs: list[Tensor]) -> set[Tensor]:
    return {node for node in ordered(outputs) if node.op == "constant" and node.layer is not None}


def _context(model: Model, trained: int, wanted: int | None) -> int:
    """The longest that the plan may give."""
    longest = model.longest_context
    if wanted and longest and wanted > longest:
        raise UnsupportedError(f"context_length is {wanted}, but the model has learned only {longest} positions")
    usual = _LONGEST_DEFAULT_CONTEXT if model.is_causal and model.start_token is None else _LONGEST_DEFAULT_WHOLE_TEXT
    return wanted or min(trained, usual, longest or usual)


def _without_experts(node: Tensor, original: Tensor) -> Tensor:
    """Of what the CPU does for a GPU, only what goes there and what comes back takes room on the GPU."""
    if node.op != "mul_mat_id" and (node.is_alias or any(x.op != "elsewhere" for x in node.inputs)):
        return node
    sent = (source for x in node.inputs for source in (x.inputs if x.op == "elsewhere" else [x]))
    return Tensor("elsewhere", node.dtype, node.shape, tuple(sent), {"instead_of": id(original)}, node.length)
