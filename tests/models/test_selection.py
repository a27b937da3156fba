"""The last layer computes only the rows that need logits."""

import numpy as np
import pytest

from bench.synthetic import Shape, write_model
from gpullm import LLM
from tests.comparing import relative_error


@pytest.mark.parametrize("experts", [0, 3])
def test_a_prompt_runs_one_token_through_the_last_feed_forward(tmp_path, experts):
    shape = Shape(
        2, 64, 96, heads=2, key_heads=1, vocabulary=300, context=64, experts=experts, used_experts=experts // 2
    )
    with LLM(write_model(tmp_path / "model.gguf", shape, "F32"), device="cpu", kv_cache_type="f32") as llm:
        whole = llm.sequence().append(np.arange(40), all_logits=True)
        assert relative_error(llm.sequence().append(np.arange(40)), whole[-1:]) < 1e-5
        (calls,) = next(reversed(llm._engine.runner.programs.values())).program.calls
    tokens = {inputs[0].tensor.name: output.tensor.shape[0] for output, inputs in calls}
    down = "ffn_down_exps" if experts else "ffn_down"
    names = f"0.{down}", "1.attn_k", "1.attn_output", f"1.{down}"
    assert [tokens[f"blk.{name}.weight"] for name in names] == [64, 64, 1, 1]
