"""Many callers, closing, dropping and interrupts: everything ends, and nothing is left."""

import gc
import itertools
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from gpullm import LLM, SamplingParams
from gpullm.engine.batch import MAX_OUTPUTS
from gpullm.engine.graphs import CPU_BUCKETS, StepKey
from gpullm.engine.loop import await_dropped_engines
from tests.engine.small import SHAPE, TOKENS, Gate, assert_nothing_is_held, greedy, lora_tensors, write_lora


def traced_growth(work):
    """NumPy's arrays are traced too, and the CPU's weights and caches are such."""
    gc.collect()
    tracemalloc.start()
    try:
        work()
        gc.collect()
        sys._clear_type_cache()  # which keeps up to 4,096 attribute names that NumPy's C code made
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_200_requests_from_16_threads_through_a_small_pool(load):
    random = np.random.default_rng(0)
    prompts = [TOKENS[: random.integers(12)] + TOKENS[at : at + random.integers(1, 20)] for at in range(100, 300)]
    each = [SamplingParams(seed=at, max_tokens=int(random.integers(8, 30)), ignore_eos=True) for at in range(200)]
    expected = [completion.tokens for completion in load().generate_batch(prompts, each)]
    llm = load(cache_tokens=100, max_sequences=8, threads=2, cache_ram=0)

    def request(at):
        with closing(llm.stream(prompts[at], each[at])) as stream:
            wanted = at % 7 + 1 if at % 3 == 0 else None
            tokens = [token for chunk in itertools.islice(stream, wanted) for token in chunk.tokens]
        assert tokens == expected[at][:wanted]

    def storm():
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(request, range(200)))
        assert_nothing_is_held(llm)

    storm()
    for tokens in CPU_BUCKETS:  # which Programs a storm needs is a matter of timing
        for outputs, is_decode in itertools.product((1, min(tokens, MAX_OUTPUTS)), (False, True)):
            llm._engine.call(partial(llm._engine.runner.planned, StepKey(tokens, outputs, is_decode=is_decode)))
    assert llm._engine.scheduler.preemptions > 10
    assert traced_growth(storm) < 100_000


def test_loading_and_closing_20_times_leaks_nothing(path, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf", lora_tensors(SHAPE))

    def use(number):
        llm = LLM(path, device="cpu", threads=2, draft=path if number % 10 == 0 else None)
        next(llm.stream([5], greedy(3, adapters=llm.load_adapter(lora) if number % 10 == 5 else (), draft_tokens=0)))
        llm.sequence().append([5])
        if number % 4:  # the others are only dropped
            llm.close()

    def handles():
        await_dropped_engines()
        return threading.active_count(), psutil.Process().num_fds()

    # A dropped stream may share a step with the next request, and compiling a kernel for that would leave 300 KB.
    with LLM(path, device="cpu", threads=2) as llm:
        for adapters in ((), llm.load_adapter(lora)):
            llm.generate_batch([[5], [6]], [greedy(2, adapters=adapters), greedy(2)])
    del llm, adapters
    use(0), use(5), gc.collect()
    before = handles()
    assert traced_growth(lambda: (list(map(use, range(20))), await_dropped_engines())) < 200_000
    assert handles() == before


def test_closing_ends_the_threads_and_later_use(path):
    gc.collect(), await_dropped_engines()
    before = threading.active_count()
    llm = LLM(path, device="cpu", threads=3)
    sequence, stream = llm.sequence(), llm.stream([5])
    assert threading.active_count() == before + 3
    llm.close(), llm.close()
    assert threading.active_count() == before
    for use in (llm.generate, llm.score, sequence.append, lambda _: sequence.fork(), lambda _: next(stream)):
        with pytest.raises(ValueError, match="the model is closed"):
            use([1])


def test_closing_fails_the_requests_that_run_or_wait(load):
    llm = load(max_sequences=1)
    closer = greedy(9, logits_processor=lambda tokens, logits: llm.close() or logits)
    with pytest.raises(ValueError, match="the model is closed"):
        llm.generate_batch([[5], [6]], [closer, None])
    llm.close()
    assert not llm._engine.runner.programs


def test_a_stream_keeps_its_model_alive(path):
    stream = LLM(path, device="cpu", threads=1).stream([5], greedy(5))
    gc.collect()
    assert len(list(stream)) == 5


def test_a_callback_that_refers_to_the_model_does_not_keep_it_alive(path):
    owner = {}
    owner["model"] = LLM(path, device="cpu", threads=1, progress=lambda *report, owner=owner: None)
    loop = owner["model"]._engine.loop
    del owner
    gc.collect()
    assert loop.is_closed


def test_an_edit_that_is_interrupted_while_it_waits_never_happens(load, monkeypatch):
    sequence = (llm := load()).sequence()
    sequence.append(TOKENS[:10])
    gate = Gate(llm, monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.generate, [5], greedy(2))
        gate.wait()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("gpullm.engine.engine.Future.result", Mock(side_effect=KeyboardInterrupt))
            sequence.remove(0, 5)
        gate.open()
    assert len(sequence.fork()) == 10


def test_a_sequence_that_is_closed_between_its_steps_stops(load, monkeypatch):
    gate = Gate(llm := load(context_length=600), monkeypatch)
    sequence = llm.sequence()
    with ThreadPoolExecutor(1) as pool:
        appending = pool.submit(sequence.append, TOKENS[:600])
        gate.wait(), sequence.close(), gate.open()
        with pytest.raises(ValueError, match="the sequence is closed"):
            appending.result()
    assert_nothing_is_held(llm)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finalizer
def test_ctrl_c_at_any_call_leaks_nothing_and_changes_no_sequence(load):
    llm = load()
    expected, sequence = llm.generate([1, 5], greedy(2)).tokens, llm.sequence()
    for countdown in itertools.count():
        calls, has_appended = itertools.count(), False

        def interrupt(frame, event, argument, countdown=countdown, calls=calls):
            is_ours = "gpullm/engine" in frame.f_code.co_filename
            if is_ours and event in ("call", "c_return") and next(calls) == countdown:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            with suppress(KeyboardInterrupt):
                assert [chunk.tokens[0] for chunk in llm.stream([1, 5], greedy(2))] == expected
                sequence.append([7, 8])
                has_appended = True
        finally:
            sys.setprofile(None)
        assert len(sequence) == 2 * has_appended
        if next(calls) <= countdown:
            break
    sequence.close(), gc.collect()
    assert countdown > 30
    assert_nothing_is_held(llm)


def test_a_process_may_fork_or_exit_in_the_middle_of_a_request(path):
    script = f"""
import os, gpullm
llm = gpullm.LLM({str(path)!r}, device="cpu")
stream = llm.stream([5], gpullm.SamplingParams(ignore_eos=True, context_shift=True))
next(stream)
if not os.fork():
    try:
        llm.generate([5])
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    environment = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "cannot be used in a forked process" in result.stdout
