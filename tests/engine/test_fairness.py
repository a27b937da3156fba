"""One caller's work does not hold up another's. Delays are counted in steps, on a clock that the tests make up."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpullm import SamplingParams
from gpullm.constraints import Constraint
from gpullm.engine import model_runner
from gpullm.engine.pacing import PrefillPacer
from tests.engine.small import IDS, Gate, assert_nothing_is_held, greedy
from tests.models import tiny

HOGS = {
    "a long prompt": lambda llm: llm.generate((IDS * 3)[:5000], greedy(1)),
    "a long text to score": lambda llm: llm.score(IDS),
    "many texts to embed": lambda llm: llm.embed([IDS[at : at + 30] for at in range(300)]),
    "many long prompts": lambda llm: llm.generate_batch([IDS[at : at + 700] for at in range(8)], greedy(1)),
    "more completions than sequences": lambda llm: llm.generate_batch([[5, 6]] * 20, greedy(30)),
    "completions that fill the cache": lambda llm: llm.generate_batch([IDS[at:][:1990] for at in range(3)], greedy(9)),
}


def submitted(llm, pool, call, *arguments):
    """Start a call while a gate holds the engine, and wait until it is in the engine's queue."""
    queued, future = llm._engine.loop._inbox.qsize(), pool.submit(call, *arguments)
    while llm._engine.loop._inbox.qsize() == queued:
        time.sleep(0.001)
    return future


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("hog", HOGS)
def test_a_short_request_starts_within_four_steps_and_the_hog_still_ends(load, long_model, monkeypatch, hog, overlaps):
    monkeypatch.setattr(model_runner, "can_overlap", lambda plan, config: overlaps)
    llm, served = load(long_model, max_sequences=8, cache_tokens=6000), []
    params = greedy(1, logits_processor=lambda _, logits: served.append(llm.activity.steps) or logits)
    gate, arrival = Gate(llm, monkeypatch), 13 if "fill" in hog else 3
    with ThreadPoolExecutor(2) as pool:
        hogging = pool.submit(HOGS[hog], llm)
        gate.wait()
        for _ in range(arrival - 1):
            gate.advance()
        short = submitted(llm, pool, llm.generate, IDS[1000:1030], params)
        gate.open(), short.result(), hogging.result()
    assert served[0] - arrival <= 4 < len(gate.steps) - arrival
    assert_nothing_is_held(llm)


def test_the_oldest_prompt_keeps_half_of_each_step(load, long_model, monkeypatch):
    gate = Gate(llm := load(long_model), monkeypatch)
    with ThreadPoolExecutor(7) as pool:
        pool.submit(llm.generate, IDS, greedy(1))
        gate.wait()
        for at in range(1, 7):
            submitted(llm, pool, llm.generate, IDS[at : at + 200], greedy(1))
        gate.open()
    assert gate.steps[:3] == [[512], [200, 56, 256], [144, 112, 256]]


def test_callers_who_share_a_long_prefix_compute_it_once(load, long_model, monkeypatch):
    gate = Gate(llm := load(long_model), monkeypatch)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(llm.generate, IDS, greedy(1))
        gate.wait()
        later = [submitted(llm, pool, llm.generate, [*IDS[:1500], token], greedy(1)) for token in (1, 2)]
        gate.open()
    assert [future.result().usage.cached_tokens for future in later] == [1500, 1500]


def test_a_prefill_is_paced_only_beside_another_caller_s_decoding(load, long_model, monkeypatch):
    gate = Gate(llm := load(long_model), monkeypatch)
    monkeypatch.setattr(llm._engine.scheduler.pacer, "budget", lambda decodes, depth: 40)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(llm.generate, [1], greedy(4))
        gate.wait()
        submitted(llm, pool, llm.generate, IDS[:1000], greedy(1))
        gate.open()
    assert gate.steps == [[1], [1, 40], [1, 40], [1, 40], [512], [368]]


