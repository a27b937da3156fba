"""The jobs that give what a model makes of a whole text: a vector, or a classifier's score."""

from collections.abc import Sequence

import numpy as np

from gpullm.engine.graphs import is_whole
from gpullm.engine.jobs import Job
from gpullm.engine.runner import Runner
from gpullm.engine.work import Cost, Outcome, Variant, Work
from gpullm.errors import ModelError
from gpullm.memory import Tail

POOLINGS = ("mean", "cls", "last", "none")


class Embedding(Job):
    """Gives `[1, width]`, or without pooling a row for each token."""

    def __init__(self, runner: Runner, tokens: list[int], variant: Variant, pooling: str) -> None:
        super().__init__(runner, tokens, variant._replace(task="vectors"), None)
        self._is_pooled = pooling != "none"
        self._wanted = {"cls": range(1), "last": range(len(tokens))[-1:]}.get(pooling, range(len(tokens)))
        self._next = self._wanted.start  # the first token whose vector it has not had
        self._parts: list[np.ndarray] = []

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        return Work(tail._replace(outputs=0))

    @np.errstate(invalid="ignore")  # infinities of both signs add up to NaN, which is refused below
    def record(self, work: Work, outcome: Outcome, cost: Cost) -> np.ndarray | None:
        first = self.done - work.tail.length
        if len(rows := outcome.rows[self._next - first : self._wanted.stop - first]):
            self._parts.append(rows.sum(0, np.float64, keepdims=True) if self._is_pooled else rows)
            self._next += len(rows)
        if self._next < self._wanted.stop:
            return None
        rows = np.sum(self._parts, axis=0) / len(self._wanted) if self._is_pooled else np.concatenate(self._parts)
        return checked_output(rows.astype(np.float32))

    def _reusable(self) -> int:
        return self._next


class Ranking(Job):
    """Gives the first of the classifier's scores for a pair of texts, as `Tokenizer.encode_pair` joins them."""

    def __init__(self, runner: Runner, tokens: list[int], second_text: int, variant: Variant) -> None:
        super().__init__(runner, tokens, variant._replace(task="scores"), None)
        self._second_text = second_text

    def start(self) -> None:
        super().start()
        if is_whole(self.runner.model, "scores"):
            self.sequence.second_part = self._second_text

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        return Work(tail)

    def record(self, work: Work, outcome: Outcome, cost: Cost) -> np.ndarray | None:
        return None if self.backlog else checked_output(outcome.rows[0, :1])

    def _reusable(self) -> int:
        return len(self.tokens) - 1


def default_pooling(runner: Runner) -> str:
    """The file's, or else what models of its kind are trained for."""
    if runner.model.pooling == "rank":
        if "scores" not in runner.tasks:
            raise ModelError("the file's pooling_type is rank, but it has no classifier; name a pooling")
        raise ValueError("this model is a reranker; use rerank, or name a pooling")
    if runner.model.pooling in (None, "none"):
        return "mean" if is_whole(runner.model, "vectors") else "last"
    return runner.model.pooling


def checked_output(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ModelError("the model's output is not finite; the weights may be damaged")
    return values
