"""The prefix cache, which finds the slot of a token that was already computed after the same tokens."""

import itertools
from collections.abc import Hashable

Prefix = Hashable
"""The name of a run of tokens from a sequence's start. The empty run is named by whatever else changes the keys."""


class PrefixCache:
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
        """Return the prefix that is one token longer, and that token's slot."""
        return self._edges.get((prefix, token))

    def insert(self, prefix: Prefix, token: int, slot: int) -> tuple[Prefix, int | None]:
        """Add a token to a prefix. Return the longer prefix, and any slot that had the same token until now."""
        longer, displaced = self.find(prefix, token) or (next(self._names), None)
        if displaced is not None:
            del self._edge_of[displaced]
        self._edges[prefix, token] = longer, slot
        self._edge_of[slot] = prefix, token
        return longer, displaced

    def remove(self, slot: int) -> None:
        if edge := self._edge_of.pop(slot, None):
            del self._edges[edge]
