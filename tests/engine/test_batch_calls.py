"""Progress, partial results and `generate_as_completed`."""

import asyncio
import itertools
import time

import numpy as np
import pytest

from gpullm import CancelledError, ContextOverflowError
from tests.engine.small import TOKENS, assert_nothing_is_held, greedy
from tests.models import tiny

PROMPTS = [TOKENS[at : at + 5] for at in range(6)]
TOO_LONG = TOKENS[:70]


def endless(read):
    for at in itertools.count():
        read.append(at)
        yield PROMPTS[at % 6]


def test_progress_counts_every_prompt(load, capsys):
    llm, reports = load(), []
    options = {"return_exceptions": True, "progress": lambda *report: reports.append(report)}
    llm.generate_batch([*PROMPTS[:2], TOO_LONG], greedy(2), **options)
    asyncio.run(llm.agenerate_batch(PROMPTS[:1], greedy(2), **options))
    assert reports == [("Generating", *counts) for counts in ((1, 3), (2, 3), (3, 3), (0, 1), (1, 1))]
    llm.embed(PROMPTS, progress=True)
    assert "Embedding: 100%" in capsys.readouterr().err
    with pytest.raises(TypeError, match="progress must be"):
        llm.generate_batch(PROMPTS, progress="yes")


def test_ctrl_c_leaves_the_finished_results_on_the_exception(load):
    llm = load(max_sequences=1)
    expected = llm.generate_batch(PROMPTS[:2], greedy(2))

    def press(stage, done, total):
        while done == 2 and llm.activity.waiting:  # so a result has arrived that was never reported
            time.sleep(0.001)
        if done == 2:
            raise KeyboardInterrupt

    params = [greedy(2)] * 3 + [greedy(10**9, context_shift=True)]
    with pytest.raises(KeyboardInterrupt, match="3 of 4 had finished") as caught:
        llm.generate_batch([TOO_LONG, *PROMPTS[:3]], params, return_exceptions=True, progress=press)
    refused, *finished, unfinished = caught.value.partial_results
    assert (type(refused), unfinished) == (ContextOverflowError, None)
    assert [one.tokens for one in finished] == [one.tokens for one in expected]
    assert_nothing_is_held(llm)


def test_a_failure_leaves_the_finished_results_too(load):
    llm = load(max_sequences=1)
    with pytest.raises(ZeroDivisionError) as caught:
        llm.generate_batch(PROMPTS[:2], [greedy(2), greedy(2, logits_processor=lambda *_: 1 / 0)])
    finished, failed = caught.value.partial_results
    assert (finished.tokens, failed) == (llm.generate(PROMPTS[0], greedy(2)).tokens, None)


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_a_cancelled_embedding_keeps_its_vectors(load, pooling):
    llm = load(max_sequences=1)
    with pytest.raises(CancelledError) as caught:
        llm.embed(PROMPTS, pooling=pooling, progress=lambda stage, done, total: done < 1)
    expected = llm.embed(PROMPTS[:1], pooling=pooling)
    assert np.array_equal(caught.value.partial_results[0], expected if pooling == "none" else expected[0])


def test_a_cancelled_reranking_keeps_its_scores(load):
    llm = load(tiny.path("qwen3-reranker"))
    with pytest.raises(CancelledError, match="Reranking, at 2 of 2") as caught:
        llm.rerank("w260", ["w261", "w262"], progress=lambda stage, done, total: done < total)
    assert caught.value.partial_results == list(llm.rerank("w260", ["w261", "w262"]))


def test_results_come_as_they_finish(load):
    llm, prompts = load(), [PROMPTS[0], TOO_LONG, 7, PROMPTS[1], PROMPTS[2]]
    params = [greedy(10**4, context_shift=True), None, None, greedy(1), greedy(1, logits_processor=lambda *_: 1 / 0)]
    results = dict(itertools.islice(llm.generate_as_completed(iter(prompts), iter(params)), 4))
    assert [type(results[at]) for at in (1, 2, 4)] == [ContextOverflowError, TypeError, ZeroDivisionError]
    assert results[3].tokens == llm.generate(PROMPTS[1], greedy(1)).tokens
    assert_nothing_is_held(llm)


def test_an_endless_source_is_read_only_a_little_ahead(load):
    llm, read = load(max_sequences=2), []
    expected, seen = llm.generate_batch(PROMPTS, greedy(3)), set()
    results = llm.generate_as_completed(endless(read), greedy(3))
    assert not read
    for index, result in itertools.islice(results, 40):
        assert len(read) - len(seen) <= 4
        assert result.tokens == expected[index % 6].tokens
        seen.add(index)
    results.close()
    assert len(seen) == 40
    assert_nothing_is_held(llm)


def test_a_source_s_error_comes_after_the_results_of_what_it_gave(load):
    llm, seen = load(), []
    with pytest.raises(ValueError, match="more than 3 prompts, and 3 params"):
        seen.extend(llm.generate_as_completed(iter(PROMPTS), [greedy(9)] * 3))
    assert sorted(index for index, _ in seen) == [0, 1, 2]


def test_a_bad_call_raises_at_once_and_a_closed_model_ends_the_stream(load):
    llm = load()
    with pytest.raises(TypeError, match="prompts must be a list"):
        llm.generate_as_completed("text")
    with pytest.raises(ValueError, match="6 prompts, and 1 params"):
        llm.generate_as_completed(PROMPTS, [None])
    next(results := llm.generate_as_completed(endless([]), greedy(1)))
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        list(itertools.islice(results, 1000))
