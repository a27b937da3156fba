"""The requests that generate nothing: logits, hidden states, scores, embeddings and rankings of given tokens."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpullm.engine.batch import BatchItem, BatchKey, ItemOutput, StepStats, is_non_causal
from gpullm.engine.request import Request, RequestContext
from gpullm.engine.results import TokenLogprob, token_logprob
from gpullm.errors import ModelError, UnsupportedError
from gpullm.kv_cache import VECTOR, ScheduledChunk, SequenceState, checkpoint_lengths

if TYPE_CHECKING:
    from gpullm.engine.model_runner import ModelRunner

POOLINGS = ("mean", "cls", "last", "none")


class Evaluation(Request):
    """Appends a list of tokens, or an array of vectors, to a caller's sequence.

    It gives logits, or hidden states if the key names layers.
    """

    def __init__(
        self,
        context: RequestContext,
        sequence: SequenceState,
        given: list[int] | np.ndarray,
        key: BatchKey,
        *,
        all_logits: bool = False,
    ) -> None:
        self._vectors = None if isinstance(given, list) else given[:, None]
        super().__init__(context, given if isinstance(given, list) else [VECTOR] * len(given), key, sequence)
        if all_logits and self.images:
            raise UnsupportedError("all_logits is for text; append the tokens up to the last image's end first")
        if self.encoder_length and (all_logits or self._vectors is not None or key.hidden_layers):
            raise UnsupportedError("the first call gives the encoder its input, so it must be a plain append")
        self.kv.require_context(len(sequence) + len(self.tokens))
        self._wants_every_output = all_logits
        if key.hidden_layers:
            size = self.model.streams * self.model.hidden_size
            self._result = np.empty((len(key.hidden_layers), len(given), size), np.float32)
        else:
            self._result = np.empty((len(given) if all_logits else 1, self.model.vocabulary), np.float32)

    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        if self._key.hidden_layers:
            return BatchItem(chunk._replace(outputs=0))
        return BatchItem(chunk, wants_logits=True)

    def vectors(self, chunk: ScheduledChunk) -> np.ndarray | None:
        return super().vectors(chunk) if self._vectors is None else self._vectors[_latest(self, chunk)]

    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> np.ndarray | None:
        if self._key.hidden_layers:
            self._result[:, _latest(self, item.chunk)] = output.hidden_states
        elif item.chunk.outputs:
            self._result[_latest(self, item.chunk) if self._wants_every_output else ...] = output.logits
        return None if self.remaining_tokens else self._result


class Recomputation(Request):
    """Runs tokens of a caller's sequence again, in their slots, from the checkpoint that it has gone back to."""

    def __init__(self, context: RequestContext, sequence: SequenceState, start: int, stop: int) -> None:
        super().__init__(context, sequence.tokens[:stop], BatchKey(), sequence)
        self.num_computed_tokens = start

    @property
    def slots_needed(self) -> int:
        return 0

    def start(self) -> None:
        self.sequence.checkpoints = checkpoint_lengths(len(self.tokens))
        self.is_started = True

    def edit_cache(self, runner: "ModelRunner") -> None:
        runner.unshare(self.sequence, range(self.num_computed_tokens, len(self.tokens)))
        if not self.kv.is_at(self.sequence, self.num_computed_tokens):  # an edit forgets a place that holds no slots
            self.kv.rewind(self.sequence, self.num_computed_tokens)

    def schedule(self, max_tokens: int, max_outputs: int) -> ScheduledChunk:
        length = self.images.chunk_length(self.num_computed_tokens, min(self.remaining_tokens, max_tokens))
        self.num_computed_tokens += length
        return ScheduledChunk(self.sequence, length, 0, followed_by=len(self.sequence) - self.num_computed_tokens)

    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        return BatchItem(chunk)

    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> int | None:
        return None if self.remaining_tokens else self.num_computed_tokens

    def _is_long(self) -> bool:
        return bool(self.sequence.is_long)


class Scores(NamedTuple):
    """The log-probabilities of a text. Each field has an entry for each token after the first."""

    tokens: list[int]
    logprobs: np.ndarray
    best_tokens: np.ndarray
    best_logprobs: np.ndarray

    def records(self, bytes_of: Callable[[int], bytes]) -> list[TokenLogprob]:
        """Return a `TokenLogprob` for each scored token."""
        columns = self.logprobs.tolist(), self.best_tokens.tolist(), self.best_logprobs.tolist()
        return [token_logprob(bytes_of, *row) for row in zip(self.tokens, *columns, strict=True)]


