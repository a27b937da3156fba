"""However a prompt gets into the cache, it gives the reference's logits."""

import numpy as np
import pytest

from tests.comparing import relative_error
from tests.engine.small import TOKENS, assert_nothing_is_held, cached_tokens, greedy, watched

PROMPT, OTHER = TOKENS[:25], TOKENS[30:43]


@pytest.fixture(params=[0, 8], ids=["full", "window"])
def overrides(request):
    return {"llama.attention.sliding_window": request.param}


@pytest.fixture
def expected(load, overrides):
    reference = load(device="reference", metadata_overrides=overrides)
    return lambda tokens: reference.sequence().append(tokens, all_logits=True)


@pytest.fixture
def llm(load, device, overrides):
    return load(device=device, metadata_overrides=overrides, context_length=32, cache_tokens=48)


@pytest.mark.parametrize("cuts", [[], [7, 8, 11], range(1, 25)], ids=["whole", "in chunks", "token by token"])
def test_however_it_is_cut(llm, expected, tolerance, cuts):
    sequence = llm.sequence()
    actual = np.concatenate([sequence.append(chunk, all_logits=True) for chunk in np.split(np.array(PROMPT), cuts)])
    assert relative_error(actual, expected(PROMPT)) < tolerance


def test_beside_others_and_from_a_reused_prefix(llm, expected, tolerance):
    """The third prompt's prefix is computed for the first, in the very step that it is used in."""
    assert cached_tokens(llm, [PROMPT[:14], OTHER, PROMPT[:18]], 2, expected, tolerance) == [0, 0, 14]
    assert cached_tokens(llm, [PROMPT, OTHER], 1, expected, tolerance) == [18, 12]


def test_many_that_decode_attend_token_by_token(llm, expected, tolerance):
    cached_tokens(llm, [[*PROMPT[:20], token] for token in range(5, 11)], 2, expected, tolerance)
    last_step = next(reversed(llm._engine.runner.programs.values())).program
    assert "attention_splits" in {call.output.tensor.op for call in last_step.calls[0]}


def test_after_preemption(llm, expected, tolerance):
    cached_tokens(llm, [PROMPT[:22], TOKENS[50:72]], 6, expected, tolerance)
    assert llm._engine.scheduler.preemptions


def test_after_a_fork_and_after_save_and_restore(llm, load, overrides, expected, tolerance, tmp_path):
    """The file goes from the device to the CPU and back."""
    with llm.sequence() as sequence:
        sequence.append(PROMPT[:17])
        with sequence.fork() as fork:
            sequence.append(OTHER[:2])
            actual = [fork.append(PROMPT[17:19], all_logits=True)]
            fork.save(tmp_path / "state")
    for model, chunk in ((load(metadata_overrides=overrides), PROMPT[19:22]), (llm, PROMPT[22:])):
        with model.sequence(state=tmp_path / "state") as restored:
            actual.append(restored.append(chunk, all_logits=True))
            restored.save(tmp_path / "state")
    assert relative_error(np.concatenate(actual), expected(PROMPT)[17:]) < tolerance
    assert_nothing_is_held(llm)


def test_a_prompt_of_several_steps_matches_beside_a_stream(load):
    llm, reference = load(context_length=700), load(context_length=700, device="reference")
    _, (_, actual) = watched(llm, [OTHER, TOKENS[:650]], greedy(1))
    assert relative_error(actual[:, 3:], reference.sequence().append(TOKENS[:650])[:, 3:]) < 1e-4
