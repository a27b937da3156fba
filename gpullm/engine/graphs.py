"""The graphs that the model runner plans. A small key describes each one, so that every rank can build its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpullm.engine.batch import USUAL_BATCH_TOKENS, BatchItem, BatchKey, is_non_causal
from gpullm.engine.sampler import (
    FedTokens,
    Head,
    HiddenStatesHead,
    Inputs,
    RowsHead,
    SamplerTables,
    SamplingHead,
    TokenFeedback,
)
from gpullm.graph import Tensor, constant
from gpullm.graph.ops.sampling import SETTINGS, sample
from gpullm.kv_cache import BatchMetadata, CacheMoves, CacheRows, CacheSpec, CausalBatch, EncoderBatch, KVCache
from gpullm.models import AdapterSlot, AdapterStack, Forward, Model

BUCKETS = (1, 4, 16, 32, 64, USUAL_BATCH_TOKENS)
"""The token capacities that graphs are planned for. Unused capacity is not computed, so they only choose kernels."""

CPU_BUCKETS = (1, 2, *BUCKETS[1:])
"""The capacities on the CPU, which has a mat-vec for two tokens."""

GPU_BUCKETS = (*BUCKETS, 1024, 2048, 4096)
"""The capacities on a GPU. They go on doubling, since cuBLAS is the exception that computes a whole bucket."""

FEW_TOKENS = 4
"""The most tokens of a sequence that decode attention is for. A step of no more than that always uses it."""

MOVES_AT_ONCE = 64


class StepKey(NamedTuple):
    """The key of a step's graph."""

    tokens: int = 1
    outputs: int = 1
    batch: BatchKey = BatchKey()
    top_logprobs: int | None = None
    is_decode: bool = False  # whether it has many sequences with few tokens each
    adapters: tuple[AdapterStack, ...] = ()  # each as often as one token uses members of it
    has_vectors: bool = False  # whether any of its tokens are an image's, or input embeddings

    def covers(self, other: "StepKey") -> bool:
        """Return whether this graph can run the other's steps, with no worse attention kernel."""
        has_room = self.tokens >= other.tokens and self.outputs >= other.outputs and self.is_decode <= other.is_decode
        return has_room and other == self._replace(
            tokens=other.tokens, outputs=other.outputs, is_decode=other.is_decode
        )


class MovesKey(NamedTuple):
    """The key of the graph that copies and K-shifts slots of one cache group."""

    spec: CacheSpec
    is_long: bool = False


class RowsKey(NamedTuple):
    """The key of the graph that reads or writes rows of one tensor of the KV cache, for a state file."""

    name: str
    capacity: int
    written_type: str | None = None


class DraftKey(NamedTuple):
    """The key of the graph of one guess by the draft head."""

    sequences: int
    vocabulary: int  # how many of the first tokens it scores


GraphKey = StepKey | MovesKey | RowsKey


