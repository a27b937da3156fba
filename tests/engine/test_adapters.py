import gc
import weakref

import numpy as np
import pytest

from bench.synthetic import write_model
from gpullm import LLM, ModelError, SamplingParams, UnsupportedError
from gpullm.files import GgufFile
from gpullm.quant import decode
from tests.comparing import relative_error
from tests.engine import llama_cpp_logits as stored
from tests.engine.small import SHAPE, TOKENS, greedy, lora_tensors, write_control_vector, write_lora
from tests.models import formats, tiny


@pytest.fixture
def lora(tmp_path):
    return write_lora(tmp_path / "lora.gguf", lora_tensors(SHAPE))


def test_a_lora_and_a_control_vector_give_llama_cpp_s_logits(load, tmp_path, device, tolerance):
    llm, expected = load(formats.write(tmp_path, "experts")[0], device=device), np.load(stored.STORED)
    lora = llm.load_adapter(write_lora(tmp_path / "lora.gguf", lora_tensors(stored.SHAPE)), scale=stored.LORA_SCALE)
    control = llm.load_adapter(
        write_control_vector(tmp_path / "control.gguf", stored.SHAPE), scale=stored.CONTROL_SCALE
    )
    for name, adapters in (("lora", [lora]), ("lora and control vector", [control, lora])):
        assert relative_error(stored.plain(llm.sequence(adapters=adapters), formats.TOKENS), expected[name]) < tolerance


@pytest.mark.parametrize(("alpha", "factor"), [(None, 0.5), (16.0, 2.0)])
def test_a_lora_equals_the_merged_weights(load, path, tmp_path, alpha, factor):
    tensors, file = lora_tensors(SHAPE, dtype=np.float16), GgufFile(path)
    merged = {name: decode(file.data(name), "F32").copy() for name in file.tensors}
    for name in (name for name in merged if f"{name}.lora_a" in tensors):
        down, up = (tensors[f"{name}.lora_{part}"].astype(np.float32) for part in "ab")
        merged[name] += factor * (down @ up.T if name == "token_embd.weight" else up @ down)
    llm = load()
    adapter = llm.load_adapter(write_lora(tmp_path / "lora.gguf", tensors, alpha), scale=0.5)
    adapter.path.unlink()
    expected = load(write_model(tmp_path / "merged.gguf", SHAPE, "F32", tensors=merged)).score(TOKENS[:30])
    assert relative_error(llm.score(TOKENS[:30], adapters=[adapter])[None], expected[None]) < 1e-4


def test_one_prompt_under_two_adapters_shares_no_cache(load, lora):
    llm = load()
    choices = [[], [llm.load_adapter(lora)], [llm.load_adapter(lora, scale=-1)]]
    each = [greedy(6, adapters=adapters) for adapters in choices]
    together = llm.generate_batch([TOKENS[:20]] * 6, each * 2)
    assert [completion.usage.cached_tokens for completion in together[:3]] == [0, 0, 0]
    alone = [llm.sequence(adapters=params.adapters).generate(TOKENS[:20], params).tokens for params in each]
    assert [completion.tokens for completion in together] == alone * 2
    assert len(set(map(tuple, alone))) == 3
    assert llm.generate(TOKENS[:20], each[1]).usage.cached_tokens == 19


def test_an_adapter_is_freed_when_it_is_dropped(load, lora):
    llm = load()
    residents = llm._engine.runner._placement.residents._buffers
    before, adapter = len(residents), llm.load_adapter(lora)
    llm.generate([5, 6], greedy(2, adapters=adapter))
    assert len(residents) == before + len(lora_tensors(SHAPE))
    dropped = weakref.ref(adapter)
    del adapter
    llm.sequence().close(), gc.collect(), llm.sequence().close()
    assert (dropped(), len(residents)) == (None, before)


