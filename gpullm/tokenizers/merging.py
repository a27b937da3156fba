"""The heart of BPE: join the two neighbours that rank first, the leftmost of equals, until no two have a rank.

The `tokenizers` library does this faster, but takes a second to load Gemma 4's merges, and wants a list of merges,
which SentencePiece's files do not have.
"""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import pairwise


def merge(word: str, rank_of: Callable[[str], float | None], between: str) -> list[str]:
    """`rank_of` is asked for the two neighbours with `between` between them."""
    # A piece is listed where it starts, and is empty once its left neighbour has taken it.
    pieces, starts_before = [*word, ""], list(range(-1, len(word)))
    queue = [
        (rank, start, left, right)
        for start, (left, right) in enumerate(pairwise(word))
        if (rank := rank_of(f"{left}{between}{right}")) is not None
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
