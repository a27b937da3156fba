"""A restored sequence feeds the prefix cache, and any sequence can go on as a chat."""

import random

import numpy as np
import pytest

from gpullm import Chat, ContextOverflowError, UnsupportedError
from tests.engine.small import IDS, assert_nothing_is_held, greedy, watched
from tests.models import tiny

KINDS = ["llama", "gemma2", "qwen35", "t5"]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def opened(load):
    return lambda name, **options: load(tiny.path(name), chat_template=TEMPLATE, context_length=128, **options)


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return Chat([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])


def reused(llm, prompt):
    """Return how many tokens of a prompt are cached, after checking its logits against a request's that reuses none."""
    (completion,), logits = watched(llm, [prompt], greedy(2))
    assert np.array_equal(logits, watched(llm, [prompt], greedy(2, cache_prompt=False))[1])
    return completion.usage.cached_tokens


@pytest.mark.parametrize("name", KINDS)
def test_a_restored_sequence_feeds_the_prefix_cache(opened, tmp_path, name):
    with opened(name).sequence() as sequence:
        sequence.append(IDS[:30])
        sequence.save(tmp_path / "state")
    (llm := opened(name)).sequence(state=tmp_path / "state").close()
    assert reused(llm, IDS[: 30 if name == "t5" else 35]) == 30
    assert_nothing_is_held(llm)


def test_only_what_a_request_would_compute_is_fed(opened, tmp_path):
    state, llm = tmp_path / "state", opened("llama")
    with llm.sequence() as sequence:
        sequence.append(IDS[:30]), sequence.remove(10, 15), sequence.shift(15, None, -5)
        sequence.fork().save(state)
    llm.sequence(state=state).close()
    assert reused(llm, IDS[:10] + IDS[15:35]) == 10

    steering = llm.control_vector({0: np.ones(tiny.HIDDEN_SIZE)})
    with llm.sequence(adapters=[steering]) as sequence:
        sequence.append(IDS[40:60]), sequence.save(state)
    llm.sequence(state=state, adapters=[steering]).close()
    assert reused(llm, IDS[40:65]) == 0
    assert llm.generate(IDS[40:65], greedy(1, adapters=[steering])).usage.cached_tokens == 20

    with opened("llama", kv_cache_type="f16").sequence() as sequence:
        sequence.append(IDS[70:90]), sequence.save(state)
    llm.sequence(state=state).save(state)  # which has this cache's type, and the other's rounding
    llm.sequence(state=state).close()
    assert reused(llm, IDS[70:95]) == 0


def test_a_token_that_runs_again_after_an_edit_leaves_the_prefix_cache(opened, tmp_path):
    with (llm := opened("llama")).sequence() as sequence:
        sequence.append(IDS[:20]), sequence.save(tmp_path / "state")
    with llm.sequence(state=tmp_path / "state") as sequence:
        sequence.remove(5, 9), sequence.generate("", greedy(1))
    assert reused(llm, IDS[:25]) == 19


@pytest.mark.parametrize("name", KINDS[:3])
def test_no_edit_of_a_restored_sequence_harms_the_prefix_cache(opened, tmp_path, name):
    llm, rng, state = opened(name), random.Random(0), tmp_path / "state"
    for case in range(3):
        with llm.sequence() as sequence:
            sequence.append(tokens := IDS[30 * case :][:24]), sequence.save(state)
        for _ in range(2):
            with llm.sequence(state=state) as sequence:
                for _ in range(3):
                    at = rng.randrange(1, len(sequence) + 1)
                    try:
                        match rng.randrange(4):
                            case 0:
                                sequence.remove(at)
                            case 1:
                                sequence.remove(at, at + 3), sequence.shift(at + 3, None, -3)
                            case _:
                                sequence.generate("", greedy(2))
                    except UnsupportedError:
                        assert name == "qwen35"
                sequence.save(state)
                reused(llm, [*tokens, 5]), reused(llm, [*sequence.tokens, 5])
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("name", KINDS)
def test_a_saved_sequence_goes_on_as_a_chat(opened, tmp_path, name):
    first, llm = chat("one two three "), opened(name)
    with llm.sequence() as sequence:
        sequence.generate(first, greedy(3))
        sequence.save(tmp_path / "state")
    longer = chat("one two three ", "four ", "five")
    with opened(name).sequence(state=tmp_path / "state") as sequence:
        completion, whole = sequence.generate(longer, greedy(5)), llm.tokenize(longer)
        assert completion.message == llm.generate(longer, greedy(5)).message
        assert sequence.tokens == whole + [0] * (name == "t5") + completion.tokens
        assert completion.usage.prompt_tokens == len(whole) - len(llm.tokenize(first)) * (name != "t5")
        assert [token for chunk in sequence.stream(longer, greedy(5)) for token in chunk.tokens] == completion.tokens


def test_a_chat_recomputes_what_was_edited_and_a_refused_one_loses_nothing(opened):
    llm, question = opened("llama"), chat("one two three ")
    tokens = llm.tokenize(question)
    with llm.sequence() as sequence:
        sequence.append([*tokens[:4], 9, *tokens[4:]]), sequence.remove(4, 5), sequence.shift(5, None, -1)
        with pytest.raises(ContextOverflowError):
            sequence.generate(chat("x" * 200), greedy(1))
        assert sequence.tokens == tokens
        assert sequence.generate(question, greedy(1)).usage.prompt_tokens == len(tokens) - 4
