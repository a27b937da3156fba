"""Finding tokens in a word without a trie, which would take seconds to build in Python."""

from collections.abc import Iterable, Mapping


def reaches(tokens: Iterable[str]) -> dict[str, int]:
    """For each two characters, the length of the longest token that starts with them."""
    return {token[:2]: len(token) for token in sorted(tokens, key=len)}


class LongestFirst:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids, self._reaches = ids, reaches(ids)

    def __call__(self, word: str) -> list[int]:
        """The longest token that starts the word, then the rest likewise. A character that starts none gives -1."""
        ids, tokens, start = self._ids, [], 0
        while start < len(word):
            piece = word[start : start + self._reaches.get(word[start : start + 2], 1)]
            while piece not in ids and len(piece) > 1:
                piece = piece[:-1]
            tokens.append(ids.get(piece, -1))
            start += len(piece)
        return tokens
