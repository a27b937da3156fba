import gc
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest

from gpullm import LLM, DeviceError, ModelError, SamplingParams, UnsupportedError
from gpullm.backends import HOST
from gpullm.files import GgufFile
from gpullm.quant import decode
from tests.comparing import relative_error
from tests.engine import llama_cpp_logits as stored
from tests.engine.small import (
    IDS,
    SHAPE,
    TOKENS,
    directions,
    greedy,
    lora_tensors,
    watched,
    write_control_vector,
    write_lora,
)
from tests.models import formats, tiny
from tests.models.tiny import write_model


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


def test_a_control_vector_from_arrays_equals_its_file_and_rescales_in_place(load, tmp_path):
    llm, given = load(), directions(SHAPE)[0]
    stored_one = llm.load_adapter(write_control_vector(tmp_path / "control.gguf", SHAPE), scale=3)
    made = llm.control_vector({-1: given}, scale=2)
    given[:], placement = 0, llm.placement
    scores = [llm.score(TOKENS[:9], adapters=[one]) for one in (stored_one, made.scaled(1.5), made)]
    assert np.array_equal(scores[0], scores[1]) and not np.array_equal(scores[1], scores[2])
    assert llm.placement == placement


def test_a_direction_is_added_to_its_block_s_hidden_states(load):
    llm, (direction,) = load(), directions(SHAPE)
    plain, steered = (
        llm.hidden_states([TOKENS[:9]], layers=[0], adapters=adapters)[0]
        for adapters in ([], [llm.control_vector({0: direction}).scaled(-2)])
    )
    np.testing.assert_allclose(steered, plain - 2 * direction, atol=1e-5)


def test_bad_directions_are_named(load):
    llm, ones = load(), np.ones(SHAPE.width)
    for given, error, message in [
        ([ones], TypeError, "must be a dict from layers to vectors"),
        ({}, ValueError, "directions is empty"),
        ({2: ones}, ValueError, "a layer must be at most 1"),
        ({1: ones, -1: ones}, ValueError, "layer 1 has two directions"),
        ({1: ones[1:]}, ValueError, r"layer 1 must be \[64\], not \[63\]"),
        ({1: ones * np.nan}, ValueError, "layer 1 must be finite"),
    ]:
        with pytest.raises(error, match=message):
            llm.control_vector(given)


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


def test_another_scale_shares_the_weights_and_no_prefix(load, lora):
    llm, other = load(), load()
    adapter, buffers = llm.load_adapter(lora, scale=2), llm._engine.runner._placement.persistent_buffers._buffers
    before, scaled = len(buffers), [adapter.scaled(-0.25), adapter.scaled(0.5).scaled(0.5), adapter]
    del adapter
    together = llm.generate_batch([TOKENS[:20]] * 3, [greedy(6, adapters=one, logprobs=0) for one in scaled])
    for scale, completion in zip((-0.5, 0.5, 2), together, strict=True):
        alone = other.generate(TOKENS[:20], greedy(6, adapters=other.load_adapter(lora, scale=scale), logprobs=0))
        assert (completion.logprobs, completion.usage.cached_tokens) == (alone.logprobs, 0)
    del scaled[1:]
    gc.collect()
    assert llm.generate(TOKENS[:20], greedy(1, adapters=scaled[0].scaled(-1))).usage.cached_tokens == 19
    assert len(buffers) == before
    for factor in (None, "2", np.inf):
        with pytest.raises((TypeError, ValueError), match="factor must be"):
            scaled[0].scaled(factor)


def test_an_adapter_is_freed_when_it_is_dropped(load, lora):
    llm = load()
    persistent_buffers = llm._engine.runner._placement.persistent_buffers._buffers
    before, adapter = len(persistent_buffers), llm.load_adapter(lora)
    llm.generate([5, 6], greedy(2, adapters=adapter))
    assert len(persistent_buffers) == before + len(lora_tensors(SHAPE))
    dropped = weakref.ref(adapter)
    del adapter
    llm.sequence().close(), gc.collect(), llm.sequence().close()
    assert (dropped(), len(persistent_buffers)) == (None, before)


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
        (changed(output__weight__lora_a=np.full((4, 64), np.inf, "f4")), {}, ModelError, "are not finite"),
        (changed(output__weight__lora_a=np.full((4, 64), 3e38, "f4")), {}, ModelError, r"beyond 1e\+09"),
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


def adapter_files(folder, name, dtype=np.float16):
    """Three LoRAs of one layout with other alphas, one of another rank, and two control vectors."""
    shape, files, unfit = (
        tiny.ROWS[name].shape,
        [],
        r"per_layer_token_embd|.*ssm_conv" + r"|blk\.[23]\.attn_[kv]\." * (name == "gemma4"),
    )
    norms = {key: x for key, x in tiny.weights(name).items() if re.fullmatch(r"(blk\.0\..*|output)_norm.weight", key)}
    for seed, rank in enumerate((8, 8, 8, 4)):
        tensors = {key: x for key, x in lora_tensors(shape, seed, rank, dtype).items() if not re.match(unfit, key)}
        tensors |= {key: x + np.float32(0.1 * seed) for key, x in norms.items()}
        files.append(write_lora(folder / f"{seed}.gguf", tensors, 4.0 + seed, shape.architecture))
    return [*files, *[write_control_vector(folder / "control.gguf", shape)] * 2]


