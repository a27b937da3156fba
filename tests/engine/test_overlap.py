"""With the next step launched before the last is read, every request gives what it gives without that.

The CPU never overlaps by itself. Here it is made to, since its results are the same bit for bit in any batch.
"""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from gpullm import SamplingParams
from gpullm.engine import model_runner
from gpullm.kv_cache import PENDING
from tests.engine.small import IDS, assert_nothing_is_held, greedy, lora_tensors, write_lora
from tests.models import tiny

NAMES = ["llama", "gemma2", "mamba", "every-cache", "phi3-long", "t5"]


@pytest.fixture
def pair(load, monkeypatch):
    """Loads a model without overlap and with it. The second has `ahead`, its count of pending tokens in each step."""

    def pair(name, **options):
        plain = load(tiny.path(name), **options)
        with monkeypatch.context() as patch:
            patch.setattr(model_runner, "can_overlap", lambda plan, config: True)
            return plain, counting(load(tiny.path(name), **options), monkeypatch)

    return pair


def counting(llm, monkeypatch):
    llm.ahead, launch = [], llm._engine.runner.launch

    def counted(key, items):
        llm.ahead.append(sum(item.chunk.sequence.tokens[-1] == PENDING for item in items))
        return launch(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", counted)
    return llm


def outcome(completion):
    return completion.tokens, completion.text, completion.finish_reason, completion.logprobs


def random_params(random, can_shift):
    """Most stop early, at a text or at an end token."""
    extras = [
        {},
        {"stop": ["w26"], "logit_bias": {260: 2.5}},
        {"logit_bias": {2: 4.0}},
        {"repeat_penalty": 1.5, "frequency_penalty": 0.5, "repeat_last_n": 5},
        {"regex": "( w26[0-9]){3,12}"},
        {"logprobs": 3},
        {"dry_multiplier": 1.0} if random.random() < 0.3 else {},
        {"context_shift": True, "max_tokens": 70, "ignore_eos": True} if can_shift else {},
    ]
    options = {"max_tokens": int(random.integers(0, 30)), "seed": int(random.integers(1000))}
    return SamplingParams(**options | extras[random.integers(len(extras))])


@pytest.mark.parametrize("cache_tokens", [2000, 100])
@pytest.mark.parametrize("name", NAMES)
def test_random_requests_give_what_they_give_without_it(pair, name, cache_tokens):
    plain, llm = pair(name, context_length=64, cache_tokens=cache_tokens, max_sequences=6)
    random = np.random.default_rng(cache_tokens)
    for _ in range(3):
        prompts = [IDS[: random.choice([0, 12])] + IDS[at : at + random.integers(1, 9)] for at in range(100, 260, 10)]
        each = [random_params(random, name in ("llama", "gemma2")) for _ in prompts]
        expected, actual = (map(outcome, model.generate_batch(prompts, each)) for model in (plain, llm))
        assert list(actual) == list(expected)
    assert sum(llm.ahead) > 100 and bool(llm.activity.preemptions) == (cache_tokens == 100)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("name", ["llama", "gemma2", "mamba", "every-cache"])
def test_the_token_after_a_stop_leaves_no_trace(pair, name):
    """The next turn finds the same prefix, with its window or its recurrent state."""
    params, turns = SamplingParams(seed=1, logit_bias={2: 4.0}), []
    for llm in (models := pair(name)):
        first = llm.generate(IDS[:10], params)
        second = llm.generate(IDS[:10] + first.tokens + IDS[20:23], greedy(5))
        turns.append((outcome(first), outcome(second), second.usage))
        assert (first.finish_reason, second.usage.cached_tokens) == ("stop", 10 + len(first.tokens) - 1)
    assert turns[0] == turns[1]
    assert sum(models[1].ahead) == len(first.tokens) + 4


@pytest.mark.parametrize("name", ["llama", "gemma2", "mamba", "every-cache"])
def test_a_caller_s_sequence_ends_in_its_last_token_or_goes_back(pair, name):
    results = []
    for llm in pair(name):
        sequence = llm.sequence()
        stopped = sequence.generate(IDS[:10], SamplingParams(seed=1, logit_bias={2: 4.0}))
        assert sequence.tokens == IDS[:10] + stopped.tokens
        stream = sequence.stream(IDS[20:22], greedy(400))
        list(islice(stream, 3)), stream.close()
        assert sequence.tokens == IDS[:10] + stopped.tokens
        results.append((stopped.tokens, sequence.generate("", greedy(4)).tokens, sequence.append([5]).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["llama", "every-cache"])
def test_a_cancelled_request_harms_no_other(pair, name):
    plain, llm = pair(name)
    staying, leaving = llm.stream(IDS[:5], greedy(60)), llm.stream(IDS[:9], greedy(400))
    tokens = next(staying).tokens
    list(islice(leaving, 5)), leaving.close()
    assert tokens + [token for chunk in staying for token in chunk.tokens] == plain.generate(IDS[:5], greedy(60)).tokens
    assert outcome(llm.generate(IDS[:9], greedy(30))) == outcome(plain.generate(IDS[:9], greedy(30)))
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("name", ["llama", "every-cache"])
def test_a_launch_that_fails_while_another_is_in_flight_loses_nothing(pair, name, monkeypatch):
    plain, llm = pair(name)
    launch, params = llm._engine.runner.launch, SamplingParams(seed=0, max_tokens=12, repeat_penalty=2, ignore_eos=True)

    def failing_once(key, items):
        if llm.activity.steps == 5:
            raise MemoryError
        return launch(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", failing_once)
    expected, actual = (map(outcome, model.generate_batch([IDS[:5], IDS[9:12]], params)) for model in (plain, llm))
    assert list(actual) == list(expected)
    assert_nothing_is_held(llm)


def test_grammars_penalties_and_adapters_run_ahead_and_a_logits_processor_does_not(pair, tmp_path):
    _, llm = pair("llama")
    adapter = llm.load_adapter(write_lora(tmp_path / "lora.gguf", lora_tensors(tiny.ROWS["llama"].shape)))
    params = SamplingParams(max_tokens=8, regex="( w26[0-9])*", repeat_penalty=1.2, ignore_eos=True, adapters=adapter)
    llm.generate([5], params)
    assert llm.ahead == [0] + [1] * 7
    llm.ahead.clear()
    llm.generate_batch([[5], [6]], [params, replace(params, logits_processor=lambda _, logits: logits)])
    assert llm.ahead == [0] * 8


def test_a_grammar_that_is_stuck_fails_alone(pair):
    plain, llm = pair("llama")
    stuck = SamplingParams(regex=" w260 w261x", logit_bias={llm.tokenizer.encode("x")[-1]: -np.inf})
    staying = llm.stream([6], greedy(50))
    tokens = next(staying).tokens
    with pytest.raises(ValueError, match="allows only what logit_bias or ignore_eos bans"):
        llm.generate([5], stuck)
    assert tokens + [token for chunk in staying for token in chunk.tokens] == plain.generate([6], greedy(50)).tokens


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["llama", "every-cache"])
def test_a_gpu_overlaps_by_itself_and_gives_the_same_bits(load, name, monkeypatch):
    llm = counting(load(tiny.path(name), device="cuda", context_length=64), monkeypatch)
    monkeypatch.setattr(model_runner, "can_overlap", lambda plan, config: False)
    plain = load(tiny.path(name), device="cuda", context_length=64)
    params = SamplingParams(seed=1, max_tokens=6, regex="( w26[0-9]){4}", repeat_penalty=1.3, logprobs=0)
    assert outcome(llm.generate([5], params)) == outcome(plain.generate([5], params))
    assert sum(llm.ahead) >= 4
