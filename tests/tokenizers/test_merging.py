import random
from itertools import pairwise, product

import pytest

from gpullm.tokenizers.merging import merge


def by_definition(word, ranks, between):
    pieces = list(word)
    while known := [(ranks[key], at) for at, key in enumerate(map(between.join, pairwise(pieces))) if key in ranks]:
        _, at = min(known)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


@pytest.mark.parametrize("between", ["", " "])
def test_short_and_long_words_are_merged_as_defined_with_ties_and_ranks_in_any_order(between):
    draw = random.Random(0)
    parts = ["".join(part) for size in (1, 2, 3) for part in product("ab", repeat=size)]
    for length in range(100):
        ranks = {between.join(pair): draw.randrange(6) for pair in product(parts, parts) if draw.random() < 0.6}
        word = "".join(draw.choices("ab", k=length))
        assert merge(word, ranks, between) == by_definition(word, ranks, between)
