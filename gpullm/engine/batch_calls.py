"""The calls that take many prompts or texts. All of them are checked before any runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpullm.arguments import checked_int, flag, require_text
from gpullm.engine.embedding_prompts import EmbeddingPrompts
from gpullm.engine.processor import InputProcessor, Prompt, checked_params, completion, refuse_huge
from gpullm.engine.request import Request, RequestContext
from gpullm.engine.results import TokenLogprob
from gpullm.engine.tasks import POOLINGS, Embedding, Ranking, Scores, Scoring, default_pooling
from gpullm.errors import ContextOverflowError, Error, UnsupportedError
from gpullm.kv_cache.images import has_images
from gpullm.models import Adapter
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import MAX_TOP_LOGPROBS, checked_adapters
from gpullm.tokenizers.tokenizer import truncated

Item = TypeVar("Item")
Result = TypeVar("Result")
Params = SamplingParams | Iterable[SamplingParams | None] | None


class CheckedCall(NamedTuple, Generic[Result]):
    """The requests of one call, and the function that makes its result of theirs."""

    requests: list[Request]
    finish: Callable[[list[Any]], Result]
    return_exceptions: bool = False  # whether a request's error is its result


class BatchCalls:
    """Makes the requests of calls that take many prompts or texts. Thread-safe."""

    def __init__(self, processor: InputProcessor) -> None:
        self._processor, self._engine, self._tokenizer = processor, processor.engine, processor.tokenizer
        self._context_length = processor.engine.runner.kv.context_length

    @cached_property
    def embedding_prompts(self) -> EmbeddingPrompts:
        """The model's prompts for texts to embed."""
        return EmbeddingPrompts(self._engine.runner.model.metadata, self._tokenizer)

    def generations(self, prompts: Iterable[Prompt], params: Params, return_exceptions: bool) -> CheckedCall[list[Any]]:
        """Check a call of `generate_batch`."""
        prompts = _listed("prompts", prompts)
        if isinstance(params, Iterable) and not isinstance(params, str | Mapping):
            each = list(params)
        else:
            each = [checked_params(params)] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, and {len(each)} params")
        return_exceptions = flag("return_exceptions", return_exceptions)
        self._processor.require_logits()

        def request(number: int, prompt: Prompt) -> Request | Exception:
            try:
                return self._processor.generation(prompt, checked_params(each[number]))
            except (Error, TypeError, ValueError) as error:
                if return_exceptions:
                    return error
                raise

        def finish(results: list[Any]) -> list[Any]:
            ran = (result if isinstance(result, Exception) else completion(result) for result in results)
            return [one if isinstance(one, Exception) else next(ran) for one in made]

        made = _each(prompts, request)
        return CheckedCall([one for one in made if isinstance(one, Request)], finish, return_exceptions)

    def scorings(
        self, prompts: Iterable[Prompt], alternatives: int, adapters: Sequence[Adapter]
    ) -> CheckedCall[list[Scores]]:
        """Check a call of `score`, for any number of prompts."""
        self._processor.require_logits()
        runner, context = self._engine.runner, self._context(adapters)
        if runner.model.start_token is not None:
            raise UnsupportedError(
                "an encoder-decoder does not predict its input; append that to a sequence, and then the output to score"
            )
        count = checked_int("alternatives", alternatives, 0, MAX_TOP_LOGPROBS) or 0

        def request(number: int, prompt: Prompt) -> Scoring:
            if not (tokens := self._processor.prepared(prompt, must_fit=True)):
                raise ValueError("the prompt has no tokens")
            if has_images(tokens):
                raise UnsupportedError(
                    "an image's tokens have no probability; append the chat to a sequence, and then the text to score"
                )
            runner.kv.require_context(len(tokens))
            return Scoring(context, tokens, count)

        requests = _each(_listed("prompts", prompts), request)
        # A lone token has no score, and so nothing to run.
        return CheckedCall(
            [request for request in requests if request.tokens], lambda _: [request.scores for request in requests]
        )

    def recorded_scorings(
        self, prompts: Iterable[Prompt], alternatives: int, adapters: Sequence[Adapter]
    ) -> CheckedCall[list[list[TokenLogprob]]]:
        """Check a call of `logprobs`."""
        requests, finish, _ = self.scorings(prompts, alternatives, adapters)
        return CheckedCall(
            requests, lambda results: [scores.records(self._tokenizer.token_bytes) for scores in finish(results)]
        )

    def embeddings(
        self,
        texts: Iterable[str | Iterable[int]],
        normalize: bool,
        pooling: str | None,
        adapters: Sequence[Adapter],
        truncate: bool,
        prompt_name: str | None,
        prompt: str | None,
    ) -> CheckedCall[np.ndarray]:
        """Check a call of `embed`."""
        self._engine.require_usable()
        runner, normalize, context = self._engine.runner, flag("normalize", normalize), self._context(adapters)
        limit = self._context_length if flag("truncate", truncate) else None
        chosen = default_pooling(runner) if pooling is None else pooling
        if not isinstance(chosen, str) or chosen not in POOLINGS:
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        prefix = self.embedding_prompts.choose(prompt_name, prompt)

        def encode(text: str | Iterable[int]) -> list[int]:
            if limit is None:
                return self._processor.prepared(text, must_fit=True)
            if isinstance(text, str):
                return self._tokenizer.encode(text, max_tokens=limit)
            tokens = self._processor.tokens(text)
            return tokens if has_images(tokens) else truncated(self._tokenizer, tokens, limit)

        def request(number: int, text: str | Iterable[int]) -> Request:
            tokens = prefix.encode(text, encode)
            return Embedding(context, self._fitting(f"text {number}", list(tokens)), chosen, tokens.unpooled)

        def finish(results: list[np.ndarray]) -> np.ndarray:
            vectors = np.concatenate([np.empty((0, runner.vector_size), np.float32), *results])
            if normalize:
                lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
                np.divide(vectors, lengths, out=vectors, where=lengths > 0)
            return vectors

        return CheckedCall(_each(_listed("texts", texts), request), finish)

    def rankings(
        self, query: str, documents: Iterable[str], adapters: Sequence[Adapter], truncate: bool
    ) -> CheckedCall[np.ndarray]:
        """Check a call of `rerank`."""
        self._engine.require_usable()
        runner, context = self._engine.runner, self._context(adapters)
        if "scores" not in runner.tasks:
            raise UnsupportedError(f"this {runner.model.architecture} has no classifier, so it is no reranker")
        require_text("query", query)
        limit = self._context_length if flag("truncate", truncate) else None

        def request(number: int, document: str) -> Request:
            require_text(f"document {number}", document)
            if limit is None:
                refuse_huge(query + document, self._tokenizer, self._context_length)
            tokens, second_text = self._tokenizer.encode_pair(query, document, max_tokens=limit)
            return Ranking(context, self._fitting(f"the query with document {number}", tokens), second_text)

        requests = _each(_listed("documents", documents), request)
        return CheckedCall(requests, lambda results: np.concatenate([np.empty(0, np.float32), *results]))

    def _context(self, adapters: Sequence[Adapter]) -> RequestContext:
        return self._processor.context(checked_adapters("adapters", adapters))

    def _fitting(self, name: str, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ValueError(f"{name} has no tokens")
        if len(tokens) > self._context_length:
            raise ContextOverflowError(f"{name} has {len(tokens)} tokens, and the context is {self._context_length}")
        return tokens


def _each(items: Sequence[Item], request: Callable[[int, Item], Result]) -> list[Result]:
    requests = []
    for number, item in enumerate(items):
        try:
            requests.append(request(number, item))
        except Exception as error:
            if len(items) > 1:
                error.add_note(f"This was request {number} of the batch.")
            raise
    return requests


def _listed(name: str, items: Iterable[Item]) -> list[Item]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list of {name}, not {type(items).__name__}")
    return list(items)
