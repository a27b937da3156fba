"""Who shares a step, who waits, and who gives way."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from gpullm import CancelledError, ContextOverflowError, ModelError, SamplingParams
from gpullm.engine.batch import BatchKey
from gpullm.engine.tasks import Evaluation
from tests.engine.small import SHAPE, TOKENS, Gate, assert_nothing_is_held, greedy, lora_tensors, write_lora
from tests.models.tiny import write_model


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def test_a_batch_gives_in_order_what_each_gives_alone(load):
    """There are more requests than sequences, and than a step has outputs."""
    llm, prompts = load(max_sequences=140, cache_tokens=2000), [TOKENS[at : at + 1 + at % 7] for at in range(150)]
    each = [SamplingParams(seed=at, max_tokens=at % 5) for at in range(150)]
    together = llm.generate_batch(iter(prompts), each)
    assert llm._engine.core.steps < 10
    assert tokens_of(together) == [llm.generate(*request).tokens for request in zip(prompts, each, strict=True)]
    assert llm.generate_batch([]) == []


@pytest.mark.parametrize(
    ("prompts", "params", "error", "message"),
    [
        ("Hi", None, TypeError, "prompts must be a list of prompts, not str"),
        ([1, 2], None, TypeError, "tokens must be a list of ids, not int"),
        (["a", "b"], [None], ValueError, "there are 2 prompts, and 1 params"),
        (["a"], {"temperature": 0}, TypeError, "params must be SamplingParams, not dict"),
        (["a", [5] * 64], None, ContextOverflowError, "request 1 of the batch"),
    ],
)
def test_a_bad_batch_runs_nothing(load, prompts, params, error, message):
    with pytest.raises(error, match=message):
        (llm := load()).generate_batch(prompts, params)
    assert llm._engine.core.steps == 0


def test_a_long_prompt_is_cut_up_and_mixed_with_decoding(load, monkeypatch):
    gate = Gate(llm := load(context_length=1300), monkeypatch)
    gate.open()
    llm.generate_batch([TOKENS[1500:1502], TOKENS[:1200]], [greedy(5), greedy(1)])
    assert gate.steps == [[2, 510], [1, 511], [1, 179], [1], [1]]


def test_one_seed_gives_one_text_cold_cached_and_in_a_batch(load):
    llm, params = load(), SamplingParams(seed=7, max_tokens=20, temperature=2, xtc_probability=0.5, ignore_eos=True)
    cold, cached = (llm.generate(TOKENS[:20], params) for _ in range(2))
    _, batched = llm.generate_batch([TOKENS[40:45], TOKENS[:20]], replace(params, cache_prompt=False))
    assert [completion.usage.cached_tokens for completion in (cold, cached, batched)] == [0, 19, 0]
    assert cold.tokens == cached.tokens == batched.tokens


def test_the_next_turn_reuses_the_prompt_and_the_answer(load):
    llm = load()
    assert llm.generate(TOKENS[:10], greedy(0)).tokens == []
    first = llm.generate(TOKENS[:12], greedy(8))
    second = llm.generate(TOKENS[:12] + first.tokens + [5, 6], greedy(1))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (10, 19)


def test_four_that_fit_only_singly_take_turns(load):
    prompts = [TOKENS[at : at + 40] for at in range(0, 160, 40)]
    actual = (llm := load(cache_tokens=64)).generate_batch(prompts, greedy(None))
    assert tokens_of(actual) == tokens_of(load().generate_batch(prompts, greedy(24)))
    assert_nothing_is_held(llm)


def test_a_shared_prefix_takes_its_room_once(load):
    llm = load(cache_tokens=64)
    llm.generate_batch([[*TOKENS[:40], token] for token in range(5, 10)], greedy(3))
    assert (llm._engine.core.steps, llm._engine.scheduler.preemptions) == (3, 0)


def test_a_penalty_changes_the_output_by_every_route(load):
    llm, plain = load(), greedy(12, logit_bias={260: 9.0})
    params = replace(plain, presence_penalty=30)

    async def asynchronous():
        streamed = [token async for chunk in llm.astream([5], params) for token in chunk.tokens]
        return streamed, (await llm.agenerate([5], params)).tokens

    expected = llm.generate([5], params).tokens
    assert expected != llm.generate([5], plain).tokens
    streamed = [token for chunk in llm.stream([5], params) for token in chunk.tokens]
    others = tokens_of([*llm.generate_batch([[5]], params), llm.sequence().generate([5], params)])
    assert [streamed, *others, *asyncio.run(asynchronous())] == [expected] * 5


@pytest.mark.parametrize(("phase", "steps"), [("queued", 0), ("prefill", 1), ("decode", 4)])
def test_a_caller_who_leaves_is_gone_within_a_step(load, monkeypatch, phase, steps):
    gate = Gate(llm := load(context_length=1300, max_sequences=1 if phase == "queued" else 2), monkeypatch)

    monkeypatch.setattr(llm._engine.scheduler.pacer, "budget", lambda decodes, depth: 511)

    async def leave():
        staying = asyncio.create_task(llm.agenerate([5], greedy(9)))
        await asyncio.sleep(0)
        gate.wait()
        leaving = asyncio.create_task(llm.agenerate(TOKENS[:1200], greedy(50)))
        await asyncio.sleep(0)
        for _ in range(steps or 1):
            gate.advance()
        leaving.cancel()
        with suppress(asyncio.CancelledError):
            await leaving
        gate.advance()
        assert (llm.activity.running, llm.activity.waiting) == (1, 0)
        gate.open()
        return await staying

    assert len(asyncio.run(leave()).tokens) == 9
    assert sum(len(step) == 2 for step in gate.steps) == steps
    assert_nothing_is_held(llm)


def test_a_stream_whose_event_loop_has_closed_ends(load):
    llm, loop = load(), asyncio.new_event_loop()
    stream = llm.astream([5], greedy(None, context_shift=True))
    loop.run_until_complete(anext(stream))
    loop.close()
    llm.generate([6], greedy(3))
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("lacking", ["slots", "a sequence"])
def test_a_caller_s_sequence_waits_for_room_and_harms_no_request(load, monkeypatch, lacking):
    llm = load(cache_tokens=64, max_sequences=2)
    sequence, gate = llm.sequence(), Gate(llm, monkeypatch)

    async def compete():
        request = asyncio.create_task(llm.agenerate(TOKENS[:30], greedy(20)))
        await asyncio.sleep(0)
        gate.wait()
        claim = (
            asyncio.to_thread(sequence.append, TOKENS[:50]) if lacking == "slots" else asyncio.to_thread(sequence.fork)
        )
        claiming = asyncio.create_task(claim)
        while llm._engine.loop._inbox.empty():
            await asyncio.sleep(0.001)
        gate.advance()
        assert len(llm._engine.scheduler.claims) == 1
        gate.open()
        return await asyncio.gather(request, claiming)

    assert len(asyncio.run(compete())[0].tokens) == 20
    assert llm._engine.scheduler.preemptions == 0


def test_an_append_that_can_never_fit_fails_alone(load):
    llm = load(cache_tokens=64)
    held, large, small = llm.sequence(), llm.sequence(), llm.sequence()
    held.append(TOKENS[:40])
    jobs = [
        Evaluation(llm._processor.context(), one._state, [5] * count, BatchKey())
        for one, count in ((large, 50), (small, 1))
    ]
    reports = SimpleQueue()
    llm._engine.start(jobs, reports.put)
    assert "room for 24 more of its 64 tokens, not 50" in str(reports.get().content)
    assert reports.get().content.shape == (1, SHAPE.vocabulary)


def test_different_adapters_share_steps_and_no_prefixes(load, tmp_path, monkeypatch):
    llm, lora = load(context_length=700), write_lora(tmp_path / "lora.gguf", lora_tensors(SHAPE))
    adapted, gate = [greedy(1, adapters=llm.load_adapter(lora)) for _ in range(2)], Gate(llm, monkeypatch)
    gate.open()
    completions = llm.generate_batch([[5], *[TOKENS[:600]] * 6], [greedy(4), *adapted * 3])
    assert [completion.usage.cached_tokens for completion in completions[1:]] == [0, 0, 599, 599, 599, 599]
    assert gate.steps == [[1, 511], [1, 89, 422], [1, 178, 1, 1, 1, 1], [1]]


def test_a_crowd_takes_turns(load, monkeypatch):
    llm = load(max_sequences=130, cache_tokens=2000)
    sequence, gate = llm.sequence(), Gate(llm, monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(llm.generate_batch, [[token] for token in range(128)], greedy(6))
        gate.wait()
        appending = pool.submit(sequence.append, [5, 6])
        while llm._engine.loop._inbox.empty():
            time.sleep(0.001)
        gate.advance(), gate.open(), appending.result()
    assert 2 in gate.steps[1]


def test_a_request_that_held_sequences_leave_no_room_for_fails_and_does_not_hang(load):
    llm = load(cache_tokens=64)
    (sequence := llm.sequence()).append(TOKENS[:50])
    for prompt, needed in ((TOKENS[:20], "14 more of its 64 tokens, not 20"), ([5], "0 more of its 64 tokens, not 1")):
        with pytest.raises(ContextOverflowError, match=f"room for {needed}; close a sequence"):
            llm.generate(prompt, greedy(30))
    sequence.close()
    assert_nothing_is_held(llm)


def beside_others(llm, failing):
    """The others say what they say alone, and the failure is given back."""

    async def together():
        others = [llm.agenerate(TOKENS[:length], greedy(8)) for length in (4, 6)]
        return await asyncio.gather(others[0], llm.agenerate(*failing), others[1], return_exceptions=True)

    first, failure, last = asyncio.run(together())
    assert tokens_of([first, last]) == [llm.generate(TOKENS[:length], greedy(8)).tokens for length in (4, 6)]
    assert_nothing_is_held(llm)
    return failure


def test_a_processor_that_raises_fails_alone(load):
    llm = load()
    assert isinstance(beside_others(llm, ([5], greedy(8, logits_processor=lambda *_: 1 / 0))), ZeroDivisionError)
    failure = beside_others(llm, ([5], greedy(8, logits_processor=lambda *_: llm.score([5, 6]))))
    assert "cannot be used from its own callbacks" in str(failure)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
def test_a_token_that_makes_nan_fails_alone(load, tmp_path, device):
    embedding = np.random.default_rng(0).normal(size=(SHAPE.vocabulary, SHAPE.width)).astype(np.float32)
    embedding[2] = np.nan
    llm = load(
        write_model(tmp_path / "nan.gguf", SHAPE, "F32", tensors={"token_embd.weight": embedding}), device=device
    )
    assert isinstance(beside_others(llm, ([5, 2], greedy(8))), ModelError)


def test_a_step_that_fails_is_tried_again_without_the_culprit(load, monkeypatch):
    llm = load()
    run = llm._engine.runner.launch

    def faulty(key, items):
        if any(item.top_logprobs for item in items):
            raise MemoryError
        return run(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", faulty)
    # It comes first with the prefix that the last one shares, so that one holds slots which were never filled.
    assert isinstance(beside_others(llm, (TOKENS[:5], greedy(8, logprobs=1))), MemoryError)
    with pytest.raises(MemoryError, match="request 1 of the batch"):
        llm.generate_batch([TOKENS[50:54], TOKENS[50:60]], [greedy(2), greedy(2, logprobs=1)])
    assert llm.generate(TOKENS[50:61], greedy(4)).tokens == load().generate(TOKENS[50:61], greedy(4)).tokens


def test_compiling_is_abandoned_at_the_caller_s_word(load, monkeypatch):
    answers = []
    llm = load(progress=lambda *report: answers.pop() if answers else None)
    monkeypatch.setattr(llm._engine.devices.cpu._library, "needs_compiling", lambda kernel: True)
    answers.append(False)
    with pytest.raises(CancelledError, match="Compiling kernels"):
        llm.generate(TOKENS[:9], greedy(2))
    assert len(llm.generate(TOKENS[:9], greedy(2)).tokens) == 2


def test_threads_may_share_one_sequence(load):
    sequence = load().sequence()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda token: sequence.append([token] * 3), range(5, 25)))
    assert sorted(np.reshape(sequence.tokens, (20, 3)).tolist()) == [[token] * 3 for token in range(5, 25)]