CHOICES = [[], [0], [1], [2], [3], [0, 2], [1, 3, 5], [4], [0, 1, 2, 3, 4, 5]]


def choices_of(llm, files):
    adapters = [llm.load_adapter(path, scale=0.3 + 0.1 * at) for at, path in enumerate(files)]
    return [[adapters[at] for at in choice] for choice in CHOICES]


def logits_together(llm, choices, prompts):
    seen = [[] for _ in prompts]
    each = [
        greedy(3, adapters=adapters, logits_processor=lambda _, x, rows=rows: rows.append(x.copy()) or x)
        for adapters, rows in zip(choices, seen, strict=True)
    ]
    return [one.tokens for one in llm.generate_batch(prompts, each)], seen


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", "Q8_0"), ("mixtral", "F16"), ("gemma4", "F32"), ("qwen35", "Q4_0"), ("phi3", "F32")]
)
def test_a_batch_of_different_adapters_gives_the_bits_that_each_gives_in_a_model_of_its_own(
    load, tmp_path, name, dtype
):
    path, files = tiny.write(tmp_path / "model.gguf", name, dtype=dtype), adapter_files(tmp_path, name)
    llm, prompts = load(path, threads=2), [IDS[at : 2 * at + 3] for at in range(len(CHOICES))]
    _, together = logits_together(llm, choices_of(llm, files), prompts)
    assert llm.activity.steps == 3
    for choice, prompt, actual in zip(CHOICES, prompts, together, strict=True):
        lone = load(path)
        adapters = [lone.load_adapter(files[at], scale=0.3 + 0.1 * at) for at in choice]
        assert np.array_equal(actual, watched(lone, [prompt], greedy(3, adapters=adapters))[1][0]), choice


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("mixtral", {"cpu_experts": True, "expert_cache": 0})])
def test_a_batch_of_different_adapters_on_a_gpu(load, tmp_path, name, options):
    files, results = adapter_files(tmp_path, name)[:2], []
    for llm in (load(tiny.path(name), device="cuda", context_length=64, **options), load(tiny.path(name))):
        first, second = (llm.load_adapter(path, scale=0.3) for path in files)
        results.append(logits_together(llm, [[], [second], [first]], [IDS[:2], IDS[2:5], IDS[5:7]]))
        if options and llm.device != "cpu":
            for segment in (one for step in llm._engine.runner.programs.values() for one in step.program.segments):
                names = {x.name for node in segment.nodes for x in node.inputs if ".lora_" in x.name}
                assert all(("_exps" in one) == (segment.backend.name == "cpu") for one in names)
    assert results[0][0] == results[1][0]
    assert relative_error(*(np.concatenate(logits)[:, 3:] for _, logits in results)) < 3e-3


def test_dropping_one_adapter_of_a_stack_leaves_the_others_as_they_were(load, tmp_path):
    llm = load(tiny.path("llama"))
    adapters = [llm.load_adapter(path) for path in adapter_files(tmp_path, "llama")[:3] * 6]
    expected = [llm.score(IDS[:9], adapters=[one]) for one in adapters]
    assert [len(stack.members) for stack in llm._engine.runner._stacks] == [16, 2]
    del adapters[::2], expected[::2]
    assert all(np.array_equal(llm.score(IDS[:9], adapters=[a]), b) for a, b in zip(adapters, expected, strict=True))
    assert [len(stack.members) for stack in llm._engine.runner._stacks] == [8, 1]


def test_the_memory_plan_counts_adapters(load, lora, monkeypatch):
    llm, size = load(), sum(x.nbytes for x in lora_tensors(SHAPE).values())
    (plain,), adapters = llm.placement, [llm.load_adapter(lora) for _ in range(2)]
    assert llm.placement == (replace(plain, adapter_bytes=2 * size),)
    assert llm.generate([5], greedy(1)).timings.memory == {"cpu": plain.total_bytes + 2 * size}
    monkeypatch.setattr(HOST.memory, "free_bytes", lambda: size)
    with pytest.raises(DeviceError, match=r"cpu has 0\.0 MiB free, and the adapter needs"):
        llm.load_adapter(lora)
    adapters.clear(), llm.sequence().close()
    assert llm.placement == (plain,)


def test_a_call_keeps_its_adapters_when_the_caller_drops_them(load, lora, monkeypatch):
    active = [(llm := load(batch_tokens=8)).load_adapter(lora)]
    expected, launch = llm.score(IDS[:40], adapters=active), llm._engine.runner.launch
    monkeypatch.setattr(llm._engine.runner, "launch", lambda *step: active.clear() or launch(*step))
    assert np.array_equal(llm.score(IDS[:40], adapters=active), expected)
