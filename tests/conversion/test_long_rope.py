"""LongRoPE takes its factors by a sequence's length, as transformers does. Here the long ones begin after 16 tokens."""

import numpy as np
import pytest

from gpullm import LLM, UnsupportedError
from tests.checkpoints import logits_of
from tests.comparing import relative_error
from tests.conversion.cases import CASES
from tests.engine.small import IDS, assert_nothing_is_held, greedy, watched


@pytest.fixture(scope="module", params=[None, 6], ids=["whole", "windowed"])
def checkpoint(request, tmp_path_factory):
    case, folder = CASES["phi3-long"], tmp_path_factory.mktemp("long") / "model"
    return f"{folder}:F32", case._replace(settings=case.settings | {"sliding_window": request.param}).save(folder)


@pytest.fixture
def load(checkpoint):
    return lambda **options: LLM(checkpoint[0], device="reference", kv_cache_type="f32", **options)


@pytest.fixture
def error(checkpoint):
    """Return the error of the logits after a whole text.

    The first tokens are left out, since `greedy` bans the end tokens.
    """
    return lambda logits, tokens: relative_error(
        logits[..., 3:].reshape(1, -1), logits_of(checkpoint[1], tokens)[-1:, 3:]
    )


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_requests_of_every_length_in_one_batch(load, error, draft):
    prompts, params = [IDS[:length] for length in (3, 12, 16, 17, 30)], greedy(8, logit_bias={260: 30.0})
    with load(draft=draft) as llm:
        for _ in range(2):  # the second time from the prefix cache, which has both kinds of keys
            for prompt, completion, rows in zip(prompts, *watched(llm, prompts, params), strict=True):
                for count, logits in enumerate(rows):
                    logits[260] -= 30 * (logits[260] > 20)
                    assert error(logits, prompt + completion.tokens[:count]) < 1e-4
        assert_nothing_is_held(llm)


def test_a_sequence_changes_sides_both_ways_and_leaves_its_fork_alone(load, error, tmp_path):
    with load() as llm, llm.sequence() as sequence:
        assert error(sequence.append(IDS[:14]), IDS[:14]) < 1e-4
        fork = sequence.fork()
        assert error(sequence.append(IDS[14:20]), IDS[:20]) < 1e-4
        assert error(fork.append(IDS[14:16]), IDS[:16]) < 1e-4
        sequence.save(tmp_path / "state")
        assert error(llm.sequence(state=tmp_path / "state").append([7]), [*IDS[:20], 7]) < 1e-4
        assert fork.generate([], greedy(5)).tokens == llm.generate(IDS[:16], greedy(5)).tokens
        sequence.remove(10)
        assert sequence.fork().generate([], greedy(3)).tokens == llm.generate(IDS[:10], greedy(3)).tokens
        assert error(sequence.append([7]), [*IDS[:10], 7]) < 1e-4


@pytest.mark.parametrize("length", [8, 20])
def test_a_shift_turns_keys_by_their_own_factors(load, error, length):
    with load() as llm, llm.sequence() as sequence:
        sequence.append(IDS[:length])
        sequence.shift(0, None, 5)
        assert error(sequence.append([7]), [*IDS[:length], 7]) < 1e-4


@pytest.mark.parametrize("length", [16, 17])
def test_scores_are_those_of_the_whole_text(load, checkpoint, length):
    logits = logits_of(checkpoint[1], IDS[:length])[:-1]
    expected = logits[range(length - 1), IDS[1:length]] - np.log(np.exp(logits).sum(1))
    with load() as llm:
        assert np.allclose(llm.score(IDS[:length]), expected, atol=1e-3)


def test_embeddings_cannot_be_computed_again(load):
    with load() as llm, llm.sequence() as sequence:
        sequence.append_embeddings(np.ones((16, 96)))
        with pytest.raises(UnsupportedError, match="passes 16 positions"):
            sequence.append([7])
        assert len(sequence) == 16
