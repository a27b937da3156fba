import json
from functools import partial

import numpy as np
import pytest

from gpullm import LLM
from tests.models import tiny

TEXTS = ["one", "", "naïve"]


@pytest.fixture
def embed(command_line):
    return partial(command_line, "embed", tiny.path("nomic-bert"), "-dev", "cpu")


def expected(texts=TEXTS, **options):
    with LLM(tiny.path("nomic-bert"), device="cpu") as llm:
        return llm.embed(texts, **options)


def rows(output):
    return np.loadtxt(output.splitlines(), ndmin=2)


def test_each_line_gets_a_row(embed):
    output = embed(stdin="\r\n".join([*TEXTS * 30, "", ""]).encode("utf-16"))[1]
    np.testing.assert_allclose(rows(output), expected(TEXTS * 30), atol=1e-5)


def test_another_separator_and_pooling(embed):
    output = embed("-p", "a\nb|c", "-p", "d", "--embd-separator", "|", "--pooling", "none", "--embd-normalize", -1)[1]
    assert np.array_equal(rows(output).astype("f4"), expected(["a\nb", "c", "d"], pooling="none", normalize=False))


@pytest.mark.parametrize(("norm", "order", "length"), [(0, np.inf, 32760), (1, 1, 1), (300, 300, 1)])
def test_the_norms(embed, norm, order, length):
    vectors = expected().astype(float)
    wanted = vectors * length / np.linalg.norm(vectors, order, axis=1, keepdims=True)
    np.testing.assert_allclose(rows(embed("-p", "\n".join(TEXTS), "--embd-normalize", norm)[1]), wanted, rtol=1e-5)


def test_the_json_formats(embed):
    array, plain, more = (
        json.loads(embed("-p", "\n".join(TEXTS), "--embd-output-format", name)[1])
        for name in ("array", "json", "json+")
    )
    np.testing.assert_allclose(array, expected(), atol=1e-6)
    np.testing.assert_allclose(more.pop("cosineSimilarity"), expected() @ expected().T, atol=1e-6)
    assert more == plain
    assert plain["data"][2] == {"object": "embedding", "index": 2, "embedding": array[2]}


@pytest.mark.parametrize(("text", "message"), [("a\n" + "a " * 99, "text 2 has"), ("\n\n", "no text to embed")])
def test_a_mistake_is_one_clear_line(refusal, text, message):
    assert message in refusal("embed", tiny.path("nomic-bert"), "-dev", "cpu", "-c", 16, "-p", text)
