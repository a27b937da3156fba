"""Greedy longest-match tokenization, as in WordPiece and RWKV."""

from collections.abc import Mapping

from gpullm.tokenizers.vocabulary import check_token_length

NO_TOKEN = -1


class LongestMatch:
    """A longest-match tokenizer. A table of every token prefix serves as a trie, and most of it is already built."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        check_token_length(max(map(len, ids), default=0))  # the table grows with its square
        self._starts = starts = dict(ids)
        for text in ids:
            while (text := text[:-1]) and text not in starts:
                starts[text] = NO_TOKEN

    def __call__(self, word: str) -> list[int]:
        """Return the longest token that starts the word, and so on. A character that starts none gives `NO_TOKEN`."""
        find, tokens, start, length = self._starts.get, [], 0, len(word)
        if word and (token := find(word, NO_TOKEN)) != NO_TOKEN:
            return [token]
        while start < length:
            token, end, stop = NO_TOKEN, start + 1, start + 1
            while stop <= length and (found := find(word[start:stop])) is not None:
                if found != NO_TOKEN:
                    token, end = found, stop
                stop += 1
            tokens.append(token)
            start = end
        return tokens