class Scoring(Request):
    """Fills in the `scores` of a text."""

    _wants_every_output = True

    def __init__(self, context: RequestContext, tokens: list[int], top_logprobs: int = 0) -> None:
        super().__init__(context, tokens[:-1], BatchKey(), None)
        self._top_logprobs, self._scored = min(top_logprobs, self.model.vocabulary), 0
        self._other_positions = 1  # the last token is a part of the text, though it need not run
        best = (np.empty((len(self.tokens), self._top_logprobs), dtype) for dtype in (np.int32, np.float32))
        self.scores = Scores(tokens[1:], np.empty(len(self.tokens), np.float32), *best)

    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        return BatchItem(chunk, top_logprobs=self._top_logprobs, targets=self.scores.tokens[_latest(self, chunk)])

    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> Scores | None:
        latest = _latest(self, item.chunk)
        self.scores.logprobs[latest] = output.target_logprobs[:, 0]
        if self._top_logprobs:
            self.scores.best_tokens[latest] = output.best_tokens[:, : self._top_logprobs]
            self.scores.best_logprobs[latest] = output.best_logprobs[:, : self._top_logprobs]
        self._scored = max(self._scored, latest.stop)
        return None if self.remaining_tokens else self.scores

    def reusable(self) -> int:
        return self._scored


class Embedding(Request):
    """Gives a text's vector as `[1, size]`, or without pooling a row for each token. Dense modules come last.

    With `layers` it gives those blocks' outputs instead, as `[len(layers), 1 or tokens, size]`.
    """

    def __init__(
        self, context: RequestContext, tokens: list[int], pooling: str, unpooled: int = 0, layers: tuple[int, ...] = ()
    ) -> None:
        """Pooling leaves out the first `unpooled` tokens, but never the last token."""
        super().__init__(context, tokens, BatchKey("vectors", layers), None)
        self._is_pooled = pooling != "none"
        pooled = range(min(unpooled, len(tokens) - 1), len(tokens))
        self._wanted = {"mean": pooled, "cls": pooled[:1], "last": pooled[-1:], "none": range(len(tokens))}[pooling]
        self._next = self._wanted.start  # the first token whose vector it has not had
        self._sum: np.ndarray | float = 0.0
        self._rows: list[np.ndarray] = []

    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        return BatchItem(chunk._replace(outputs=0))

    @np.errstate(invalid="ignore", over="ignore")  # infinities of both signs add up to NaN, which is refused below
    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> np.ndarray | None:
        first = _latest(self, item.chunk).start
        wanted, layers = slice(self._next - first, self._wanted.stop - first), self._key.hidden_layers
        rows = np.stack([states[wanted] for states in output.hidden_states]) if layers else output.rows[wanted]
        self._next += rows.shape[-2]
        if self._is_pooled:
            self._sum += rows.sum(-2, np.float64, keepdims=True)
        else:
            self._rows.append(rows)
        if self._next < self._wanted.stop:
            return None
        result = np.divide(self._sum, len(self._wanted)) if self._is_pooled else np.concatenate(self._rows, -2)
        vectors = require_finite(result.astype(np.float32, copy=False))
        self._rows.clear()
        for dense in () if layers else self.model.dense:
            vectors = require_finite(dense(vectors))
        return vectors

    def reusable(self) -> int:
        return self._next


class Ranking(Request):
    """Gives the first of the classifier's scores for a pair of texts, as `Tokenizer.encode_pair` joins them."""

    def __init__(self, context: RequestContext, tokens: list[int], second_text_start: int) -> None:
        super().__init__(context, tokens, BatchKey("scores"), None)
        self.sequence.second_text_start = second_text_start

    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        return BatchItem(chunk)

    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> np.ndarray | None:
        return None if self.remaining_tokens else require_finite(output.rows[0, :1])

    def reusable(self) -> int:
        return len(self.tokens) - 1


def default_pooling(runner: "ModelRunner") -> str:
    """Return the file's pooling, or else the one that models of its kind are trained for."""
    if runner.model.pooling == "rank":
        if "scores" not in runner.tasks:
            raise ModelError("the file's pooling_type is rank, but it has no classifier; name a pooling")
        raise ValueError("this model is a reranker; use rerank, or name a pooling")
    if runner.model.pooling in (None, "none"):
        return "mean" if is_non_causal(runner.model, "vectors") else "last"
    return runner.model.pooling


def _latest(request: Request, chunk: ScheduledChunk) -> slice:
    """Return which of a request's tokens its latest chunk has."""
    return slice(request.num_computed_tokens - chunk.length, request.num_computed_tokens)


def require_finite(values: np.ndarray) -> np.ndarray:
    """Return a model's output, unless it has an infinity or a NaN."""
    if not np.isfinite(values).all():
        raise ModelError("the model's output is not finite; the weights may be damaged")
    return values


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return log-probabilities in float64, since two good files may diverge by less than float32 resolves."""
    shifted: np.ndarray = require_finite(logits).astype(np.float64)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
