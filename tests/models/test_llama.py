"""What "matches" means: 1e-4 in float32, 3e-3 through float16, and when quantized at most twice llama.cpp's error."""

from dataclasses import replace

import numpy as np
import pytest

from bench.synthetic import Shape, write_llama
from gpullm import LLM, ModelError, UnsupportedError
from tests.comparing import relative_error
from tests.models import tiny

SMALL = Shape(2, 64, 96, heads=4, key_heads=2, vocabulary=270, context=700)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return tiny.write_mixed(tmp_path_factory.mktemp("models") / "mixed.gguf")


@pytest.fixture(scope="module")
def widened(mixed):
    return tiny.write_widened(mixed.with_name("widened.gguf"), mixed)


@pytest.fixture(scope="module")
def llama_cpp():
    return dict(np.load(tiny.STORED))


def logits(path, **options):
    with LLM(path, **options) as llm, llm.sequence() as sequence:
        return tiny.prefill_then_decode(sequence.append)


def scatter_slots(llm, count):
    """Leave the pool with free slots only here and there."""
    memory = llm._engine.memory
    everything = memory.pool.take(memory.pool.size)
    memory.pool.give_back(np.random.default_rng(0).choice(everything, count, replace=False).tolist())


def test_the_reference_gives_llama_cpp_s_float32_logits(mixed, llama_cpp):
    assert relative_error(logits(mixed, device="reference", kv_cache_type="f32"), llama_cpp["widened"]) < 1e-4


def test_the_comparison_would_notice_a_wrong_rope_or_norm(mixed, llama_cpp):
    for overrides in (
        {"llama.rope.freq_base": 9000.0},
        {"llama.rope.dimension_count": 62},
        {"llama.attention.layer_norm_rms_epsilon": 0.2},
    ):
        assert (
            relative_error(logits(mixed, device="reference", metadata_overrides=overrides), llama_cpp["widened"]) > 0.03
        )


def test_float32_weights_match_on_a_device(widened, llama_cpp, device):
    error = relative_error(logits(widened, device=device, kv_cache_type="f32"), llama_cpp["widened"])
    assert error < (3e-3 if device == "cuda" else 1e-4)


def test_mixed_formats_match_in_scattered_slots(mixed, llama_cpp, device):
    with LLM(mixed, device=device, context_length=300, cache_tokens=300) as llm, llm.sequence() as sequence:
        scatter_slots(llm, len(tiny.TOKENS))
        actual = tiny.prefill_then_decode(sequence.append)
        assert np.diff(sequence._state.slots).mean() > 3
    assert relative_error(actual, llama_cpp["widened"]) < 2 * relative_error(llama_cpp["mixed"], llama_cpp["widened"])


@pytest.mark.parametrize("chunks", [[600], [1, 1, 2, 4, 5, 16, 17, 64, 65]], ids=["two-chunks", "every-bucket"])
def test_any_chunking_beside_another_sequence_matches(tmp_path, device, chunks):
    path = write_llama(tmp_path / "model.gguf", replace(SMALL, layers=1, heads=2, key_heads=1), "F32")
    tokens = np.random.default_rng(0).integers(0, SMALL.vocabulary, sum(chunks))
    with LLM(path, device="reference", kv_cache_type="f32") as llm:
        expected = llm.sequence().append(tokens, all_logits=True)
    with LLM(path, device=device, kv_cache_type="f32") as llm:
        sequence, other, actual = llm.sequence(), llm.sequence(), []
        for chunk in np.split(tokens, np.cumsum(chunks)[:-1]):
            actual.append(sequence.append(chunk, all_logits=True))
            other.append([7])
        last = llm.sequence().append(tokens)
    tolerance = 3e-3 if device == "cuda" else 1e-4
    assert relative_error(np.concatenate(actual), expected) < tolerance
    assert relative_error(last, expected[-1:]) < tolerance


def test_blocks_that_predict_further_tokens_are_not_run(tmp_path):
    def first_logits(metadata, tensors=None):
        path = write_llama(tmp_path / "model.gguf", SMALL, "F16", metadata=metadata, tensors=tensors)
        with LLM(path, device="reference") as llm:
            return llm.sequence().append([5, 6])

    extra = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    assert np.array_equal(first_logits(extra), first_logits({}))
    assert np.array_equal(first_logits(extra, {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}), first_logits({}))


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "message"),
    [
        ({"general.architecture": "other"}, {}, ModelError, "unknown architecture 'other'; gpullm runs llama"),
        ({"general.architecture": "clip"}, {}, ModelError, "vision projector"),
        ({"llama.attention.head_count": 0}, {}, ModelError, "head_count must be a whole number from 1"),
        ({"llama.attention.head_count_kv": 3}, {}, ModelError, "head_count_kv is 3, which does not divide 4"),
        ({"llama.feed_forward_length": 128}, {}, ModelError, r"ffn_gate.weight is \[96, 64\], but .* \[128, 64\]"),
        ({"llama.embedding_length": None}, {}, ModelError, "llama.embedding_length is missing"),
        ({"llama.rope.dimension_count": 18}, {}, ModelError, "dimension_count must be a whole number from 2 to 16"),
        ({"llama.rope.scaling.type": "yarn"}, {}, UnsupportedError, "rope scaling 'yarn'"),
        ({"llama.expert_count": 8}, {}, UnsupportedError, "mixture of experts"),
        ({}, {"blk.1.ffn_up.weight": None}, ModelError, "blk.1.ffn_up.weight is missing"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, UnsupportedError, "'blk.0.attn_q.scale' is not a part"),
        ({}, {"output.weight": np.ones((270, 64))}, UnsupportedError, "output.weight is F64"),
    ],
)
def test_a_file_that_is_no_llama_is_refused_before_anything_is_loaded(tmp_path, metadata, tensors, error, message):
    path = write_llama(tmp_path / "model.gguf", SMALL, "F16", metadata=metadata, tensors=tensors)
    with pytest.raises(error, match=message):
        LLM(path, device="cpu", progress=lambda *report: pytest.fail("began to load"))
