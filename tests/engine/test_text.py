from itertools import pairwise

import numpy as np
import pytest

from gpullm.engine.output import Detokenizer


def streamed(pieces, stops):
    stream, text = Detokenizer(stops, {}), ""
    for index, piece in enumerate(pieces):
        text += stream.add(piece, is_last=index == len(pieces) - 1)
        if stream.has_stopped:
            break
    return text


@pytest.mark.parametrize(
    ("output", "stops", "expected"),
    [
        (b"red green blue", ["en bl"], "red gre"),
        (b"go north", ["northwest"], "go north"),
        (b"aaab!", ["aab"], "a"),
        ("one 🦙 two 東京".encode(), ["京", "three"], "one 🦙 two 東"),
        ("a 🦙".encode()[:-1], [], "a \ufffd"),
    ],
)
def test_the_text_is_the_same_however_it_is_cut(output, stops, expected):
    random = np.random.default_rng(0)
    for _ in range(50):
        cuts = [0, *sorted(random.integers(0, len(output), random.integers(8))), len(output)]
        assert streamed([output[start:stop] for start, stop in pairwise(cuts)], stops) == expected


def test_text_is_held_no_longer_than_it_must_be():
    stream = Detokenizer(["northwest"], {})
    assert [stream.add(piece) for piece in (b"go nor", b"th", b"!")] == ["go ", "", "north!"]


@pytest.mark.parametrize(
    ("stop", "text"), [("<|a|>", "Yes.\n"), ("\n<|a|>us", "Yes."), ("<|a|>x", "Yes.\nuser"), ("<|b|>", "Yes.\nuser")]
)
def test_a_stop_string_may_name_a_control_token(stop, text):
    stream, said = Detokenizer([stop], {"<|a|>": 1, "<|b|>": 2}), ""
    for token, data in ((5, b"Yes."), (6, b"\n"), (1, b""), (7, b"user")):
        said += "" if stream.has_stopped else stream.add(data, token, is_last=token == 7)
    assert said == text
