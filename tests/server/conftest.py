"""Fixtures for small models, and for clients of the servers that run them."""

import pytest

from gpullm import LLM, SamplingParams
from tests.cli.conftest import vision_model  # noqa: F401
from tests.models import tiny
from tests.server.serving import serving, write_small

EXACT = {"device": "cpu", "kv_cache_type": "f32", "threads": 1}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("server") / "small.gguf")


@pytest.fixture(scope="module")
def llm(small):
    with LLM(small, max_sequences=4, **EXACT) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as opened:
        yield opened


@pytest.fixture(scope="module")
def reranker():
    with LLM(tiny.path("bert-reranker"), device="reference", context_length=64) as loaded, serving(loaded) as opened:
        yield loaded, opened


@pytest.fixture(scope="module")
def vision(vision_model):  # noqa: F811
    """Yield a tiny vision model and a client of its server, whose replies are two tokens long."""
    short = SamplingParams(max_tokens=2)
    with LLM(vision_model, max_sequences=4, **EXACT) as loaded, serving(loaded, defaults=short) as opened:
        yield loaded, opened
