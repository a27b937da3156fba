"""`LLM.hidden_states` gives what a sequence does, for many prompts at once."""

import numpy as np
import pytest

from gpullm import ContextOverflowError
from tests.comparing import relative_error
from tests.engine.small import IDS, SHAPE, TOKENS, assert_nothing_is_held, greedy, watched, write_control_vector
from tests.models import tiny

PROMPTS = [TOKENS[:40], TOKENS[:1], TOKENS[:23], TOKENS[50:59]]


def test_a_batch_gives_each_prompt_s_own_states(load, tmp_path, device, tolerance):
    llm, layers = load(batch_tokens=16, max_sequences=3, device=device), [-1, 0, 0]
    adapters = [llm.load_adapter(write_control_vector(tmp_path / "control.gguf", SHAPE))] * (device == "cpu")
    for prompt, states in zip(PROMPTS, llm.hidden_states(PROMPTS, layers=layers, adapters=adapters), strict=True):
        with llm.sequence(adapters=adapters) as sequence:
            expected = sequence.hidden_states(prompt, layers=layers)
        assert (states.shape, states.dtype) == (expected.shape, np.float32)
        assert relative_error(np.concatenate(states), np.concatenate(expected)) < tolerance
    assert_nothing_is_held(llm)


def test_pooling_gives_one_array(load):
    llm = load(batch_tokens=16)
    whole = llm.hidden_states(PROMPTS, layers=[1, 0])
    for pooling, pool in {"mean": lambda x: x.mean(1), "cls": lambda x: x[:, 0], "last": lambda x: x[:, -1]}.items():
        pooled = llm.hidden_states(PROMPTS, layers=[1, 0], pooling=pooling)
        np.testing.assert_allclose(pooled, np.stack(list(map(pool, whole))), atol=1e-5, strict=True)
    assert llm.hidden_states([], layers=[0], pooling="mean").shape == (0, 1, SHAPE.width)


def test_an_early_layer_leaves_a_whole_prefix(load):
    (llm := load()).hidden_states([TOKENS[:20]], layers=[0])
    (completion,), logits = watched(llm, [TOKENS[:21]], greedy(1))
    assert completion.usage.cached_tokens == 20
    assert np.array_equal(logits, watched(load(), [TOKENS[:21]], greedy(1))[1])


def test_an_encoder_gives_its_states(load):
    llm, prompts = load(tiny.path("bert"), device="reference"), [IDS[:9], IDS[3:7]]
    last = np.concatenate([states[0] for states in llm.hidden_states(prompts, layers=[-1])])
    assert np.array_equal(last, llm.embed(prompts, pooling="none", normalize=False))


def test_bad_arguments_are_named(load):
    llm = load()
    for prompts, options, error, message in [
        ("text", {}, TypeError, "prompts must be a list"),
        ([[5], []], {}, ValueError, "prompt 1 has no tokens"),
        ([TOKENS[:65]], {}, ContextOverflowError, "prompt 0 has 65 tokens"),
        ([[5]], {"layers": [2]}, ValueError, "a layer must be at most 1"),
        ([[5]], {"pooling": "max"}, ValueError, "pooling must be one of"),
    ]:
        with pytest.raises(error, match=message):
            llm.hidden_states(prompts, **{"layers": [0], **options})
