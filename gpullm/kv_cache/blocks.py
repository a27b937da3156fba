"""Blocks: the units in which prefixes are kept outside the pool, and the hashes that name them.

A block has one cache group's rows for a run of tokens that crosses no multiple of `BLOCK_TOKENS`. Its key is a hash of
all tokens up to its end, so prefixes that start alike share blocks, and one that grows only adds some. A sequence can
resume from any length for which each group has the rows that it needs: all, a window of them, or one state.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpullm.kv_cache.spec import FULL, CacheSpec

BLOCK_TOKENS = 32


class Rows(NamedTuple):
    """The rows of one cache group for some of a sequence's entries."""

    spec: CacheSpec
    entries: range


class Block(NamedTuple):
    """Rows, with the key that they are stored under."""

    key: bytes
    spec: CacheSpec
    entries: range


class BlockChain:
    """The blocks of one list of tokens, which may grow. `root` stands for all else that their values depend on."""

    def __init__(self, root: bytes, tokens: Sequence[int], specs: Sequence[CacheSpec], encoder_length: int = 0) -> None:
        """Name the blocks of the full group, and of the groups with these `specs`."""
        self._tokens, self.specs, self._encoder_length = tokens, specs, encoder_length
        self._hashes = [hashlib.sha256(root).digest()]  # of the tokens before each multiple of the block size

    def block(self, spec: CacheSpec, entries: range) -> Block:
        """Return the block that has exactly these rows."""
        index = entries.start // BLOCK_TOKENS
        while len(self._hashes) <= index:
            self._hashes.append(self._hash(len(self._hashes) - 1, len(self._hashes) * BLOCK_TOKENS))
        name = f"{spec.kind} {spec.window} {len(entries)}".encode()
        return Block(hashlib.sha256(self._hash(index, entries.stop) + name).digest(), spec, entries)

    def find(self, rows: Rows, has: Callable[[Block], bool]) -> Block | None:
        """Return a block that `has` accepts, and that includes these rows."""
        spec, entries = rows
        start = entries.start - entries.start % BLOCK_TOKENS
        whole = range(start, min(start + BLOCK_TOKENS, len(self._tokens)))
        choices = [entries] if spec.kind == "recurrent" else dict.fromkeys([whole, range(start, entries.stop), entries])
        return next(filter(has, (self.block(spec, choice) for choice in choices)), None)

    def needed(self, spec: CacheSpec, length: int) -> Iterator[Rows]:
        """Yield, block by block, the rows of a group that a sequence needs to go on from this length."""
        return cut(spec, range(0 if spec == FULL else max(self._encoder_length, length - (spec.window or 1)), length))

    def longest(self, shortest: int, limit: int, is_there: Callable[[Rows], bool]) -> int:
        """Return the longest length in a range for which all that is needed is there, or else 0."""
        gap = next((rows for rows in cut(FULL, range(limit)) if not is_there(rows)), None)
        length = gap.entries.stop - 1 if gap else limit
        while length >= max(shortest, self._encoder_length, 1):
            last = Rows(FULL, range((length - 1) // BLOCK_TOKENS * BLOCK_TOKENS, length))
            wanted = ((at, rows) for spec in self.specs for at, rows in enumerate(self.needed(spec, length)))
            if missing := next((one for one in wanted if not is_there(one[1])), None):
                # A shorter sequence's window starts earlier, so it has the same gap, unless that was at the start.
                length = missing[1].entries.stop - 1 if missing[0] else length - 1
            elif is_there(last):
                return length
            else:
                length -= 1
        return 0

    def _hash(self, index: int, stop: int) -> bytes:
        tokens = array("q", self._tokens[index * BLOCK_TOKENS : stop])
        return hashlib.sha256(self._hashes[index] + tokens.tobytes()).digest()


def cut(spec: CacheSpec, entries: range) -> Iterator[Rows]:
    """Yield a group's rows for these entries, cut at each multiple of the block size."""
    start = entries.start
    while start < entries.stop:
        stop = min(entries.stop, start - start % BLOCK_TOKENS + BLOCK_TOKENS)
        yield Rows(spec, range(start, stop))
        start = stop
