"""The last layers compute only the rows that need logits."""

import numpy as np
import pytest

from bench.shapes import Shape
from gpullm import LLM
from tests.comparing import relative_error
from tests.engine.small import greedy, watched
from tests.models import tiny
from tests.models.tiny import write_model


def tokens_by_matrix(llm):
    """In the latest Program."""
    (calls,) = next(reversed(llm._engine.runner.programs.values())).program.calls
    return {inputs[0].tensor.name: output.tensor.shape[0] for output, inputs in calls}


@pytest.mark.parametrize("experts", [0, 3])
def test_a_prompt_runs_one_token_through_the_last_feed_forward(tmp_path, experts):
    shape = Shape(
        2, 64, 96, heads=2, kv_heads=1, vocabulary=300, context=64, experts=experts, used_experts=experts // 2
    )
    with LLM(write_model(tmp_path / "model.gguf", shape, "F32"), device="cpu", kv_cache_type="f32") as llm:
        whole = llm.sequence().append(np.arange(40), all_logits=True)
        assert relative_error(llm.sequence().append(np.arange(40)), whole[-1:]) < 1e-5
        tokens = tokens_by_matrix(llm)
    down = "ffn_down_exps" if experts else "ffn_down"
    names = f"0.{down}", "1.attn_k", "1.attn_output", f"1.{down}"
    assert [tokens[f"blk.{name}.weight"] for name in names] == [64, 64, 1, 1]


def test_a_prompt_runs_one_token_through_the_layers_that_share_a_cache():
    with LLM(tiny.path("gemma4"), device="cpu", kv_cache_type="f32") as llm:
        llm.sequence().append(np.arange(40))
        tokens = tokens_by_matrix(llm)
    names = "1.attn_q", "1.ffn_down", "2.attn_q", "3.attn_output"
    assert [tokens[f"blk.{name}.weight"] for name in names] == [64, 1, 1, 1]


def test_several_prompts_in_one_step_keep_their_own_rows_in_those_layers(device):
    prompts = [list(range(start, start + length)) for start, length in ((5, 40), (50, 3), (60, 30))]
    with LLM(tiny.path("gemma4"), device=device, kv_cache_type="f32") as llm:
        _, seen = watched(llm, prompts, greedy(1))
        assert any(bucket.tokens > bucket.outputs > 1 for bucket in llm._engine.runner.programs)
    with LLM(tiny.path("gemma4"), device="reference", kv_cache_type="f32") as llm:
        alone = [llm.sequence().append(prompt, all_logits=True)[-1] for prompt in prompts]
    # `greedy` bans the end token.
    error = relative_error(np.concatenate(seen)[:, 3:], np.stack(alone)[:, 3:])
    assert error < (3e-3 if device == "cuda" else 1e-4)
