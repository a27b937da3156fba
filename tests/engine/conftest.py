"""Fixtures that load the small model, and the tolerance of each device."""

import pytest

from gpullm import LLM
from tests.engine.small import SHAPE
from tests.models import tiny


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("engine") / "small.gguf", SHAPE, "F32")


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("engine") / "long.gguf", "llama", keys={"context_length": 6000})


@pytest.fixture
def load(path, cuda_or_simulator):
    """Return a function that loads the small model, by default on the CPU with an exact KV cache.

    The model is closed after the test.
    """
    loaded = []

    def load(model=path, **options):
        loaded.append(LLM(model, **{"device": "cpu", "kv_cache_type": "f32", "threads": 1, **options}))
        return loaded[-1]

    yield load
    for llm in loaded:
        llm.close()


@pytest.fixture
def tolerance(device):
    """Return the device's tolerance. On CUDA, a step of more than four tokens computes in float16."""
    return 1e-4 if device == "cpu" else 3e-3
