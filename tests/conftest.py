"""Fixtures that all tests share.

Tests marked `cuda` run on the GPU or the stand-in driver if there is one, and otherwise in the simulator.
"""

import gc
import os
from pathlib import Path

import pytest
import torch

from bench.standin import process
from gpullm.backends import open_backend
from gpullm.engine.model_runner import ModelRunner
from kernels_cpu import compiler_pool
from tests import absent_packages

if os.environ.get("GPULLM_SIMULATE_CUDA") or not torch.cuda.is_available():
    # Triton reads this when it is first imported, which transformers may do before the simulator does.
    os.environ["TRITON_INTERPRET"] = "1"

os.environ.setdefault("GPULLM_CACHE", str(Path(__file__).parents[1] / ".test_cache"))
os.environ["OLLAMA_MODELS"] = os.devnull  # the models of whoever runs the tests stay out of them
os.environ.setdefault("GPULLM_TUNE_SECONDS", "0")  # on a GPU, each tiny model would be tuned

compiler_pool.MAX_PROCESSES = 1  # every core has a worker already

# numba and Triton make millions of small objects, and each full collection also walks all of torch and transformers.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def cuda_or_simulator(request, monkeypatch):
    if request.node.get_closest_marker("standin") and not process.card:
        pytest.skip("this needs `python -m bench.standin -m pytest`")
    if request.node.get_closest_marker("cuda") is None:
        monkeypatch.delenv("GPULLM_SIMULATE_CUDA", raising=False)
    elif os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "1")


@pytest.fixture(autouse=True)
def card():
    """Yield the stand-in card or None, and reset it afterwards, since the next test needs it even after a fault."""
    yield process.card
    if process.card:
        is_fault_unseen = process.card.finish()
        process.card.reset()
        assert not is_fault_unseen, "a kernel that nobody waited for had a fault"


@pytest.fixture(autouse=True)
def kernels_on_demand(request, monkeypatch):
    """Over the stand-in, have a load compile and check only its first step, unless the test is `compiles_ahead`.

    Other steps then compile as they are used. A whole load compiles every bucket, which takes most of a test's time.
    """
    marker = request.node.get_closest_marker("compiles_ahead")
    if process.card and not (marker and marker.kwargs.get("chip", process.card.chip) == process.card.chip):
        monkeypatch.setattr(ModelRunner, "_covering_keys", ModelRunner._first_keys)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def backend(device, cuda_or_simulator):
    opened = open_backend(device, threads=3)
    yield opened
    opened.close()


@pytest.fixture
def cuda(cuda_or_simulator):
    opened = open_backend("cuda")
    yield opened
    opened.close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub import serving

    with serving(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def test_data():
    if not (folder := os.environ.get("GPULLM_TEST_DATA")):
        pytest.skip("GPULLM_TEST_DATA is not set")
    return Path(folder)


def pytest_configure(config):
    config.pluginmanager.register(absent_packages)  # hooks in this file would miss the errors of other conftests


def pytest_collection_modifyitems(items):
    """Put the longest tests first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_commands.py", "test_compile.py", "test_portable.py"))


def pytest_collection_finish():
    """Hide what has been imported from the garbage collector, for the tests and servers that call it."""
    gc.freeze()
