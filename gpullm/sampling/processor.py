"""A user's own function of the logits."""

from collections.abc import Callable, Sequence

import numpy as np

from gpullm.sampling.candidates import HUGE


class Processor:
    def __init__(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], history: Sequence[int]) -> None:
        self._function, self._tokens, self._count = function, np.array(history, np.int32), len(history)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """The result is a copy, since the chain changes it and the user may hold on to theirs."""
        tokens = self._tokens[: self._count]
        tokens.flags.writeable = False
        returned = self._function(tokens, logits)
        if (result := np.asarray(returned)).dtype.kind not in "fiu":
            raise TypeError(f"logits_processor must return an array of numbers, not {type(returned).__name__}")
        if result.shape != logits.shape:
            raise ValueError(f"logits_processor must return the shape {logits.shape}, not {result.shape}")
        # Processors ban with the least float and force with the greatest, which a penalty would make overflow.
        with np.errstate(over="ignore"):
            result = np.minimum(result.astype(np.float32, copy=False), HUGE)
        result[result < -HUGE] = -np.inf
        return result

    def accept(self, token: int) -> None:
        if self._count == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, self._count + 1))
        self._tokens[self._count] = token
        self._count += 1
