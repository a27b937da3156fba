"""A model's memory footprint, layer by layer, read from one trace of it. Nothing is allocated."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from copy import copy
from functools import cached_property
from typing import Literal, NamedTuple

from gpullm.backends import Backend, is_gpu
from gpullm.config import EngineConfig
from gpullm.engine.batch import MAX_OUTPUTS, USUAL_BATCH_TOKENS, BatchKey, Task, is_non_causal
from gpullm.engine.draft_length import WeightReads
from gpullm.engine.graphs import DraftGraph, DraftKey, StepGraph, StepKey
from gpullm.engine.sampler import SamplerTables
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, ordered, rewrite
from gpullm.kv_cache import CacheSpec, KVCache
from gpullm.models import Model
from gpullm.models.weights import extent_of
from gpullm.runtime import working_bytes
from gpullm.runtime.persistent_buffers import persistent_leaves_of

_LONGEST_DEFAULT_CONTEXT = 32768
_LONGEST_DEFAULT_WHOLE_TEXT = 8192  # which is one step, and so needs working memory
_LONGEST_NON_CAUSAL_IMAGE = 1120  # Gemma 4's
_SHORTLIST = 32768  # of Qwen 3.5's 248,320 tokens, these first ones make up 94% of English text and of code
_SHORTLIST_SAVING = 0.12  # the least share of a step's reads that a guess must save, to be worth the misses
_HEAD_DRAFT_STATES, _OTHER_DRAFT_STATES = 4, 8  # a head's drafts are short, and it is loaded unasked

Kind = Literal["dense", "experts", "table"]


class Matrix(NamedTuple):
    """A weight that is repacked when it is uploaded. A table is only ever indexed, and never multiplied."""

    kind: Kind
    size: int
    is_mappable: bool


class Footprint:
    """The bytes of a model's weights, KV cache and activations. Tracing it also checks every tensor of the file.

    Layers are numbered as in `Weights`, and None is for what all of them share.
    """

    def __init__(self, model: Model, config: EngineConfig, backend: Backend) -> None:
        self.blocks, self.vision_bytes = model.layers, model.vision_bytes
        # A step must have room for a non-causal image. By default, every model's fit in the usual step.
        self.longest_uncut = min(config.image_max_tokens or 0, _LONGEST_NON_CAUSAL_IMAGE) * model.has_non_causal_images
        # An encoder's input and its decoder's output are one sequence, and each may have the trained length.
        self.trained_context = model.trained_context * (1 if model.start_token is None else 2)
        self.context = _context(model, self.trained_context, config.context_length)
        cache = KVCache(config.cache_types, {}, row_length=self.context)
        traced_tokens = min(config.batch_tokens or USUAL_BATCH_TOKENS, USUAL_BATCH_TOKENS)
        self.tasks: dict[Task, list[Tensor]] = {}  # the outputs of the largest step of each that has weights of its own
        self._largest: list[Tensor] = []
        self._largest_keys: list[StepKey] = []
        last: Task = "logits" if model.is_causal else "vectors"
        for task in (last,) if model.start_token is None else ("encode", last):
            tokens = max(traced_tokens, self.context if is_non_causal(model, task) else 0)
            # Decode attention needs room for its splits, which prefill attention does not.
            graph = StepGraph(model, cache, StepKey(tokens, min(tokens, MAX_OUTPUTS), BatchKey(task), is_decode=True))
            forward = graph.forward
            self._largest_keys.append(graph.key)
            if task == "logits" and not forward.logits:
                task = "vectors"
            self._largest.append(_result(graph))
            self.tasks[task] = graph.batch.writes or self._largest[-1:]
            if forward.scores:
                self.tasks["scores"] = [forward.scores]
            if _weights([forward.final]) - _weights(self.tasks[task]):  # a projection of the embeddings
                self.tasks["vectors"] = [forward.final]
        self.step_reads, drafts = WeightReads.of(self._largest[-1:]), {}
        if model.head:
            drafts = {model.vocabulary: DraftGraph(model, cache, DraftKey(1, model.vocabulary)).outputs}
            drafts |= self._shortlisted(model, cache, WeightReads.of(drafts[model.vocabulary]))
        self.draft_reads = {size: WeightReads.of(outputs) for size, outputs in drafts.items()}  # by vocabulary
        self.draft_states = _HEAD_DRAFT_STATES if model.head else _OTHER_DRAFT_STATES * bool(config.drafter)
        model.refuse_unused()
        self.vector_size = len(model.dense[-1].bias) if model.dense else forward.final.width
        self.specs = list(cache.groups)
        self.sampler_bytes = SamplerTables(model.vocabulary).nbytes if "logits" in self.tasks else 0
        self.outputs = [
            output for outputs in (*self.tasks.values(), forward.writes, *drafts.values()) for output in outputs
        ]
        self._cache, self._backend = cache, backend
        self._residual_bytes = 4 * model.streams * model.hidden_size  # for a token
        self._model, self._config = model, config
        self._arenas: dict[tuple[Backend, Tensor | StepKey, bool], tuple[int, int]] = {}
        self.count(self.outputs)

    def count(self, outputs: Sequence[Tensor]) -> None:
        """Count the weights and the cache that these need. A rank counts again, for its share of the `outputs`."""
        groups, nodes = self._cache.groups, ordered(outputs)
        self.weights: Counter[int | None] = Counter()  # without the experts
        self.experts: Counter[int | None] = Counter()
        self.slot_bytes: defaultdict[CacheSpec, Counter[int | None]] = defaultdict(Counter)
        self.tables = sum(group.table in nodes for group in groups.values())
        # A draft head's experts stay with the output, as its other weights do.
        self.expert_matmuls = routed = [
            x for x in nodes if x.op == "mul_mat_id" and x.input("matrix").layer != self.blocks
        ]
        self.expert_count = max((node.input("matrix").shape[0] for node in routed), default=0)  # of a layer
        self.used_experts = max((node.input("ids").width for node in routed), default=0)  # by a token, in a layer
        self.expert_matrices: defaultdict[int | None, list[Tensor]] = defaultdict(list)
        for leaf in (stacks := dict.fromkeys(node.input("matrix") for node in routed)):
            self.expert_matrices[leaf.layer].append(leaf)
        multiplied = {node.inputs[0] for node in nodes if node.definition.is_matmul}
        repacked = {node.input(node.definition.repacked) for node in nodes if node.definition.repacked}
        self.matrices: dict[Tensor, Matrix] = {}
        specs = {name: spec for spec, group in groups.items() for name in group.tensors}
        for leaf, buffer_type in persistent_leaves_of(nodes, self._backend):
            if leaf.op == "constant":
                (self.experts if leaf in stacks else self.weights)[leaf.layer] += buffer_type.size(leaf)
                if leaf in repacked and leaf.layer is not None:
                    kind: Kind = "experts" if leaf in stacks else "dense" if leaf in multiplied else "table"
                    is_mappable = bool(self._backend.matrix_buffer_type.pieces and extent_of(leaf))
                    self.matrices[leaf] = Matrix(kind, self._backend.matrix_buffer_type.size(leaf), is_mappable)
            elif leaf.name in specs:
                self.slot_bytes[specs[leaf.name]][leaf.layer] += buffer_type.size(leaf)

    @property
    def on_demand(self) -> dict[Tensor, int]:
        """The sizes of the tables that only the CPU reads, from the mapped file, whatever the options say."""
        return {leaf: matrix.size for leaf, matrix in self.matrices.items() if leaf.options.get("is_on_demand")}

    @cached_property
    def without_head(self) -> "Footprint":
        """The footprint that the model would have with no draft head."""
        plain = copy(self._model)
        plain.head = None
        return Footprint(plain, self._config, self._backend)

    def working(self, backend: Backend, batch_tokens: int, *, has_output: bool, has_experts: bool) -> int:
        """Return the bytes of the sampler's tables and of the arena for the largest step.

        The arena has room for the residual stream to arrive from another device, and to leave.
        Log-probabilities take as much room again as the logits, and on a GPU sampling takes an eighth more than that.
        Beyond the traced step, all but the logits grow with the tokens. A GPU may choose other kernels there, so its
        step is traced too.
        """
        lacks_experts = bool(self.experts) and not has_experts
        logit_bytes = has_output * sum(x.nbytes for x in self.tasks.get("logits", ()))
        head_bytes = logit_bytes + is_gpu(backend) * logit_bytes * 9 // 8
        arenas = []
        for output, key in zip(self._largest, self._largest_keys, strict=True):
            sizes = self._arena(backend, output, lacks_experts)
            arenas.append(sizes[has_output] + math.ceil(sizes[False] * max(0, batch_tokens / key.tokens - 1)))
            if is_gpu(backend) and batch_tokens > key.tokens:
                prefill = key._replace(tokens=batch_tokens, is_decode=False)
                arenas.append(self._arena(backend, prefill, lacks_experts)[has_output])
        residuals = 2 + 4 * bool(self.draft_reads)  # a draft head joins the embeddings with the hidden states
        return (
            max(arenas) + residuals * batch_tokens * self._residual_bytes + head_bytes + has_output * self.sampler_bytes
        )

    def _shortlisted(self, model: Model, cache: KVCache, whole: WeightReads) -> dict[int, list[Tensor]]:
        """Return the draft graph that scores only the commonest tokens, if the LM head is large enough to need it."""
        if model.vocabulary <= _SHORTLIST:
            return {}
        outputs = DraftGraph(model, cache, DraftKey(1, _SHORTLIST)).outputs
        saving = (whole.total - WeightReads.of(outputs).total) / self.step_reads.total
        return {_SHORTLIST: outputs} if saving >= _SHORTLIST_SAVING else {}

    def _arena(self, backend: Backend, step: Tensor | StepKey, lacks_experts: bool) -> tuple[int, int]:
        """Return `working_bytes` for a step, given as its output or as the key to trace."""
        if (key := (backend, step, lacks_experts)) not in self._arenas:
            output = _result(StepGraph(self._model, self._cache, step)) if isinstance(step, StepKey) else step
            (output,) = rewrite([output], _without_experts) if lacks_experts else [output]
            self._arenas[key] = working_bytes(output, backend)
        return self._arenas[key]


def abilities(tasks: Container[Task]) -> frozenset[str]:
    """Return what callers can do with a model that has these tasks."""
    able = {"generate": "logits" in tasks, "embed": True, "rerank": "scores" in tasks}
    return frozenset(name for name, is_able in able.items() if is_able)


def _result(graph: StepGraph) -> Tensor:
    forward = graph.forward
    return forward.logits if forward.logits and graph.key.batch.task == "logits" else forward.final


def _weights(outputs: list[Tensor]) -> set[Tensor]:
    return {node for node in ordered(outputs) if node.op == "constant" and node.layer is not None}


def _context(model: Model, trained: int, wanted: int | None) -> int:
    """Return the longest context that the plan may give."""
    longest = model.longest_context
    if wanted and longest and wanted > longest:
        raise UnsupportedError(f"context_length is {wanted}, but the model has learned only {longest} positions")
    usual = _LONGEST_DEFAULT_CONTEXT if model.is_causal and model.start_token is None else _LONGEST_DEFAULT_WHOLE_TEXT
    return wanted or min(trained, usual, longest or usual)


def _without_experts(node: Tensor, original: Tensor) -> Tensor:
    """Replace what the CPU does for a GPU, of which only what goes there and comes back takes room on the GPU."""
    if node.op != "mul_mat_id" and (node.is_alias or any(x.op != "elsewhere" for x in node.inputs)):
        return node
    sent = (source for x in node.inputs for source in (x.inputs if x.op == "elsewhere" else [x]))
    return Tensor("elsewhere", node.dtype, node.shape, tuple(sent), {"instead_of": id(original)}, node.length)
