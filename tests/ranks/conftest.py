"""Fixtures that load a model on several ranks, or in this process alone."""

import pytest

from gpullm import LLM
from tests.ranks.cluster import Cluster

USUAL = {"device": "cpu", "kv_cache_type": "f32", "threads": 1}


@pytest.fixture(scope="session")
def cluster():
    started = Cluster()
    yield started
    started.close()


@pytest.fixture
def split(cluster, monkeypatch, cuda_or_simulator):
    """Return a function that loads a model on several ranks. All must end well, unless the test asks how they ended."""
    loaded = []

    def load(model, split_mode, size, **options):
        assert set(cluster.endings()) <= {"returned"}
        loaded.append(cluster.load(monkeypatch, size, model, split_mode=split_mode, **USUAL | options))
        return loaded[-1]

    yield load
    for llm in loaded:
        llm.close()
    assert set(cluster.endings()) <= {"returned"}


@pytest.fixture
def alone():
    """Return a function that loads a model in this process."""
    loaded = []

    def load(model, **options):
        loaded.append(LLM(model, **USUAL | options))
        return loaded[-1]

    yield load
    for llm in loaded:
        llm.close()