class StepGraph:
    """The graph of one step: the batch's inputs, the model's forward pass, and a head."""

    def __init__(self, model: Model, cache: KVCache, key: StepKey, feedback: TokenFeedback | None = None) -> None:
        task, _, is_long = key.batch
        self.key, self.fed, forward = key, None, model.forward
        self.batch: CausalBatch
        if is_non_causal(model, task):
            self.batch = EncoderBatch(cache, key.tokens, key.outputs)
            forward = model.forward if model.start_token is None else model.encode
        else:
            shape = (1 + model.deepstack_layers, model.hidden_size) if key.has_vectors else None
            self.batch = CausalBatch(cache, key.tokens, key.outputs, shape, is_decode=key.is_decode, is_long=is_long)
            if feedback and task == "logits":
                self.fed = FedTokens(feedback, self.batch.tokens)
                self.batch.tokens = self.fed.tokens
        self._slots = [AdapterSlot(stack, self.batch.tokens, self.batch.output_rows) for stack in key.adapters]
        self.forward: Forward = forward(self.batch, self._slots)

    def head(self, tables: SamplerTables) -> Head:
        """Build the head for its task."""
        forward, key = self.forward, self.key
        chosen = [forward.hidden_states[layer] for layer in key.batch.hidden_layers]
        match key.batch.task:
            case "encode":
                return Head(self.batch.writes)
            case "vectors":
                return HiddenStatesHead(forward.final, chosen) if chosen else RowsHead(forward.final, per_token=True)
            case "scores":
                assert forward.scores
                return RowsHead(forward.scores, per_token=False)
        assert forward.logits
        return SamplingHead(forward.logits, tables, hidden_states=chosen, top_logprobs=key.top_logprobs, fed=self.fed)

    def inputs(self, items: Sequence[BatchItem], metadata: BatchMetadata, pending: dict[int, int]) -> Inputs:
        """Return the forward pass's inputs. `pending` is as `FedTokens.inputs` takes it."""
        inputs = self.batch.inputs(metadata)
        if self.batch.vectors and metadata.vectors:
            shape = len(metadata.tokens), *self.batch.vectors.shape[1:]
            vectors, rows = np.zeros(shape, np.float32), np.flatnonzero(metadata.vectors.is_vector)
            for given in (item.vectors for item in items if item.vectors is not None):
                vectors[rows[: len(given)], : given.shape[1]], rows = given, rows[len(given) :]
            inputs[self.batch.vectors] = vectors
        if self.fed:
            inputs |= self.fed.inputs(len(metadata.tokens), len(metadata.output_rows), pending)
        for at, slot in enumerate(self._slots):
            members, nth = slot.stack.members, self.key.adapters[:at].count(slot.stack)
            used = ([one for one in item.adapters if one.weights in members] for item in items)
            choices = [own[nth] if nth < len(own) else None for own in used]
            inputs |= slot.inputs(choices, [item.chunk.length for item in items])
        return inputs


class DraftGraph:
    """The graph in which the draft head guesses one more token of each sequence. The guesses are its last output."""

    def __init__(self, model: Model, cache: KVCache, key: DraftKey, feedback: TokenFeedback | None = None) -> None:
        assert model.head
        self._batch = batch = CausalBatch(cache, key.sequences, key.sequences, is_decode=key.sequences > FEW_TOKENS)
        self.fed = FedTokens(feedback, batch.tokens) if feedback else None
        batch.tokens = self.fed.tokens if self.fed else batch.tokens
        logits, write = model.head.guess(batch, key.vocabulary)
        greedy = np.array([{"top_p": 1, "bitmask": -1}.get(name, 0) for name in SETTINGS], np.float32)
        unused = np.zeros((1, 4), np.float32), np.zeros((1, -(-key.vocabulary // 32)), np.int32)
        guesses = sample(logits, *map(constant, (np.tile(greedy, (key.sequences, 1)), *unused)))
        self.outputs = [write, *([self.fed.store(guesses)] if self.fed else []), guesses]

    def inputs(self, metadata: BatchMetadata, pending: dict[int, int]) -> Inputs:
        """Return its inputs. `pending` is as `FedTokens.inputs` takes it."""
        count = len(metadata.tokens)
        return self._batch.inputs(metadata) | (self.fed.inputs(count, count, pending) if self.fed else {})

    def fetched(self, sequences: int) -> list[int]:
        """Return how many entries of each output are needed."""
        return [0] * (len(self.outputs) - 1) + [sequences]


def moves_graph(cache: KVCache, key: MovesKey) -> CacheMoves:
    """Return the graph for a `MovesKey`."""
    return CacheMoves(cache, key.spec, MOVES_AT_ONCE, is_long=key.is_long)


def rows_graph(cache: KVCache, key: RowsKey) -> CacheRows:
    """Return the graph for a `RowsKey`."""
    return CacheRows(cache.tensors[key.name], key.capacity, key.written_type)


def outputs_of(key: GraphKey, model: Model, cache: KVCache, tables: SamplerTables) -> list[Tensor]:
    """Build the graph for any key, and return its outputs."""
    if isinstance(key, StepKey):
        return StepGraph(model, cache, key).head(tables).outputs
    return moves_graph(cache, key).outputs if isinstance(key, MovesKey) else rows_graph(cache, key).outputs
