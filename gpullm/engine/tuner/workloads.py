"""The work that the tuner times: a few of a model's own blocks, in a step of each bucket.

Whole blocks show what a method gains by fusing its neighbours. Several are chained, so that their weights come from
memory and not from L2.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from gpullm import quant
from gpullm.backends import Backend
from gpullm.engine.graphs import GPU_BUCKETS
from gpullm.graph import Tensor, constant, ops, ordered
from gpullm.kv_cache import RECURRENT, BatchMetadata, CacheSpec, CacheTypes, CausalBatch, EncoderBatch, KVCache
from gpullm.kv_cache.metadata import GroupMetadata, integers
from gpullm.models import Model
from gpullm.runtime import Placement, Program
from gpullm.runtime.persistent_buffers import persistent_leaves_of

_MAX_DECODE_BUCKET = 64
_MAX_DEPTH = 1024  # of a decoding sequence
_SLOTS = 16384  # of the KV cache, which a step's sequences share
_UNCACHED_BYTES = 384 << 20  # three times the largest L2
_MAX_BYTES = 2 << 30  # beyond which no block is added only to outgrow L2
_MAX_BLOCKS = 8
_EMBEDDINGS = 1021  # distinct inputs
_FILLED_ROWS = 67  # distinct rows of a cache
_FILLED_BYTES = 16 << 20  # at a time


class Workload(NamedTuple):
    """A typical step of one bucket. A small bucket decodes a token of each sequence, and a large one is a prefill."""

    bucket: int
    weight: float  # its share of the search

    @property
    def is_decode(self) -> bool:
        return self.bucket <= _MAX_DECODE_BUCKET

    @property
    def tokens(self) -> int:
        """The tokens in use, halfway between a full bucket and the mean of its range."""
        smaller = max((size for size in GPU_BUCKETS if size < self.bucket), default=0)
        return self.bucket - (self.bucket - smaller) // 4

    def __str__(self) -> str:
        return f"{'decode' if self.is_decode else 'prefill'} of {self.tokens} in a bucket of {self.bucket}"


_WEIGHTS = {1: 4, 2048: 3, 4: 2, 32: 2, 512: 2}
WORKLOADS = sorted((Workload(size, _WEIGHTS.get(size, 1)) for size in GPU_BUCKETS), key=lambda one: -one.weight)


class Step(NamedTuple):
    """The graph of one workload."""

    workload: Workload
    batch: CausalBatch
    output: Tensor  # the residual stream after the blocks


class Blocks:
    """Some blocks of a model on one card, with a KV cache of their own that holds random values."""

    def __init__(self, model: Model, cache_types: CacheTypes, backend: Backend, specs: Sequence[CacheSpec]) -> None:
        """Choose the blocks. There are no `steps` if half of the free memory cannot hold one."""
        self._model, self._backend, self._placement = model, backend, Placement(backend)
        self._random, self._filled = np.random.default_rng(0), set[Tensor]()
        sizes = {spec: 2 * _MAX_DECODE_BUCKET if spec == RECURRENT else _SLOTS for spec in specs}
        self._cache = KVCache(cache_types, sizes, max(GPU_BUCKETS), _MAX_DECODE_BUCKET)
        self._inputs = self._random.standard_normal((_EMBEDDINGS, model.hidden_size), np.float32)
        self._embedding = constant(self._inputs)
        layers, kinds = self._choose_layers()
        workloads = [one for one in WORKLOADS if layers and (model.is_causal or not one.is_decode)]
        # A prefill does not wait for its weights, and takes long enough with one block of each kind.
        self.steps = [self._step(one, sorted(layers if one.is_decode else layers[:kinds])) for one in workloads]
        self.has_experts = any(x.op == "mul_mat_id" for step in self.steps[:1] for x in ordered([step.output]))

    def program(self, step: Step) -> Program:
        """Plan a step with the back end's present settings. The first to need a block's weights uploads them."""
        program = Program([step.output], self._placement)
        for node in ordered([step.output]):
            if node.op == "state" and node.layer is not None and node not in self._filled:
                self._fill(node)
                self._filled.add(node)
        return program

    def draw_tokens(self, step: Step) -> np.ndarray:
        """Return new random tokens for a step."""
        return self._random.integers(
            min(_EMBEDDINGS, self._model.vocabulary), size=step.workload.tokens, dtype=np.int32
        )

    def load_inputs(self, step: Step, program: Program, tokens: np.ndarray) -> None:
        """Run a step once, after which replays repeat it."""
        program.run(self._inputs_of(step, tokens), [0])

    def added(self, step: Step, program: Program, tokens: np.ndarray) -> np.ndarray:
        """Run a step, and return what the blocks add to each token's residual stream."""
        return program.run(self._inputs_of(step, tokens))[0] - self._inputs[tokens]

    def close(self) -> None:
        self._placement.persistent_buffers.close()

    def _trace(self, workload: Workload) -> tuple[CausalBatch, list[Tensor], Tensor]:
        """Return a step's batch, the residual stream after each block, and an input for any of them."""
        if self._model.is_causal:
            batch = CausalBatch(self._cache, workload.bucket, 1, is_decode=workload.is_decode and workload.bucket > 4)
        else:
            batch = EncoderBatch(self._cache, workload.bucket, 1)
        return batch, self._model.forward(batch).hidden_states, ops.get_rows(self._embedding, batch.tokens)

    def _step(self, workload: Workload, layers: Sequence[int]) -> Step:
        batch, hidden_states, x = self._trace(workload)
        for layer in layers:
            x = _block(hidden_states, layer, x)
        return Step(workload, batch, x)

    def _choose_layers(self) -> tuple[list[int], int]:
        """Return the blocks to time, and how many kinds of block there are.

        One of each kind comes first, the commonest before the others, and then more until a token's weights outgrow L2.
        The first block is never among them, since a model does not show where its embedding ends.
        """
        _, hidden_states, x = self._trace(Workload(1, 0))
        graphs = {layer: ordered([_block(hidden_states, layer, x)]) for layer in range(1, self._model.layers)}
        kinds: dict[object, list[int]] = defaultdict(list)
        for layer, nodes in graphs.items():
            kinds[frozenset(Counter((node.op, node.dtype, node.shape) for node in nodes).items())].append(layer)
        in_turn = zip_longest(*sorted(kinds.values(), key=len, reverse=True))
        layers: list[int] = []
        leaves: dict[Tensor, int] = {}
        room, read_bytes = self._backend.buffer_type.memory.free_bytes() // 2, 0
        for at, layer in enumerate([layer for some in in_turn for layer in some if layer][:_MAX_BLOCKS]):
            more = leaves | {leaf: kind.size(leaf) for leaf, kind in persistent_leaves_of(graphs[layer], self._backend)}
            has_enough = at >= len(kinds) and (read_bytes >= _UNCACHED_BYTES or sum(more.values()) > _MAX_BYTES)
            if has_enough or sum(more.values()) > room:
                break
            layers, leaves, read_bytes = [*layers, layer], more, read_bytes + sum(_bytes_read(graphs[layer]))
        return layers, len(kinds)

    def _fill(self, state: Tensor) -> None:
        """Fill a cache with random values, since a card draws less power on zeros, and then runs at a higher clock."""
        values = self._random.standard_normal((_FILLED_ROWS, state.width), np.float32) / 4
        rows = quant.encode(values, state.dtype).reshape(-1)
        chunk = np.tile(rows, max(1, min(_FILLED_BYTES, state.nbytes) // len(rows)))
        for start in range(0, state.nbytes, len(chunk)):
            self._placement.persistent_buffers.write(state, start, chunk[: state.nbytes - start])

    def _inputs_of(self, step: Step, tokens: np.ndarray) -> dict[Tensor, np.ndarray]:
        """Write the slot tables for a step, and return its inputs. No run of it changes what the next one reads."""
        count, row_length = len(tokens), self._cache.row_length
        sequences, depth = (count, min(_MAX_DEPTH, _SLOTS // count - 1)) if step.workload.is_decode else (1, 0)
        length, rows = count // sequences, np.arange(sequences)
        sequence, positions = rows.repeat(length), np.tile(np.arange(depth, depth + length), sequences)
        table = (rows[:, None] * (depth + length) + np.arange(row_length)) % _SLOTS
        indexes, groups = sequence * row_length + positions, {}
        for spec, group in self._cache.groups.items():
            if spec == RECURRENT:
                saves = np.where(positions == positions[-1], _MAX_DECODE_BUCKET + sequence, -1)
                slots, spans = saves, np.column_stack([rows * length, (rows + 1) * length, rows])
            else:
                self._placement.persistent_buffers.write(group.table, 0, table.astype(np.int32))
                earlier = np.minimum(positions, spec.window - 1) if spec.window else positions
                stops = indexes + 1 if self._model.is_causal else np.full(count, count)
                slots, spans = table[sequence, positions], np.column_stack([indexes - earlier, stops])
            groups[spec] = GroupMetadata(slots.astype(np.int32), spans.astype(np.int32))
        entries = tokens, positions.astype(np.int32), indexes.astype(np.int32), integers([0])
        return step.batch.inputs(BatchMetadata(*entries, groups))


def _block(hidden_states: Sequence[Tensor], layer: int, x: Tensor) -> Tensor:
    """Return one block's output, with `x` for the residual stream at any earlier point."""
    earlier = set(hidden_states) - {hidden_states[layer]}  # those of a looped model are not in order

    @cache
    def rebuilt(node: Tensor) -> Tensor:
        if node in earlier:
            return x
        inputs = tuple(map(rebuilt, node.inputs))
        return node if inputs == node.inputs else replace(node, inputs=inputs)

    return rebuilt(hidden_states[layer])


def _bytes_read(nodes: Sequence[Tensor]) -> Iterator[int]:
    """Yield the bytes of each matrix that one token reads."""
    for node in nodes:
        if node.definition.is_matmul:
            matrix = node.input("matrix")
            is_routed = node.definition.is_expert_matmul
            yield matrix.nbytes * node.input("ids").width // matrix.shape[0] if is_routed else matrix.nbytes
