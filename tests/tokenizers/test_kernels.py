"""Tests of the tokenizers' kernels, against each algorithm's definition on random vocabularies with many ties."""

import random
from array import array
from itertools import pairwise, product

import numpy as np
import pytest
import tokenizers

from gpullm.backends.tokenizing import NONE, Trie
from gpullm.tokenizers import merging
from gpullm.tokenizers.merging import Merger

ALPHABET = "aé🦙"
PARTS = ["".join(part) for size in (1, 2, 3, 4) for part in product(ALPHABET, repeat=size)]
UNKNOWN = len(PARTS)


def cases(count=100):
    """Yield a source of randomness, a vocabulary in random order, and a word."""
    draw = random.Random(0)
    for length in range(count):
        texts = draw.sample(PARTS, draw.randrange(1, len(PARTS)))
        yield draw, {text: token for token, text in enumerate(texts)}, "".join(draw.choices(ALPHABET, k=length))


def merged(word, ranks, joiner):
    pieces = list(word)
    while known := [(ranks[key], at) for at, key in enumerate(map(joiner.join, pairwise(pieces))) if key in ranks]:
        _, at = min(known)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


@pytest.mark.parametrize("max_uncut", [0, 1000])
@pytest.mark.parametrize("joiner", ["", " "])
def test_pairs_are_merged_as_defined_with_ties_and_ranks_in_any_order(joiner, max_uncut, monkeypatch):
    monkeypatch.setattr(merging, "_MAX_UNCUT", max_uncut)
    for draw, ids, word in cases():
        pairs = [joiner.join([text[:cut], text[cut:]]) for text in ids for cut in range(1, len(text))]
        ranks = {pair: draw.randrange(6) for pair in pairs if draw.random() < 0.8}
        merger, expected = Merger(ids, Trie.of_ids(ids), Trie.of_ids(ranks), range(1000, 1256), joiner), []
        for piece in merged(word, ranks, joiner) + merged("aaa", ranks, joiner):
            expected += [ids[piece]] if piece in ids else [1000 + byte for byte in piece.encode()]
        assert merger.encode(list(filter(None, [word, "aaa"]))) == expected


def test_the_longest_token_is_taken_at_each_place():
    for _, ids, word in cases():
        expected, rest = [], word
        while rest:
            text = max(filter(rest.startswith, ids), key=len, default=rest[0])
            expected += [ids[text]] if text in ids else [UNKNOWN] * len(text.encode())
            rest = rest[len(text) :]
        assert Trie.of_ids(ids).longest_match(word, UNKNOWN) == expected


def test_the_best_path_is_that_of_the_tokenizers_package():
    for draw, ids, word in cases():
        scores = [-float(draw.randrange(4)) for _ in ids]
        theirs = tokenizers.models.Unigram([*zip(ids, scores, strict=True), ("?", 0.0)], len(ids))
        ours = Trie.of_ids(ids).best_path(word, array("d", [min(scores) - 10, *scores]), len(ids))
        assert ours == [token.id for token in theirs.tokenize(word)]


def test_a_word_s_mark_may_be_a_token_of_its_own():
    trie = Trie.of_ids({"▁": 0, "!": 1, "a": 2})
    assert trie.word_pieces("!a" * 1000, "▁", UNKNOWN, 9) == [0, 1, 0, 2] * 1000
    assert trie.word_pieces("aa aa  ab aaa", "▁", UNKNOWN, 3) == [2, 2, 0, 2, 2, UNKNOWN, UNKNOWN]


def test_the_last_of_equal_keys_counts_and_an_empty_or_invalid_one_never_matches():
    trie = Trie.of_texts(["", "a", "ab", "a", "\udcc3", "\udcff"], range(6))
    assert trie.longest_match("aabé", NONE) == [3, 2, NONE, NONE]
    assert trie.mapped(np.arange(6) * 10).longest_match("aab", NONE) == [30, 20]
    assert Trie.of_ids({}).longest_match("a", NONE) == [NONE]
