"""The BPE merge loop: join the best-ranked adjacent pair, the leftmost on a tie, until no pair has a rank.

The `tokenizers` library does this faster, but is slow to load merges, of which Gemma 4 has very many. It also wants a
list of them, which SentencePiece's files do not have.
"""

from collections.abc import Mapping
from heapq import heapify, heappop, heappush
from itertools import pairwise

_NO_RANK = 1 << 29  # above any rank, and still a small integer to Python
_SHORT = 24
_CHUNK = 1024


def merge(word: str, ranks: Mapping[str, int], between: str) -> list[str]:
    """Return a word's pieces after all merges. A pair's key in `ranks` is its two pieces joined by `between`."""
    return (_by_scanning if len(word) <= _SHORT else _by_chunks)(word, ranks, between)


def _by_scanning(word: str, ranks: Mapping[str, int], between: str) -> list[str]:
    """Merge by scanning for the best pair. That is quadratic, but faster than a heap on a typical word."""
    rank_of, pieces = ranks.get, list(word)
    with_next = [rank_of(pair, _NO_RANK) for pair in map(between.join, pairwise(word))]
    with_next.append(_NO_RANK)
    while (best := min(with_next)) != _NO_RANK:
        at = with_next.index(best)
        pieces[at] = joined = pieces[at] + pieces.pop(at + 1)
        del with_next[at]
        if at + 1 < len(pieces):
            with_next[at] = rank_of(f"{joined}{between}{pieces[at + 1]}", _NO_RANK)
        if at:
            with_next[at - 1] = rank_of(f"{pieces[at - 1]}{between}{joined}", _NO_RANK)
    return pieces


def _by_chunks(word: str, ranks: Mapping[str, int], between: str) -> list[str]:
    """Merge a long word in chunks. One heap for megabytes would take gigabytes, and more than linear time.

    Pieces are right if each two neighbours, merged alone, come out as they are. So a chunk is merged with the last
    few pieces, and once the first of those has stayed as it was, so have all before it.
    """
    pieces: list[str] = []
    for start in range(0, len(word), _CHUNK):
        overlap = 2
        while True:
            kept = max(len(pieces) - overlap, 0)
            ending = _by_queue("".join(pieces[kept:]) + word[start : start + _CHUNK], ranks, between)
            if not kept or ending[0] == pieces[kept]:
                break
            overlap *= 2
        pieces[kept:] = ending
    return pieces


def _by_queue(word: str, ranks: Mapping[str, int], between: str) -> list[str]:
    # A piece is listed where it starts, and is empty once its left neighbour has taken it.
    rank_of, pieces, starts_before = ranks.get, [*word, ""], list(range(-1, len(word)))
    queue = [
        (rank, start, word[start], word[start + 1])
        for start, rank in enumerate(map(rank_of, map(between.join, pairwise(word))))
        if rank is not None
    ]
    heapify(queue)
    while queue:
        _, start, left, right = heappop(queue)
        if pieces[start] != left or pieces[middle := start + len(left)] != right:
            continue
        pieces[start] = joined = left + right
        pieces[middle], starts_before[end := start + len(joined)] = "", start
        if (right := pieces[end]) and (rank := rank_of(f"{joined}{between}{right}")) is not None:
            heappush(queue, (rank, start, joined, right))
        if start and (rank := rank_of(f"{(left := pieces[starts_before[start]])}{between}{joined}")) is not None:
            heappush(queue, (rank, start - len(left), left, joined))
    return list(filter(None, pieces))
