"""The bound on how much work the server holds at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpullm.server.failures import Failure


class Places:
    """A request takes one on arrival, and one for each further completion when its body has said how many."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._taken = capacity, 0

    @contextmanager
    def holding(self, count: int, *, held: int = 0) -> Iterator[None]:
        """So many, of which some are `held` already. One free place will do, or a large `n` might never get in."""
        if count > held and self._taken - held >= self._capacity:
            raise Failure(429, f"all {self._capacity} places of the server are taken; try again", code="queue_full")
        self._taken += count - held
        try:
            yield
        finally:
            self._taken -= count - held
