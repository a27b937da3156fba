"""The calls for an event loop that take a batch, and the records of a prompt's own tokens."""

import asyncio

import numpy as np
import pytest

from gpullm import Activity
from gpullm.engine import generation
from tests.engine.small import TOKENS, Gate, assert_nothing_is_held, greedy
from tests.models import tiny

PROMPTS = [TOKENS[:150], TOKENS[150:151], TOKENS[160:170]]


def test_a_prompt_s_records_are_those_of_its_logits_although_it_takes_two_steps(load):
    llm = load(context_length=200)
    for prompt, records in zip(PROMPTS, asyncio.run(llm.alogprobs(PROMPTS, alternatives=3)), strict=True):
        with llm.sequence() as sequence:
            logits = sequence.append(prompt, all_logits=True)[:-1].astype(np.float64)
        rows = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        assert [record.token for record in records] == prompt[1:]
        for record, row in zip(records, rows, strict=True):
            assert [one.token for one in record.alternatives] == np.argsort(-row)[:3].tolist()
            assert all(abs(one.logprob - row[one.token]) < 1e-4 for one in (record, *record.alternatives))
    with pytest.raises(ValueError, match="alternatives must be at most 64"):
        llm.logprobs(PROMPTS, alternatives=65)


def test_each_call_gives_what_its_blocking_twin_does(load):
    llm, reranker = load(context_length=200), load(tiny.path("bert-reranker"), device="reference")
    assert (llm.abilities, reranker.abilities) == ({"generate", "embed"}, {"embed", "rerank"})
    ours, twins = asyncio.run(llm.agenerate_batch(PROMPTS, greedy(3))), llm.generate_batch(PROMPTS, greedy(3))
    assert [one.tokens for one in ours] == [one.tokens for one in twins]
    assert np.allclose(asyncio.run(llm.aembed(PROMPTS, pooling="mean")), llm.embed(PROMPTS, pooling="mean"), atol=1e-5)
    assert np.allclose(asyncio.run(reranker.arerank("a", ["b", "c d"])), reranker.rerank("a", ["b", "c d"]))


@pytest.mark.parametrize("name", ["agenerate_batch", "alogprobs", "aembed"])
def test_cancelling_the_task_cancels_the_whole_batch(load, monkeypatch, name):
    gate = Gate(llm := load(max_sequences=2), monkeypatch)

    async def cancel():
        task = asyncio.create_task(getattr(llm, name)([TOKENS[at : at + 9] for at in range(5)]))
        await asyncio.to_thread(gate.wait)
        activity = llm.activity
        task.cancel()
        await asyncio.wait([task])
        return activity

    activity = asyncio.run(cancel())
    gate.open()
    assert_nothing_is_held(llm)
    assert activity == Activity(running=2, waiting=3, steps=1, preemptions=0) and len(gate.steps) == 1


def test_streams_in_a_crowd_get_their_first_token_at_once_and_then_several_together(load, monkeypatch):
    for name in ("_PAUSE_FOR_EACH_MORE", "_LONGEST_PAUSE"):
        monkeypatch.setattr(generation, name, 1e6)
    llm, prompts = load(), [TOKENS[at : at + 4] for at in range(0, 48, 4)]
    expected, gate = llm.generate_batch(prompts, greedy(9)), Gate(llm, monkeypatch)

    async def read(prompt):
        return [chunk async for chunk in llm.astream(prompt, greedy(9))]

    async def together():
        tasks = [asyncio.create_task(read(prompt)) for prompt in prompts]
        await asyncio.sleep(0)
        gate.open()
        return await asyncio.gather(*tasks)

    for chunks, whole in zip(asyncio.run(together()), expected, strict=True):
        assert len(chunks[0].tokens) == 1 and len(chunks) <= 3
        assert "".join(chunk.text for chunk in chunks) == whole.text
