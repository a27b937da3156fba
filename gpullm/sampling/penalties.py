"""The repeat, frequency and presence penalties."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import chain, islice

import numpy as np

from gpullm.sampling.candidates import Candidates, Stage
from gpullm.sampling.settings import Settings


class Penalties(Stage):
    """Keeps a table with a row (bias, repeat, subtracted) for each token that is in the window or has a bias.

    A token changes at most two rows. The biases are there for `table` alone: on the host they precede the chain.
    """

    def __init__(self, settings: Settings, history: Sequence[int], biases: Mapping[int, float]) -> None:
        self._settings, self._biases, self._span = settings, biases, settings.repeat_last_n
        self._window = deque(np.asarray(history[-self._span :] if self._span > 0 else history).tolist())
        self._counts = Counter(self._window)
        self._slots = {token: slot for slot, token in enumerate({**biases, **self._counts})}
        self._tokens = np.array(list(self._slots), np.int32)
        rows = [self._row(token, self._counts[token]) for token in self._slots]
        self._rows = np.array(rows, np.float32).reshape(-1, 3)

    @property
    def table_size(self) -> int:
        return len(self._slots)

    def __call__(self, candidates: Candidates) -> Candidates:
        positions, present = candidates.find(self._tokens[: len(self._slots)])
        _, repeat, subtracted = self._rows[: len(self._slots)][present].T
        logits = candidates.logits[positions]
        candidates.logits[positions] = np.where(logits > 0, logits / repeat, logits * repeat) - subtracted
        return candidates

    def accept(self, token: int) -> None:
        self._window.append(token)
        self._count(token, 1)
        if 0 < self._span < len(self._window):
            self._count(self._window.popleft(), -1)

    def table(self, assumed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the tokens and rows as they would be after `assumed`, though with rows that no longer act."""
        size = len(self._slots)
        if not len(assumed):
            return self._tokens[:size].copy(), self._rows[:size].copy()
        changes = dict.fromkeys(assumed, 0)
        for token in assumed:
            changes[token] += 1
        leaving = max(len(self._window) + len(assumed) - self._span, 0) if self._span > 0 else 0
        for token in islice(chain(self._window, assumed), leaving):
            changes[token] = changes.get(token, 0) - 1
        tokens, rows = self._copy(size + len(changes))
        for token, change in changes.items():
            if (slot := self._slots.get(token)) is None:
                slot, size = size, size + 1
            tokens[slot], rows[slot] = token, self._row(token, self._counts[token] + change)
        return tokens[:size], rows[:size]

    def _row(self, token: int, count: int) -> tuple[float, float, float]:
        bias, settings = self._biases.get(token, 0.0), self._settings
        if not count:
            return bias, 1.0, 0.0
        return bias, settings.repeat_penalty, count * settings.frequency_penalty + settings.presence_penalty

    def _count(self, token: int, change: int) -> None:
        self._counts[token] += change
        if self._counts[token] or token in self._biases:
            if len(self._slots) == len(self._tokens):
                self._tokens, self._rows = self._copy(2 * len(self._slots) + 1)
            slot = self._slots.setdefault(token, len(self._slots))
            self._tokens[slot], self._rows[slot] = token, self._row(token, self._counts[token])
            return
        del self._counts[token]
        slot, last = self._slots.pop(token), len(self._slots)
        if slot != last:
            self._tokens[slot], self._rows[slot] = self._tokens[last], self._rows[last]
            self._slots[int(self._tokens[slot])] = slot

    def _copy(self, capacity: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, rows, size = np.empty(capacity, np.int32), np.empty((capacity, 3), np.float32), len(self._slots)
        tokens[:size], rows[:size] = self._tokens[:size], self._rows[:size]
        return tokens, rows
