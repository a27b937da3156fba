"""What "matches" means: 1e-4 in float32, 3e-3 through float16, and when quantized at most twice llama.cpp's error."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from bench.shapes import Shape
from gpullm import LLM, ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.models.rope import Rope
from gpullm.models.settings import Settings
from tests.comparing import relative_error
from tests.models import formats
from tests.models.tiny import write_model

SMALL = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=270, context=700)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {path.stem: path for name in formats.MODELS for path in formats.write(folder, name)}


@pytest.fixture(scope="module")
def llama_cpp():
    return dict(np.load(formats.STORED))


def logits(path, **options):
    with LLM(path, **options) as llm, llm.sequence() as sequence:
        return formats.prefill_then_decode(sequence.append)


def scatter_slots(llm, count):
    """Leave the pool with free slots only here and there."""
    kv = llm._engine.runner.kv
    everything = kv.pool.allocate(kv.pool.size)
    for slot in np.random.default_rng(0).choice(everything, count, replace=False).tolist():
        kv.pool.free(slot)


@pytest.mark.parametrize("name", formats.MODELS)
def test_the_reference_gives_llama_cpp_s_float32_logits(models, llama_cpp, name):
    actual = logits(models[name], device="reference", kv_cache_type="f32")
    assert relative_error(actual, llama_cpp[f"{name}-widened"]) < 1e-4


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("usual", {"llama.rope.freq_base": 9000.0}),
        ("usual", {"llama.rope.dimension_count": 62}),
        ("usual", {"llama.attention.layer_norm_rms_epsilon": 0.2}),
        ("experts", {"llama.expert_used_count": 3}),
        ("experts", {"llama.rope.scaling.original_context_length": 256}),
        ("experts", {"llama.rope.scaling.attn_factor": 1.0}),
    ],
)
def test_the_comparison_would_notice_a_wrong_setting(models, llama_cpp, name, overrides):
    actual = logits(models[name], device="reference", metadata_overrides=overrides)
    assert relative_error(actual, llama_cpp[f"{name}-widened"]) > 0.03


@pytest.mark.parametrize("name", ["usual-widened", "experts-widened"])
def test_float32_weights_match_on_a_device(models, llama_cpp, device, name):
    error = relative_error(logits(models[name], device=device, kv_cache_type="f32"), llama_cpp[name])
    assert error < (3e-3 if device == "cuda" else 1e-4)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("usual", "cpu"),
        pytest.param("rarer", "cpu", marks=pytest.mark.rare),
        pytest.param("usual", "cuda", marks=[pytest.mark.cuda, pytest.mark.rare]),
        pytest.param("rarer", "cuda", marks=pytest.mark.standin),
    ],
)
def test_mixed_formats_match_in_scattered_slots(models, llama_cpp, name, device):
    with LLM(models[name], device=device, context_length=300, cache_tokens=300) as llm, llm.sequence() as sequence:
        scatter_slots(llm, len(formats.TOKENS))
        actual = formats.prefill_then_decode(sequence.append)
        assert np.diff(sequence._state.slots).mean() > 3
    exact = llama_cpp[f"{name}-widened"]
    assert relative_error(actual, exact) < 2 * relative_error(llama_cpp[name], exact)


def test_a_quantized_cache_is_near_a_float_one(tmp_path, device):
    path = write_model(tmp_path / "model.gguf", replace(SMALL, heads=2, kv_heads=1), "F32")
    results = []
    for options in ({"device": device, "kv_cache_type": "q8_0"}, {"device": "reference", "kv_cache_type": "f32"}):
        with LLM(path, **options) as llm, llm.sequence() as sequence:
            results.append(np.concatenate([sequence.append(tokens) for tokens in (range(9), [5], [6])]))
    assert 1e-3 < relative_error(*results) < 0.05
    with pytest.raises(UnsupportedError, match="a Q8_0 cache needs heads that are a multiple of 32, not 16"):
        LLM(write_model(tmp_path / "narrow.gguf", SMALL, "F32"), device=device, kv_cache_type="q8_0")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"truncate": False}, {"yarn_truncate": False}),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, {"yarn_log_multiplier": 1.0}),
        ({"mscale": 1.0, "mscale_all_dim": 0.6}, {"yarn_log_multiplier": 0.6}),
        ({"attention_factor": 1.3, "beta_fast": 4.0}, {"yarn_attn_factor": 1.3, "yarn_beta_fast": 4.0}),
    ],
)
def test_yarn_s_magnitude_is_applied_once(theirs, ours):
    scaling = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 512, **theirs}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=4096, rope_parameters=scaling)
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    keys = {"type": "yarn", "factor": 8.0, "original_context_length": 512, **ours}
    metadata = {"general.architecture": "llama"} | {f"llama.rope.scaling.{key}": keys[key] for key in keys}
    rope = Rope.read(Settings(Metadata(metadata), {"context_length": 4096}), weights=(), head_size=64)
    assert rope.magnitude == pytest.approx(expected.attention_scaling)
    assert np.allclose(rope.frequencies.read().view(np.float32), expected.inv_freq, rtol=1e-5, atol=0)


@pytest.mark.parametrize("chunks", [[600], [1, 1, 2, 4, 5, 16, 17, 64, 65]], ids=["two-chunks", "every-bucket"])
def test_any_chunking_beside_another_sequence_matches(tmp_path, device, chunks):
    path = write_model(tmp_path / "model.gguf", replace(SMALL, layers=1, heads=2, kv_heads=1), "F32")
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
        path = write_model(tmp_path / "model.gguf", SMALL, "F16", metadata=metadata, tensors=tensors)
        with LLM(path, device="reference") as llm:
            return llm.sequence().append([5, 6])

    extra = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    assert np.array_equal(first_logits(extra), first_logits({}))
    assert np.array_equal(first_logits(extra, {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}), first_logits({}))


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "message"),
    [
        ({"general.architecture": "other"}, {}, ModelError, "unknown architecture 'other'; gpullm runs .*llama"),
        ({"general.architecture": "clip"}, {}, ModelError, "vision projector"),
        ({"llama.attention.head_count": 0}, {}, ModelError, "head_count must be a whole number from 1"),
        ({"llama.attention.head_count_kv": 3}, {}, ModelError, "head_count_kv is 3, which does not divide 4"),
        ({"llama.feed_forward_length": 128}, {}, ModelError, r"ffn_gate.weight is \[96, 64\], but .* \[128, 64\]"),
        ({"llama.embedding_length": None}, {}, ModelError, "llama.embedding_length is missing"),
        ({"llama.rope.dimension_count": 18}, {}, ModelError, "dimension_count must be a whole number from 2 to 16"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, UnsupportedError, "rope scaling 'dynamic'"),
        (
            {"llama.expert_count": 2, "llama.expert_used_count": 3},
            {"blk.0.ffn_gate_inp.weight": np.ones((2, 64), np.float32)},
            ModelError,
            "used_count must be .* from 1 to 2",
        ),
        ({}, {"blk.1.ffn_up.weight": None}, ModelError, "blk.1.ffn_up.weight is missing"),
        ({}, {"blk.0.attn_norm.scale": np.ones(1, np.float32)}, UnsupportedError, "'blk.0.attn_norm.scale' is not a"),
        ({}, {"blk.0.attn_q.scale": np.ones(3, np.float32)}, ModelError, r"attn_q.scale is \[3\], but"),
        ({}, {"output.weight": np.ones((270, 64))}, UnsupportedError, "output.weight is F64"),
    ],
)
def test_a_file_that_is_no_llama_is_refused_before_anything_is_loaded(tmp_path, metadata, tensors, error, message):
    path = write_model(tmp_path / "model.gguf", SMALL, "F16", metadata=metadata, tensors=tensors)
    with pytest.raises(error, match=message):
        LLM(path, device="cpu", progress=lambda *report: pytest.fail("began to load"))