def changed(**changes):
    tensors = lora_tensors(SHAPE) | {name.replace("__", "."): value for name, value in changes.items()}
    return {name: value for name, value in tensors.items() if value is not None}


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        (changed(output__weight__lora_b=None), {}, ModelError, "output.weight.lora_b is missing"),
        (changed(output__weight__lora_a=None), {}, ModelError, "output.weight.lora_a is missing"),
        (changed(output__weight__lora_a=np.ones((4, 32), np.float32)), {}, ModelError, r"the model implies \[4, 64\]"),
        (changed(blk__9__attn_q__weight__lora_a=np.ones((4, 64), np.float32)), {}, ModelError, "'blk.9.attn_q"),
        ({}, {}, ModelError, "has no tensors"),
        (changed(), {"architecture": "qwen2"}, ModelError, "is for qwen2, and the model is llama"),
        (changed(), {"kind": "ia3"}, UnsupportedError, "'ia3'"),
    ],
)
def test_an_adapter_that_does_not_fit_is_named(load, tmp_path, tensors, options, error, message):
    with pytest.raises(error, match=f"bad.gguf: .*{message}"):
        load().load_adapter(write_lora(tmp_path / "bad.gguf", tensors, **options))


@pytest.mark.parametrize(("name", "scale"), [("llama", 1.0), ("gemma3", 0.4), ("gpt2", 1.0)])
def test_a_lora_s_norms_give_the_logits_of_a_model_that_has_them(load, tmp_path, device, tolerance, name, scale):
    random, weights = np.random.default_rng(0), tiny.weights(name)
    norms = {key: x + random.normal(0, 0.3, x.shape).astype("f4") for key, x in weights.items() if "_norm." in key}
    merged = {key: weights[key] + np.float32(scale) * (norms[key] - weights[key]) for key in norms}
    llm = load(tiny.path(name), device=device)
    tuned = load(tiny.write(tmp_path / "tuned.gguf", name, tensors=weights | merged), device="reference")
    adapter = llm.load_adapter(write_lora(tmp_path / "lora.gguf", norms, architecture=name), scale=scale)
    sequences = llm.sequence(adapters=[adapter]), tuned.sequence()
    for tokens in (range(5, 14), [14]):
        assert relative_error(*(sequence.append(tokens) for sequence in sequences)) < tolerance


def test_mix_ups_are_named(load, path, lora, tmp_path):
    llm = load()
    adapter = llm.load_adapter(lora)
    with pytest.raises(ModelError, match="neither a LoRA adapter nor a control vector"):
        llm.load_adapter(path)
    with pytest.raises(ModelError, match="this file is an adapter"):
        LLM(write_control_vector(tmp_path / "control.gguf", SHAPE), device="cpu")
    with pytest.raises(ValueError, match="was not loaded by this model"):
        load().generate([5], greedy(1, adapters=[adapter]))
    with pytest.raises(ValueError, match="keeps the adapters that it was opened with"):
        llm.sequence().generate([5], greedy(1, adapters=[adapter]))
    with pytest.raises(TypeError, match=r"what LLM\.load_adapter gives"):
        SamplingParams(adapters=[str(lora)])


def test_gemma_4_s_scale_for_each_expert_covers_a_lora_too(load, tmp_path):
    name, weights = "blk.0.ffn_down_exps.weight", tiny.weights("gemma4-experts")
    pair = {key: x for key, x in lora_tensors(tiny.ROWS["gemma4-experts"].shape).items() if key.startswith(name)}
    weights[name] += 2 * pair[f"{name}.lora_b"] @ pair[f"{name}.lora_a"]
    merged = load(tiny.write(tmp_path / "merged.gguf", "gemma4-experts", tensors=weights), device="reference")
    llm = load(tiny.path("gemma4-experts"), device="reference")
    adapters = [llm.load_adapter(write_lora(tmp_path / "lora.gguf", pair, architecture="gemma4"))]
    assert relative_error(llm.sequence(adapters=adapters).append([5, 6]), merged.sequence().append([5, 6])) < 1e-4