@pytest.mark.parametrize(
    ("decode", "token", "attention"), [(12e-3, 1.5e-3, 5e-7), (0.3, 0.03, 2e-6), (3e-3, 5e-5, 2e-9)]
)
def test_the_pacer_keeps_steps_short_and_chunks_large(decode, token, attention):
    """The costs are like those of a small and a large model on a CPU, and of a large one on a GPU."""
    pacer, stalls = PrefillPacer(), []
    for depth, stop in ((0, 8000), (0, 100), (20_000, 21_000)):
        while depth < stop:
            count = min(pacer.budget(1, depth), stop - depth)
            seconds = decode + count * (token + attention * (depth + count / 2))
            pacer.record(seconds, 1, count, depth := depth + count)
            stalls.append(seconds / decode)
    assert max(stalls) < 12 and sorted(stalls)[len(stalls) // 2] > 4
    assert pacer.budget(3, 0) == 0, "three decodes take another time, which has to be measured"


def test_the_pacer_shrinks_a_deep_chunk_and_recovers_from_a_slow_step():
    """Prefill attention on a CPU takes as long for 5 tokens as for 16."""
    pacer, depth, stalls = PrefillPacer(), 0, []
    while depth < 16_000:
        count = pacer.budget(1, depth)
        attention = 1.3e-6 * depth * count if count < 4 else 0.7e-6 * depth * 16 * -(-count // 16)
        seconds = 4e-3 + 6e-4 * count + attention
        pacer.record(seconds + 5 * (len(stalls) == 3), 1, count, depth := depth + count)
        stalls.append(seconds / 4e-3)
        assert len(stalls) != 8 or count > 16
    assert max(stalls) < 14


def test_a_prefill_beside_a_stream_plans_nothing_that_a_larger_graph_can_run(load, long_model, monkeypatch):
    (llm := load(long_model)).generate_batch([[5, 6], IDS[1000:1100]], greedy(3))
    llm.generate(IDS[1200:1300], greedy(1))
    llm.generate([9], greedy(2))
    gate, planned, budgets = Gate(llm, monkeypatch), set(llm._engine.runner.programs), iter([6, 12, 40, 2, 40, 40, 60])
    monkeypatch.setattr(llm._engine.scheduler.pacer, "budget", lambda decodes, depth: next(budgets))
    with ThreadPoolExecutor(2) as pool:
        pool.submit(llm.generate, [1], greedy(8))
        gate.wait()
        prefill = submitted(llm, pool, llm.generate, IDS[:200], greedy(1))
        gate.open()
    assert [1, 6] in gate.steps and set(llm._engine.runner.programs) == planned
    assert prefill.result().tokens == load(long_model).generate(IDS[:200], greedy(1)).tokens


@pytest.mark.parametrize("batch_tokens", [1, 7, 1500])
def test_batch_tokens_bounds_every_step(load, long_model, monkeypatch, batch_tokens):
    prompts = [IDS[: 2000 if batch_tokens > 7 else 30], *([token] for token in range(5, 15))]
    expected = load(long_model).generate_batch(prompts, greedy(3))
    (gate := Gate(llm := load(long_model, batch_tokens=batch_tokens), monkeypatch)).open()
    assert [one.tokens for one in llm.generate_batch(prompts, greedy(3))] == [one.tokens for one in expected]
    assert max(map(sum, gate.steps)) == llm.batch_tokens == batch_tokens


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("ending", ["finishes", "is preempted", "is cancelled"])
def test_others_go_on_while_a_slow_grammar_computes_its_mask(load, monkeypatch, overlaps, ending):
    monkeypatch.setattr(model_runner, "can_overlap", lambda plan, config: overlaps)
    llm, params = load(tiny.path("llama")), SamplingParams(seed=0, max_tokens=8, regex="( w26[0-9]){9}")
    expected, compute = llm.generate([5], params).tokens, Constraint._compute_mask
    is_computing, may_end = threading.Event(), threading.Event()

    def slow(constraint):
        if threading.current_thread() is not llm._engine.loop:
            is_computing.set()
            assert may_end.wait(60)
        return compute(constraint)

    monkeypatch.setattr(Constraint, "_compute_mask", slow)
    monkeypatch.setattr(Constraint, "mask_seconds", property(lambda _: 1e3, lambda *_: None), raising=False)
    other = llm.stream([6], greedy(None, context_shift=True))
    next(other)
    stream, tokens = llm.stream([5], params), []
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, stream)
        assert is_computing.wait(60)
        other.close()
        assert len(llm.generate([7], greedy(20)).tokens) == 20
        if ending == "is preempted":
            assert llm._engine.call(llm._engine.scheduler._preempt_for_room)
        if ending == "is cancelled":
            llm._engine.call(lambda: llm._engine.scheduler.fail_all(KeyError()))
        may_end.set()
        try:
            tokens = first.result().tokens + [token for chunk in stream for token in chunk.tokens]
        except KeyError:
            expected = []
    assert tokens == expected and bool(tokens) == (ending != "is cancelled")
    assert_nothing_is_held(llm)
