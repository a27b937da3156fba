"""The calls that take many prompts or texts. Unless they come as a stream, all are checked before any runs."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import cached_property
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import numpy as np

from gpullm.arguments import checked_int, checked_layers, flag, from_dlpack, require_text
from gpullm.engine.embedding_prompts import EmbeddingPrompts
from gpullm.engine.processor import InputProcessor, Prompt, checked_params, completion, refuse_huge
from gpullm.engine.request import Request, RequestContext, RequestOutput
from gpullm.engine.results import Completion, TokenLogprob
from gpullm.engine.tasks import POOLINGS, Embedding, Ranking, Scores, Scoring, default_pooling
from gpullm.errors import CancelledError, ContextOverflowError, Error, UnsupportedError
from gpullm.kv_cache.images import has_images
from gpullm.models import Adapter
from gpullm.progress import Progress, reporting
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import MAX_TOP_LOGPROBS, checked_adapters
from gpullm.tokenizers.tokenizer import truncated

Item = TypeVar("Item")
Result = TypeVar("Result")
Params = SamplingParams | Iterable[SamplingParams | None] | None

_READ_AHEAD = 2  # prompts of a stream for each sequence, so that a sequence that ends has its successor waiting


class CheckedCall(NamedTuple, Generic[Result]):
    """The requests of one call, and the function that makes its result of theirs."""

    requests: list[Request]
    finish: Callable[[list[Any]], Result]
    return_exceptions: bool = False  # whether a request's error is its result
    stage: str = "Running"  # what its progress is called
    places: Sequence[Request | Exception] = ()  # for each of the caller's items, its request or why it has none
    finish_one: Callable[[Any], Any] | None = None  # makes one item's result of its request's

    @contextmanager
    def watched(self, progress: Progress | bool | None) -> Iterator[dict[str, Any]]:
        """Yield the keywords of `Engine.run`. An exception gets the results so far, as its `partial_results`."""
        finished: dict[Request, Any] = {}
        total = len(self.places or self.requests)
        refused = total - len(self.requests)
        with reporting(progress) as report:
            try:
                report(self.stage, refused, total)
                yield {
                    "return_exceptions": self.return_exceptions,
                    "finished": finished,
                    "report": lambda done: report(self.stage, refused + done, total),
                }
            except BaseException as error:
                self._attach_results(error, finished)
                raise

    def _attach_results(self, error: BaseException, finished: dict[Request, Any]) -> None:
        if not (finish_one := self.finish_one):
            return

        def result(place: Request | Exception) -> Any:
            outcome = place if isinstance(place, Exception) else finished.get(place)
            if isinstance(outcome, BaseException):
                return outcome if self.return_exceptions else None
            return None if outcome is None else finish_one(outcome)

        vars(error)["partial_results"] = results = list(map(result, self.places or self.requests))
        if isinstance(error, KeyboardInterrupt | CancelledError) and (count := sum(x is not None for x in results)):
            error.add_note(
                f"{count} of {len(results)} had finished. They are in this exception's partial_results, "
                "which at a Python prompt or in a notebook is sys.last_value.partial_results."
            )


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
        each = list(params) if _is_for_each(params) else [checked_params(params)] * len(prompts)
        _require_as_many(prompts, each)
        return_exceptions = flag("return_exceptions", return_exceptions)
        self._processor.require_logits()

        def request(number: int, prompt: Prompt) -> Request | Exception:
            if isinstance(one := self._generation(prompt, each[number]), Exception) and not return_exceptions:
                raise one
            return one

        def finish(results: list[Any]) -> list[Any]:
            ran = (result if isinstance(result, Exception) else completion(result) for result in results)
            return [one if isinstance(one, Exception) else next(ran) for one in made]

        made = _each(prompts, request)
        requests = [one for one in made if isinstance(one, Request)]
        return CheckedCall(requests, finish, return_exceptions, "Generating", made, completion)

    def as_completed(
        self, prompts: Iterable[Prompt], params: Params
    ) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Check what can be checked of a call of `generate_as_completed` without reading a prompt, and start none."""
        _require_iterable("prompts", prompts := from_dlpack(prompts))
        self._processor.require_logits()
        if not _is_for_each(params):
            return self._as_completed(zip(prompts, itertools.repeat(checked_params(params))))
        if isinstance(prompts, Sized) and isinstance(params, Sized):
            _require_as_many(prompts, params)
        return self._as_completed(_paired(prompts, params))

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
        requests, finish, *_ = self.scorings(prompts, alternatives, adapters)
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
        chosen = _checked_pooling(default_pooling(runner) if pooling is None else pooling)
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

        def finish_one(rows: np.ndarray) -> np.ndarray:
            return finish([rows])[slice(None) if chosen == "none" else 0]

        return CheckedCall(_each(_listed("texts", texts), request), finish, stage="Embedding", finish_one=finish_one)

    def hidden_states(
        self, prompts: Iterable[Prompt], layers: Iterable[int], pooling: str | None, adapters: Sequence[Adapter]
    ) -> CheckedCall[Any]:
        """Check a call of `hidden_states`."""
        self._engine.require_usable()
        model, context = self._engine.runner.model, self._context(adapters)
        blocks = checked_layers(layers, model.encoder_layers or model.layers)
        chosen = _checked_pooling("none" if pooling is None else pooling)

        def request(number: int, prompt: Prompt) -> Request:
            tokens = self._fitting(f"prompt {number}", list(self._processor.prepared(prompt, must_fit=True)))
            return Embedding(context, tokens, chosen, layers=blocks)

        def stacked(results: list[np.ndarray]) -> np.ndarray:
            shape = len(results), len(blocks), model.streams * model.hidden_size
            return np.array(results, np.float32).reshape(shape)

        return CheckedCall(_each(_listed("prompts", prompts), request), list if chosen == "none" else stacked)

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
        return CheckedCall(
            requests,
            lambda results: np.concatenate([np.empty(0, np.float32), *results]),
            stage="Reranking",
            finish_one=lambda scores: scores[0],
        )

    def _generation(self, prompt: Prompt, params: object) -> Request | Exception:
        """Return a prompt's request, or what is wrong with the prompt. What is wrong with the model is raised."""
        try:
            return self._processor.generation(prompt, checked_params(params))
        except (Error, TypeError, ValueError) as error:
            self._engine.require_usable()
            return error

    def _as_completed(
        self, pairs: Iterator[tuple[Prompt, object]]
    ) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Read a prompt and yield a result in turns, so that the engine has work while the reader is busy."""
        outputs: SimpleQueue[RequestOutput] = SimpleQueue()
        pending: dict[Request, int] = {}
        caller, window = object(), _READ_AHEAD * self._engine.runner.kv.max_sequences

        def next_result() -> tuple[int, Completion | Exception]:
            request, content, _ = outputs.get()
            if isinstance(content, BaseException) and not isinstance(content, Exception):
                raise content
            return pending.pop(request), content if isinstance(content, Exception) else completion(content)

        failure = None
        try:
            for index in itertools.count():
                try:
                    request = self._generation(*next(pairs))
                    if isinstance(request, Request):
                        pending[request] = index
                        self._engine.start([request], outputs.put, caller)
                except StopIteration:
                    break
                except Exception as error:
                    failure = error
                    break
                if isinstance(request, Exception):
                    yield index, request
                if len(pending) >= window or not outputs.empty():
                    yield next_result()
            # A closed engine never answers a request that came too late.
            while pending and not (failure and self._engine.loop.is_closed and outputs.empty()):
                yield next_result()
        finally:
            self._engine.cancel(list(pending))
        if failure:
            raise failure

    def _context(self, adapters: Sequence[Adapter]) -> RequestContext:
        return self._processor.context(checked_adapters("adapters", adapters))

    def _fitting(self, name: str, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ValueError(f"{name} has no tokens")
        if len(tokens) > self._context_length:
            raise ContextOverflowError(f"{name} has {len(tokens)} tokens, and the context is {self._context_length}")
        return tokens


def _checked_pooling(pooling: object) -> str:
    if not isinstance(pooling, str) or pooling not in POOLINGS:
        raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
    return pooling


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
    _require_iterable(name, items := from_dlpack(items))
    return list(items)


def _require_iterable(name: str, items: object) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list of {name}, not {type(items).__name__}")


def _is_for_each(params: Params) -> TypeGuard[Iterable[SamplingParams | None]]:
    return isinstance(params, Iterable) and not isinstance(params, str | Mapping)


def _require_as_many(prompts: Sized, params: Sized) -> None:
    if len(params) != len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts, and {len(params)} params")


def _paired(prompts: Iterable[Prompt], params: Iterable[object]) -> Iterator[tuple[Prompt, object]]:
    """Yield each prompt with its params, of which there may be more, as from an endless generator."""
    each = iter(params)
    for number, prompt in enumerate(prompts):
        try:
            yield prompt, next(each)
        except StopIteration:
            raise ValueError(f"there are more than {number} prompts, and {number} params") from None
