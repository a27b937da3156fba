import gc
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from bench.shapes import Shape
from gpullm import LLM, ContextOverflowError, DeviceError, ModelError, SamplingParams
from tests.models.tiny import write_model

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=400, context=40)
    return write_model(tmp_path_factory.mktemp("models") / "model.gguf", shape, "Q8_0")


@pytest.fixture
def llm(path):
    with LLM(path, device="cpu", max_sequences=4, cache_tokens=100) as loaded:
        yield loaded


def test_greedy_generation_follows_the_logits(path, device):
    with LLM(path, device=device) as llm, llm.sequence() as sequence:
        completion, pending = llm.generate([1, 300, 301], GREEDY), [1, 300, 301]
        for token in completion.tokens:
            assert sequence.append(pending)[0].argmax() == token
            pending = [token]
    assert (completion.finish_reason, completion.usage.prompt_tokens, completion.usage.completion_tokens) == (
        "length",
        3,
        12,
    )
    assert completion.timings.prompt > 0 < completion.timings.decode


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_joins_to_the_completion(llm, seed):
    """This model says random bytes, so characters are often split over tokens and cut by max_tokens."""
    params = SamplingParams(max_tokens=20, seed=seed, temperature=2)
    completion, chunks = llm.generate("Hi", params), list(llm.stream("Hi", params))
    assert "".join(chunk.text for chunk in chunks) == completion.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [completion.finish_reason]
    assert completion.text == b"".join(map(llm.tokenizer.token_bytes, completion.tokens)).decode(errors="replace")
    assert llm.generate(llm.tokenizer.encode("Hi"), params).tokens == completion.tokens


def test_generation_ends_at_a_stop_string_or_an_end_token(path, llm):
    whole = llm.generate("Hi", GREEDY)
    stopped = llm.generate("Hi", SamplingParams(temperature=0, stop=" w"))
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(" w")[0], "stop")
    with LLM(path, device="cpu", metadata_overrides={"tokenizer.ggml.eot_token_id": whole.tokens[2]}) as ending:
        ended = ending.generate("Hi", SamplingParams(temperature=0))
    assert (ended.tokens, ended.finish_reason) == (whole.tokens[:3], "stop")


def test_a_prompt_must_leave_room_for_one_token(llm):
    assert len(llm.generate([5] * 39, GREEDY).tokens) == 1
    assert llm.generate([5] * 39, SamplingParams(max_tokens=0)).tokens == []
    for length in (40, 41):
        with pytest.raises(ContextOverflowError, match=f"the prompt has {length} tokens, .* context of 40"):
            llm.stream([5] * length)


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([1, 400], ValueError, "token id 400 at position 1 is out of range: the ids are 0 to 399"),
        (np.array([2**32 + 5]), ValueError, "out of range"),
        ([-1], ValueError, "out of range"),
        ([1.0], TypeError, "holds a float"),
        ([[1]], TypeError, "holds a list"),
        (b"Hi", TypeError, "not bytes"),
        ({1, 2}, TypeError, "not set"),
        ([], ValueError, "no tokens"),
    ],
)
def test_bad_tokens_never_reach_a_kernel(llm, tokens, error, message):
    for use in (llm.stream, llm.sequence().append):
        with pytest.raises(error, match=message):
            use(tokens)


def test_an_append_that_fails_changes_nothing(llm, monkeypatch):
    sequence, twin = llm.sequence(), llm.sequence()
    sequence.append([1, 2, 3]), twin.append([1, 2, 3])
    with pytest.raises(ContextOverflowError, match="41 tokens do not fit in the context of 40"):
        sequence.append([5] * 38)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "gpullm.runtime.program._as_array", Mock(side_effect=KeyboardInterrupt)
        )  # after the cache was written
        sequence.append([8, 9])
    assert len(sequence) == 3
    assert np.array_equal(sequence.append([4]), twin.append([4]))


def test_limits_are_named_and_room_comes_back(llm):
    held = [llm.sequence() for _ in range(4)]
    with pytest.raises(ContextOverflowError, match="all 4 sequences are in use"):
        llm.generate("Hi")
    held[0].append([5] * 40), held[1].append([5] * 40)
    with pytest.raises(ContextOverflowError, match="room for 20 more of its 100 tokens, not 21"):
        held[2].append([5] * 21)
    held[0].close()
    held[2].append([5] * 21)
    with pytest.raises(ValueError, match="the sequence is closed"):
        held[0].append([5])
    del held
    gc.collect()
    for _ in range(10):  # a stream that is closed or dropped gives back its sequence too
        next(stream := llm.stream([5] * 30, GREEDY))
        stream.close()
        next(llm.stream([5] * 30, GREEDY))


@pytest.mark.cuda
def test_closing_gives_back_the_device_s_memory(path):
    llm = LLM(path, device="cuda", cache_tokens=200_000)
    llm.generate([1], GREEDY)
    device = llm._engine.devices.chosen[0].device
    # On a real GPU other processes change what is free, so there it counts what this one holds.
    room = device.free_bytes if "simulated" in device.description else lambda: -torch.cuda.memory_allocated()
    gc.disable()  # it must not have to wait for the collector
    try:
        before = room()
        llm.close()
        assert room() - before >= 200_000 * 256
    finally:
        gc.enable()


def test_an_override_that_nothing_reads_is_warned_of(path, caplog):
    overrides = {"llama.context_length": np.int64(20), "general.sampling.top_k": 3, "llama.contxt_length": 5}
    with LLM(path, device="cpu", metadata_overrides=overrides) as llm:
        assert llm.context_length == 20
    assert [record.args for record in caplog.records] == [("llama.contxt_length",)]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "gpu"}, ValueError),
        ({"threads": 0}, ValueError),
        ({"prefill_threads": 0}, ValueError),
        ({"numa": "off"}, ValueError),
        ({"context_length": "long"}, TypeError),
        ({"kv_cache_type": "q4_k"}, ValueError),
        ({"progress": "bar"}, TypeError),
    ],
)
def test_a_bad_option_is_named(path, options, error):
    with pytest.raises(error, match=next(iter(options))):
        LLM(path, **options)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.gguf: no such file or folder"):
        LLM(tmp_path / "absent.gguf", device="cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_cuda_without_cuda_fails_and_auto_warns_only_if_it_sees_a_driver(path, monkeypatch, caplog):
    with pytest.raises(DeviceError, match="CUDA cannot be used: "):
        LLM(path, device="cuda")
    monkeypatch.setattr("gpullm.backends.discovery._missing_driver", lambda: None)
    with LLM(path) as llm:
        assert llm.device == "cpu"
    assert "running on the CPU: CUDA cannot be used: torch" in caplog.text


def test_a_cached_cpu_run_imports_neither_torch_nor_numba_and_prints_nothing(path, llm):
    llm.generate([1, 2], GREEDY)
    script = f"""
import sys, gpullm
gpullm.LLM({str(path)!r}, device="cpu").generate([1, 2], gpullm.SamplingParams(max_tokens=3))
assert not {{"torch", "numba", "huggingface_hub"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
