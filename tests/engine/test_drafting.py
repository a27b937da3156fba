"""Drafts must change nothing but the number of steps."""

from dataclasses import replace

import numpy as np
import pytest

from gpullm import ModelError, SamplingParams
from gpullm.files import GgufFile
from gpullm.quant import decode
from tests.engine.small import SHAPE, TOKENS, assert_nothing_is_held, greedy
from tests.models.tiny import write_model

# With few tokens to choose from, the text repeats itself, and lookups are often right and often wrong.
FEW = dict.fromkeys(range(260, 264), 30.0)
SAMPLERS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": FEW},
    {"temperature": 0.3, "repeat_penalty": 1.2, "frequency_penalty": 0.1, "repeat_last_n": 4},
    {"temperature": 1, "logit_bias": FEW, "stop": "w261 w261 w262"},
    {"temperature": 0.5, "mirostat": 2, "dry_multiplier": 0.1, "logit_bias": FEW},
    {"temperature": 0.5, "regex": "( w26[0-3]){9,20}"},
]


@pytest.fixture(scope="module")
def similar(path, tmp_path_factory):
    """The model with noise on its weights, and with a shorter context."""
    file, random = GgufFile(path), np.random.default_rng(0)
    weights = {name: decode(file.data(name), "F32") for name in file.tensors}
    noisy = {name: x * random.normal(1, 0.15, x.shape).astype(np.float32) for name, x in weights.items()}
    return write_model(
        tmp_path_factory.mktemp("draft") / "draft.gguf", replace(SHAPE, context=40), "F32", tensors=noisy
    )


@pytest.fixture(params=["lookup", "model"])
def draft(request, similar):
    return "lookup" if request.param == "lookup" else similar


@pytest.mark.parametrize("cache_tokens", [None, 70])
def test_every_seed_gives_the_tokens_that_it_gives_without_drafts(load, draft, cache_tokens):
    each = [SamplingParams(seed=seed, logprobs=0, **own) for own in SAMPLERS for seed in range(3)]
    prompts = [TOKENS[: 3 + number] for number in range(len(each))]
    expected = load().generate_batch(prompts, each)
    actual = (llm := load(draft=draft, cache_tokens=cache_tokens)).generate_batch(prompts, each)
    for one, other in zip(actual, expected, strict=True):
        assert (one.tokens, one.text, one.finish_reason) == (other.tokens, other.text, other.finish_reason)
        assert np.allclose(*([record.logprob for record in side.logprobs] for side in (one, other)), atol=1e-3)
        assert one.timings.steps <= len(one.tokens) - one.usage.accepted_tokens + 1 or cache_tokens
    assert 20 < sum(one.usage.accepted_tokens for one in actual) < sum(one.usage.drafted_tokens for one in actual)
    assert_nothing_is_held(llm)


@pytest.mark.cuda
def test_drafts_are_made_and_checked_on_the_device(load, draft):
    params = SamplingParams(
        seed=0,
        max_tokens=8,
        draft_tokens=2,
        temperature=0.3,
        presence_penalty=0.2,
        logit_bias=FEW if draft == "lookup" else None,
    )
    prompt = [260, 260, 260]
    completion = load(device="cuda", draft=draft).generate(prompt, params)
    assert completion.tokens == load().generate(prompt, replace(params, draft_tokens=0)).tokens
    assert completion.usage.accepted_tokens


def test_a_perfect_draft_is_always_accepted_and_can_be_switched_off(load, path):
    llm = load(draft=path)
    completion = llm.generate(TOKENS[:5], greedy(40))
    assert completion.usage.accepted_tokens == completion.usage.drafted_tokens == 40 - completion.timings.steps > 30
    assert llm.generate(TOKENS[:5], greedy(40, draft_tokens=0)).timings.steps == 40
    assert llm.generate(TOKENS[:5], greedy(40, draft_tokens=1)).timings.steps == 20
    sequence = llm.sequence()
    assert sequence.generate(TOKENS[:5], greedy(40)).tokens == completion.tokens == sequence.tokens[5:]


def test_a_draft_model_catches_up_with_a_long_prompt(load, path):
    completion = load(draft=path, context_length=1200).generate(TOKENS[:1100], greedy(12))
    assert completion.usage.accepted_tokens == completion.usage.drafted_tokens > 0


def test_a_draft_that_cannot_work_is_named(load, tmp_path):
    with pytest.raises(ModelError, match="the draft model has another vocabulary: 100 of its tokens differ"):
        load(draft=write_model(tmp_path / "other.gguf", replace(SHAPE, vocabulary=400), "F32"))
    with pytest.raises(TypeError, match="draft must be"):
        load(draft=True)
    with pytest.raises(ValueError, match="needs a draft"):
        load().generate([5], greedy(2, draft_tokens=4))


@pytest.mark.parametrize("vocabulary", [280, 320])
def test_the_vocabularies_may_be_padded_differently(load, tmp_path, vocabulary):
    llm = load(draft=write_model(tmp_path / "padded.gguf", replace(SHAPE, vocabulary=vocabulary), "F32"))
    prompts = [[5, 6], [5, 299]]
    assert [one.tokens for one in llm.generate_batch(prompts, greedy(40))] == [
        one.tokens for one in load().generate_batch(prompts, greedy(40))
    ]


def test_a_draft_model_keeps_nothing_of_a_prompt_that_is_not_to_be_cached(load, similar):
    kv = (llm := load(draft=similar))._engine._runners[1].kv
    for cache_prompt in (False, True):
        assert llm.generate(TOKENS[:20], greedy(8, cache_prompt=cache_prompt)).usage.drafted_tokens
        assert (kv.pool.free_count < kv.pool.size) == cache_prompt
