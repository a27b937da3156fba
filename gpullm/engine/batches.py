"""The calls that take many prompts or texts. All of them are checked before any runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpullm.arguments import flag, require_text, whole_number
from gpullm.engine.embedding import POOLINGS, Embedding, Ranking, default_pooling
from gpullm.engine.jobs import Job, Scores, Scoring
from gpullm.engine.lengths import refuse_huge
from gpullm.engine.requests import Prompt, Requests, checked_params, completion
from gpullm.engine.results import Completion, TokenLogprob
from gpullm.engine.work import Variant
from gpullm.errors import ContextOverflowError, UnsupportedError
from gpullm.models import Adapter
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import MAX_ALTERNATIVES, checked_adapters

Item = TypeVar("Item")
Result = TypeVar("Result")
Params = SamplingParams | Iterable[SamplingParams | None] | None


class CheckedJobs(NamedTuple, Generic[Result]):
    """With what makes a call's result of theirs."""

    jobs: list[Job]
    finish: Callable[[list[Any]], Result]


class Batches:
    """Any thread may use it."""

    def __init__(self, requests: Requests) -> None:
        self._requests, self._engine, self._tokenizer = requests, requests.engine, requests.tokenizer
        self._context = requests.engine.runner.memory.context_length

    def generations(self, prompts: Iterable[Prompt], params: Params) -> CheckedJobs[list[Completion]]:
        prompts = _listed("prompts", prompts)
        if isinstance(params, Iterable) and not isinstance(params, str | Mapping):
            each = list(params)
        else:
            each = [checked_params(params)] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, and {len(each)} params")
        jobs = _each(prompts, lambda at, prompt: self._requests.generation(prompt, checked_params(each[at])))
        return CheckedJobs([*jobs], lambda results: list(map(completion, results)))

    def scorings(
        self, prompts: Iterable[Prompt], alternatives: int, adapters: Sequence[Adapter]
    ) -> CheckedJobs[list[Scores]]:
        self._requests.require_logits()
        runner, variant = self._engine.runner, self._variant(adapters)
        if runner.model.start_token is not None:
            raise UnsupportedError(
                "an encoder-decoder does not predict its input; append that to a sequence, and then the output to score"
            )
        most = whole_number("alternatives", alternatives, 0, MAX_ALTERNATIVES) or 0

        def job(number: int, prompt: Prompt) -> Scoring:
            if not (tokens := self._requests.bounded_tokens(prompt)):
                raise ValueError("the prompt has no tokens")
            runner.memory.require_context(len(tokens))
            return Scoring(runner, tokens, variant, most)

        jobs = _each(_listed("prompts", prompts), job)
        # A lone token has no score, and so nothing to run.
        return CheckedJobs([job for job in jobs if job.tokens], lambda _: [job.scores for job in jobs])

    def recorded_scorings(
        self, prompts: Iterable[Prompt], alternatives: int, adapters: Sequence[Adapter]
    ) -> CheckedJobs[list[list[TokenLogprob]]]:
        jobs, finish = self.scorings(prompts, alternatives, adapters)
        return CheckedJobs(
            jobs, lambda results: [scores.records(self._tokenizer.token_bytes) for scores in finish(results)]
        )

    def embeddings(
        self, texts: Iterable[str | Iterable[int]], normalize: bool, pooling: str | None, adapters: Sequence[Adapter]
    ) -> CheckedJobs[np.ndarray]:
        self._engine.require_usable()
        runner, normalize, variant = self._engine.runner, flag("normalize", normalize), self._variant(adapters)
        chosen = default_pooling(runner) if pooling is None else pooling
        if not isinstance(chosen, str) or chosen not in POOLINGS:
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")

        def job(number: int, text: str | Iterable[int]) -> Job:
            tokens = self._requests.bounded_tokens(text)
            return Embedding(runner, self._fitting(f"text {number}", tokens), variant, chosen)

        def finish(results: list[np.ndarray]) -> np.ndarray:
            vectors = np.concatenate([np.empty((0, runner.vector_width), np.float32), *results])
            if normalize:
                lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
                np.divide(vectors, lengths, out=vectors, where=lengths > 0)
            return vectors

        return CheckedJobs(_each(_listed("texts", texts), job), finish)

    def rankings(self, query: str, documents: Iterable[str], adapters: Sequence[Adapter]) -> CheckedJobs[np.ndarray]:
        self._engine.require_usable()
        runner, variant = self._engine.runner, self._variant(adapters)
        if "scores" not in runner.tasks:
            raise UnsupportedError(f"this {runner.model.architecture} has no classifier, so it is no reranker")
        require_text("query", query)

        def job(number: int, document: str) -> Job:
            require_text(f"document {number}", document)
            refuse_huge(query + document, self._tokenizer, self._context)
            tokens, second_text = self._tokenizer.encode_pair(query, document)
            return Ranking(runner, self._fitting(f"the query with document {number}", tokens), second_text, variant)

        jobs = _each(_listed("documents", documents), job)
        return CheckedJobs(jobs, lambda results: np.concatenate([np.empty(0, np.float32), *results]))

    def _variant(self, adapters: Sequence[Adapter]) -> Variant:
        return self._requests.variant(checked_adapters("adapters", adapters))

    def _fitting(self, name: str, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ValueError(f"{name} has no tokens")
        if len(tokens) > self._context:
            raise ContextOverflowError(f"{name} has {len(tokens)} tokens, and the context is {self._context}")
        return tokens


def _each(items: Sequence[Item], job: Callable[[int, Item], Result]) -> list[Result]:
    jobs = []
    for number, item in enumerate(items):
        try:
            jobs.append(job(number, item))
        except Exception as error:
            if len(items) > 1:
                error.add_note(f"This was request {number} of the batch.")
            raise
    return jobs


def _listed(name: str, items: Iterable[Item]) -> list[Item]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list of {name}, not {type(items).__name__}")
    return list(items)
