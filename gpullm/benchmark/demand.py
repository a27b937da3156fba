"""Counts the minimum memory traffic and arithmetic of a step, on the model's graph.

That is the graph before any back end has seen it, so padding, repacking and repeated reads all count against a kernel.
Activations are left out, as is all arithmetic but matmuls and attention.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from gpullm.benchmark.workloads import WorkloadStep
from gpullm.engine.batch import MAX_OUTPUTS
from gpullm.engine.model_runner import ModelRunner
from gpullm.graph import Tensor, ops, ordered
from gpullm.graph.ops.sparse import Sparsity
from gpullm.kv_cache import RECURRENT, CausalBatch, ScheduledChunk, SequenceState
from gpullm.models import EMBEDDING
from gpullm.quant import FORMATS
from gpullm.runtime import Program

Demand = Counter[tuple[str, str]]
"""Amounts by device and resource. The resources are the fields of `Ceilings`."""


class DemandCounter:
    """Counts the bytes and operations that a model's steps need. Only the engine's thread may use it."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._graph = CausalBatch(runner.cache, runner.batch_tokens, min(runner.batch_tokens, MAX_OUTPUTS))
        forward = runner.model.forward(self._graph)
        self._nodes = [node for node in ordered([forward.logits or forward.final]) if node.is_computed]
        self._stacks = {node.inputs[0] for node in self._nodes if node.op == "mul_mat_id"}
        self._routes = list(dict.fromkeys(node.inputs[2] for node in self._nodes if node.op == "mul_mat_id"))
        self._router: Program | None = None

    def reruns(self, step: WorkloadStep, sequences: int) -> bool:
        """Return whether `demand` runs the step again, to learn which experts it reads."""
        return bool(self._routes) and len(step.positions) * sequences > 1

    def demand(self, step: WorkloadStep, sequences: Sequence[SequenceState]) -> Demand:
        """Return a step's bytes and operations. The sequences must end with its tokens, and have them cached."""
        tokens, outputs = len(step.positions) * len(sequences), step.outputs * len(sequences)
        used_experts = self._used_experts(step, sequences)
        demand = Demand()
        read: Counter[Tensor] = Counter()  # of each weight, since a tied embedding has two readers
        multiplied: Counter[Tensor] = Counter()  # a looped layer's matrices are read again in each pass
        for node in self._nodes:
            if node.op == "flash_attn_ext":
                demand.update(dict(self._attention(node, step, len(sequences))))
            elif node.op == "score_blocks":
                demand.update(dict(self._indexer(node, step, len(sequences))))
            rows = outputs if node.length is self._graph.output_rows.length else tokens
            for leaf in (x.owner for x in node.inputs if x.owner.op == "constant" and x.owner.layer is not None):
                size = leaf.nbytes if rows else 0
                if node.op == "get_rows":
                    size = min(rows * node.rows // node.shape[0], leaf.rows) * leaf.nbytes // leaf.rows
                elif node.op == "mul_mat_id":
                    size = used_experts[node.inputs[2]] * leaf.nbytes // leaf.shape[0]
                multiplied[leaf] += size * node.definition.is_matmul
                read[leaf] = max(read[leaf], size, multiplied[leaf])
                if node.definition.is_matmul:
                    kind = "integer_operations" if FORMATS[leaf.dtype].recipe.codes else "float_operations"
                    demand[self._device(leaf), kind] += 2 * rows * node.size // node.shape[0] * leaf.width
        # A recurrent state is read once and written once.
        for state in self._runner.cache.groups[RECURRENT].tensors.values() if self._runner.cache.is_recurrent else ():
            read[state] = 2 * len(sequences) * state.nbytes // state.shape[0]
        for leaf, size in read.items():
            demand[self._device(leaf), "bytes"] += size
        return demand

    def _attention(self, node: Tensor, step: WorkloadStep, sequences: int) -> Iterator[tuple[tuple[str, str], int]]:
        keys, values = (x.owner for x in node.inputs[1:3])
        (_, heads, size), positions = node.shape, step.positions
        (spec,) = (spec for spec, group in self._runner.cache.groups.items() if keys.name in group.tensors)
        window = spec.window or positions.stop
        seen = [at % window + 1 if spec.kind == "chunked" else min(at + 1, window) for at in positions]
        slots, pairs = seen[0] + len(positions) - 1, sum(seen)
        if (table := node.input("table")).op == "select_blocks":
            spans = Sparsity(**table.options).spans(np.array([(0, position + 1) for position in positions]))
            slots = min(slots, pairs := int(np.diff(spans).sum()))
        yield (self._device(keys), "bytes"), sequences * slots * sum(x.nbytes for x in {keys, values}) // keys.shape[0]
        yield (self._device(keys), "float_operations"), sequences * pairs * heads * 2 * (keys.width + size)

    def _indexer(self, node: Tensor, step: WorkloadStep, sequences: int) -> Iterator[tuple[tuple[str, str], int]]:
        (_, heads, size), keys, sparsity = node.input("q").shape, node.input("keys").owner, Sparsity(**node.options)
        blocks = [count for at in step.positions if (count := (at + 1) // sparsity.block_size) > sparsity.kept]
        yield (self._device(keys), "bytes"), sequences * max(blocks, default=0) * keys.nbytes // keys.shape[0]
        yield (self._device(keys), "float_operations"), sequences * sum(blocks) * heads * 2 * size

    def _used_experts(self, step: WorkloadStep, sequences: Sequence[SequenceState]) -> dict[Tensor, int]:
        """Return how many distinct experts the tokens choose in each layer. Routers are far from uniform."""
        if not self.reruns(step, len(sequences)):
            return {ids: ids.width for ids in self._routes}
        self._router = self._router or self._runner.program([ops.cont(ids) for ids in self._routes])
        chunks = [ScheduledChunk(one, len(step.positions), step.outputs) for one in sequences]
        with self._runner.stepping(chunks) as batch:
            choices = self._router.run(self._graph.inputs(batch))
        return {ids: len(np.unique(chosen)) for ids, chosen in zip(self._routes, choices, strict=True)}

    def _device(self, leaf: Tensor) -> str:
        for share in self._runner.placement:
            ends = [EMBEDDING] * share.has_embedding + [self._runner.model.layers] * share.has_output
            if leaf.layer in (share.expert_layers if leaf in self._stacks else (*share.layers, *ends)):
                return share.device
        raise AssertionError(f"no device holds {leaf}")
