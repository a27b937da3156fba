"""The pool of token slots that all sequences share."""

from collections.abc import Sequence

import numpy as np

RUN = 16


class SlotPool:
    """Any slot can hold any token. Aligned runs are only a preference, which keeps a sequence's keys together.

    The lowest slots go first, so that on the host only the pages in use are ever touched.
    """

    def __init__(self, size: int, taken: Sequence[int] = ()) -> None:
        self.size, self.free_count = size, size - len(taken)
        self._free = np.arange(-(-size // RUN) * RUN) < size
        self._free[list(taken)] = False

    def take(self, count: int, after: int | None = None) -> list[int]:
        """Slots for a sequence whose last one is `after`. The caller has checked `free_count`."""
        taken: list[int] = []
        slot = 0 if after is None else after + 1
        while len(taken) < count and slot % RUN and self._free[slot]:
            taken.append(slot)
            slot += 1
        self._free[taken] = False
        if missing := count - len(taken):
            runs = np.flatnonzero(self._free.reshape(-1, RUN).all(axis=1))[: -(-missing // RUN)]
            taken += (runs[:, None] * RUN + np.arange(RUN)).reshape(-1)[:missing].tolist()
            self._free[taken] = False
        if missing := count - len(taken):
            taken += np.flatnonzero(self._free)[:missing].tolist()
            self._free[taken] = False
        self.free_count -= count
        return taken

    def give_back(self, slots: list[int]) -> None:
        self._free[slots] = True
        self.free_count += len(slots)
