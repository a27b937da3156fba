"""Which slot has the keys and values of a token, given all that came before it."""

import itertools
from collections.abc import Hashable

Prefix = Hashable
"""Names a run of tokens from a sequence's start. The empty run is named by whatever else changes the keys."""


class PrefixIndex:
    """A trie with a token and its slot on each edge.

    A name is never given twice, so what follows a forgotten token can never be found again by mistake.
    """

    def __init__(self) -> None:
        self._edges: dict[tuple[Prefix, int], tuple[Prefix, int]] = {}
        self._edge_of: dict[int, tuple[Prefix, int]] = {}
        self._names = itertools.count()

    def __contains__(self, slot: int) -> bool:
        return slot in self._edge_of

    def find(self, prefix: Prefix, token: int) -> tuple[Prefix, int] | None:
        """The longer prefix, and its last slot."""
        return self._edges.get((prefix, token))

    def add(self, prefix: Prefix, token: int, slot: int) -> tuple[Prefix, int | None]:
        """The longer prefix, and the slot that had the same token until now, if one did."""
        longer, displaced = self.find(prefix, token) or (next(self._names), None)
        if displaced is not None:
            del self._edge_of[displaced]
        self._edges[prefix, token] = longer, slot
        self._edge_of[slot] = prefix, token
        return longer, displaced

    def forget(self, slot: int) -> None:
        if edge := self._edge_of.pop(slot, None):
            del self._edges[edge]
