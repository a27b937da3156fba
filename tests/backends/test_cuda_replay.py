import os

import numpy as np
import pytest

from gpullm import LLM
from tests.models import tiny

pytestmark = pytest.mark.cuda


def test_replay_equals_launching_one_by_one(tmp_path):
    """Every step has other tokens, positions, lengths and slots than the one that was captured."""
    path, results = tiny.write_mixed(tmp_path / "model.gguf"), []
    for captures in (True, False):
        with LLM(path, device="cuda") as llm, llm.sequence() as sequence:
            llm._engine._backend.captures = captures
            chunks = np.split(tiny.TOKENS[:22], np.cumsum([1, 5, 1, 2, 9, 3]))
            results.append(np.concatenate([sequence.append(chunk) for chunk in chunks]))
    assert np.isfinite(results[0]).all()
    assert np.array_equal(*results)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="only the simulator counts launches")
def test_a_decode_step_is_one_replay_and_allocates_nothing(tmp_path):
    with LLM(tiny.write_mixed(tmp_path / "model.gguf"), device="cuda") as llm, llm.sequence() as sequence:
        device = llm._engine._backend.device
        sequence.append([5])
        launched, free = device.launched, device.free_bytes()
        for token in range(3):
            sequence.append([token])
        assert (device.launched, device.replayed, device.free_bytes()) == (launched, 3, free)
