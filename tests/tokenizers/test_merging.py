"""Tests of the BPE merge loop."""

import random
from itertools import pairwise, product

import pytest

from gpullm.tokenizers import merging
from gpullm.tokenizers.merging import merge


def by_definition(word, ranks, between):
    pieces = list(word)
    while known := [(ranks[key], at) for at, key in enumerate(map(between.join, pairwise(pieces))) if key in ranks]:
        _, at = min(known)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


@pytest.mark.parametrize("stretch", [1, 7, 1024])
@pytest.mark.parametrize("between", ["", " "])
def test_short_and_long_words_are_merged_as_defined_with_ties_and_ranks_in_any_order(between, stretch, monkeypatch):
    monkeypatch.setattr(merging, "_CHUNK", stretch)
    draw = random.Random(0)
    parts = ["".join(part) for size in (1, 2, 3) for part in product("ab", repeat=size)]
    for length in range(100):
        ranks = {between.join(pair): draw.randrange(6) for pair in product(parts, parts) if draw.random() < 0.6}
        word = "".join(draw.choices("ab", k=length))
        assert merge(word, ranks, between) == by_definition(word, ranks, between)


def test_a_word_s_last_character_can_change_all_its_pieces(monkeypatch):
    monkeypatch.setattr(merging, "_CHUNK", 10)
    word = "".join(map(chr, range(200, 301)))
    ranks = {left + right: -at for at, (left, right) in enumerate(pairwise(word))}
    assert merge(word, ranks, "") == by_definition(word, ranks, "")
