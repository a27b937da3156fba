"""The end of a step's graph, which reduces the logits where they are, so that few numbers leave the device."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpullm.engine.work import GREEDY, Outcome, Work
from gpullm.graph import Tensor, ops, placeholder, state
from gpullm.graph.ops.rows import max_rows
from gpullm.graph.ops.sampling import MAX_ADJUSTMENTS, sample

_SETTINGS = 8  # in a row, as `sample` lists them


class Readout:
    """Its methods take the works of a step in the order of their rows, which starts with those that want logits."""

    def __init__(self, logits: Tensor, hidden_states: Sequence[Tensor], *, alternatives: int | None) -> None:
        rows, length = logits.shape[0], logits.length
        self._settings = placeholder("F32", (rows, _SETTINGS), length=length, name="sampler settings")
        self._adjustments = placeholder("F32", (rows * MAX_ADJUSTMENTS, 4), name="logit adjustments")
        self._targets = placeholder("I32", (rows, 1), length=length, name="targets")
        named = {
            "logits": logits,
            "picks": sample(logits, self._settings, self._adjustments, state("I32", (1, -(-logits.width // 32)))),
        }
        if alternatives is not None:
            peaks = max_rows(logits)
            normalizers = named["normalizers"] = peaks + ops.log(ops.sum_rows(ops.exp(logits - peaks)))

            def logprobs(tokens: Tensor) -> Tensor:
                return ops.reshape(ops.get_rows(logits[..., None], tokens), tokens.shape) - normalizers

            named["target_logprobs"] = logprobs(self._targets)
            named["pick_logprobs"] = logprobs(named["picks"][:, :1])
            if alternatives:
                named["best_tokens"] = ops.top_k(logits, min(alternatives, logits.width))
                named["best_logprobs"] = logprobs(named["best_tokens"])
        self._names = list(named)
        self.outputs = [*named.values(), *hidden_states]

    def inputs(self, works: Sequence[Work]) -> dict[Tensor, np.ndarray]:
        inputs = self._sampling(works)
        if "normalizers" in self._names:
            targets = [token for work in works for token in work.targets or [0] * work.tail.outputs]
            inputs[self._targets] = np.array(targets, np.int32)
        return inputs

    def fetched(self, works: Sequence[Work]) -> list[int]:
        """How many entries of each output are needed."""
        with_logits = sum(work.tail.outputs for work in works if work.wants_logits)
        rows, tokens = sum(work.tail.outputs for work in works), sum(work.tail.length for work in works)
        return [with_logits, *[rows] * (len(self._names) - 1), *[tokens] * (len(self.outputs) - len(self._names))]

    def outcomes(self, works: Sequence[Work], arrays: Sequence[np.ndarray]) -> Iterator[Outcome]:
        row = token = 0
        for work in works:
            length, outputs = work.tail.length, work.tail.outputs
            own = {name: array[row : row + outputs] for name, array in zip(self._names, arrays, strict=False)}
            yield Outcome(**own, hidden_states=[array[token : token + length] for array in arrays[len(own) :]])
            row, token = row + outputs, token + length

    def _sampling(self, works: Sequence[Work]) -> dict[Tensor, np.ndarray]:
        settings: list[tuple[float, ...]] = []
        adjustments, first = [np.empty((0, 4), np.float32)], 0
        for work in works:
            for top_k, top_p, min_p, temperature, draw, tokens, changes, _ in (
                work.chains or [GREEDY] * work.tail.outputs
            ):
                # An infinite temperature would make NaN of a banned token's weight.
                settings.append((top_k, top_p, min_p, min(max(temperature, 0), 1e38), draw, first, len(tokens), -1))
                if len(tokens):
                    adjustments.append(np.column_stack([tokens.astype(np.float32), changes]))
                    first += len(tokens)
        return {self._settings: np.array(settings, np.float32), self._adjustments: np.concatenate(adjustments)}


class Rows:
    """In place of a `Readout`, where nothing is sampled: a tensor's rows, for each token or for each output."""

    def __init__(self, tensor: Tensor, *, per_token: bool) -> None:
        self.outputs, self._per_token = [tensor], per_token

    def inputs(self, works: Sequence[Work]) -> dict[Tensor, np.ndarray]:
        return {}

    def fetched(self, works: Sequence[Work]) -> list[int]:
        return [sum(self._counts(works))]

    def outcomes(self, works: Sequence[Work], arrays: Sequence[np.ndarray]) -> Iterator[Outcome]:
        return (Outcome(rows=rows) for rows in np.split(arrays[0], np.cumsum(self._counts(works))[:-1]))

    def _counts(self, works: Sequence[Work]) -> list[int]:
        return [work.tail.length if self._per_token else work.tail.outputs for work in works]


class Effects:
    """In place of a `Readout`, for a step that only writes to the cache."""

    def __init__(self, writes: Sequence[Tensor]) -> None:
        self.outputs = list(writes)

    def inputs(self, works: Sequence[Work]) -> dict[Tensor, np.ndarray]:
        return {}

    def fetched(self, works: Sequence[Work]) -> list[int]:
        return [0] * len(self.outputs)

    def outcomes(self, works: Sequence[Work], arrays: Sequence[np.ndarray]) -> Iterator[Outcome]:
        return (Outcome() for _ in works)
