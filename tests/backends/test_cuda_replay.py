import os

import numpy as np
import pytest

from bench.synthetic import Shape, write_llama
from gpullm import LLM

pytestmark = pytest.mark.cuda


@pytest.fixture
def path(tmp_path):
    return write_llama(
        tmp_path / "model.gguf", Shape(2, 128, 160, heads=2, key_heads=1, vocabulary=270, context=64), "Q4_0"
    )


def test_replay_equals_launching_one_by_one(path):
    """Each bucket's second step has other tokens, positions, lengths and slots than the one that was captured."""
    results = []
    for captures in (True, False):
        with LLM(path, device="cuda") as llm, llm.sequence() as sequence:
            llm._engine.devices.chosen[0].captures = captures
            chunks = np.split(np.arange(21), np.cumsum([1, 5, 1, 2, 9]))
            results.append(np.concatenate([sequence.append(chunk) for chunk in chunks]))
    assert np.isfinite(results[0]).all()
    assert np.array_equal(*results)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="only the simulator counts launches")
def test_a_decode_step_is_one_replay_and_allocates_nothing(path):
    with LLM(path, device="cuda") as llm, llm.sequence() as sequence:
        device = llm._engine.devices.chosen[0].device
        sequence.append([5])
        launched, free = device.launched, device.free_bytes()
        for token in range(3):
            sequence.append([token])
        assert (device.launched, device.replayed, device.free_bytes()) == (launched, 3, free)
