"""Real processes, over gloo on loopback, give what one process gives."""

import gc
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.rank_speed import layer_bytes
from bench.shapes import Shape
from gpullm import DeviceError, SamplingParams
from tests.comparing import relative_error
from tests.engine.small import (
    IDS,
    assert_nothing_is_held,
    cached_tokens,
    greedy,
    lora_tensors,
    write_control_vector,
    write_lora,
)
from tests.models import tiny
from tests.models.rows import hybrids
from tests.models.test_rotation import write_rotated
from tests.models.tiny import write_model

DENSE = Shape(
    3, tiny.HIDDEN_SIZE, 96, heads=6, kv_heads=3, head_size=32, vocabulary=tiny.VOCABULARY, context=tiny.CONTEXT
)
SHAPES = {"dense": DENSE, "experts": replace(DENSE, experts=5, used_experts=2)}
_RECURRENT_FAMILIES = "qwen35", "qwen3next", "qwen4exp", "mamba", "falcon", "rwkv", "inkling"
RECURRENT = [name for name in tiny.ROWS if name.startswith(_RECURRENT_FAMILIES)]
RECURRENT += hybrids.ROWS

SPLITS = [(name, mode) for name in SHAPES for mode in ("layer", "row")] + [("hybrid", "layer")]
ON_CPUS = [(*split, size, "cpu") for split in SPLITS for size in (2, 3)]
# The simulator is slow, so `make test` takes turns at the sizes.
ON_GPUS = [
    pytest.param(*split, size, "cuda", marks=[pytest.mark.cuda, *[pytest.mark.slow] * (size != quick)])
    for split, quick in zip(SPLITS, (2, 3, 3, 2, 2), strict=True)
    for size in (2, 3)
]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    paths = {name: write_model(folder / f"{name}.gguf", shape, "F32") for name, shape in SHAPES.items()}
    return paths | {"hybrid": tiny.path("qwen35moe")}


def use_gpus(monkeypatch, count):
    if os.environ.get("GPULLM_SIMULATE_CUDA"):
        monkeypatch.setenv("GPULLM_SIMULATE_CUDA", str(count))
    elif torch.cuda.device_count() < count:
        pytest.skip(f"this needs {count} GPUs")


def edited(llm, can_move):
    """The logits after each of some edits."""
    with llm.sequence() as sequence:
        logits = [sequence.append(IDS[:9])]
        with sequence.fork() as fork:
            fork.remove(7)
            logits.append(fork.append(IDS[20:22]))
            if can_move:
                fork.remove(2, 4)
                fork.shift(4, None, -2)
                fork.divide(0, 4, 2)
                logits.append(fork.append(IDS[30:31]))
        return np.concatenate([*logits, sequence.append(IDS[9:10])])


@pytest.mark.parametrize(("name", "mode", "size", "device"), ON_CPUS + ON_GPUS)
def test_batches_prefixes_and_edits(split, alone, models, name, mode, size, device, monkeypatch):
    if device == "cuda":
        use_gpus(monkeypatch, size)
    llm, single = split(models[name], mode, size, device=device), alone(models[name])
    assert [(share.rank, share.device) for share in llm.placement] == [
        (rank, "cpu" if device == "cpu" else f"cuda:{rank}") for rank in range(size)
    ]
    # On CUDA, a step of more than four tokens computes in float16.
    tolerance = 1e-4 if device == "cpu" else 3e-3

    def cold(tokens):
        return single.sequence().append(tokens, all_logits=True)

    assert cached_tokens(llm, [IDS[:10], IDS[30:33], IDS[:12]], 3, cold, tolerance) == [0, 0, 10]
    assert relative_error(edited(llm, name != "hybrid"), edited(single, name != "hybrid")) < tolerance


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, mode) for name in tiny.ROWS for mode in ("layer", "row") if mode == "layer" or name not in RECURRENT],
)
def test_every_architecture(split, alone, name, mode, tmp_path):
    llm, single = split(tiny.path(name), mode, 2), alone(tiny.path(name))
    if tiny.ROWS[name].task == "scores":
        actual, expected = (one.rerank("a", ["b c", "d"])[None] for one in (llm, single))
    elif tiny.ROWS[name].task == "vectors":
        actual, expected = (one.embed([IDS[:12], IDS[20:23]]) for one in (llm, single))
    else:
        sequences = llm.sequence(), single.sequence()
        assert relative_error(*(one.append(IDS[:12]) for one in sequences)) < 1e-4
        # Each goes on from the other's file.
        for number, sequence in enumerate(sequences):
            sequence.save(tmp_path / str(number))
        restored = llm.sequence(state=tmp_path / "1"), single.sequence(state=tmp_path / "0")
        actual = np.concatenate([one.append(IDS[12:13]) for one in restored])
        expected = np.repeat(sequences[1].append(IDS[12:13]), 2, axis=0)
    assert relative_error(actual, expected) < 1e-4
    assert all(0 < share.weight_bytes < 0.9 * single.placement[0].weight_bytes for share in llm.placement)


@pytest.mark.cuda
def test_the_all_reduces_of_a_step_are_in_its_one_graph(split, models, monkeypatch):
    if not os.environ.get("GPULLM_SIMULATE_CUDA"):
        pytest.skip("only the simulator keeps a log")
    use_gpus(monkeypatch, 2)
    llm = split(models["experts"], "row", 2, device="cuda")
    llm.generate(IDS[:1], greedy(2))
    (planned,) = llm._engine.runner.programs.values()
    first, last = ([call.output.tensor.op for call in calls] for calls in planned.program.calls if calls)
    assert (first.count("all_reduce"), last.count("all_reduce")) == (2 * DENSE.layers + 1, 0)  # one is the embedding's
    (log := llm._engine.devices.chosen[0].device.log).clear()
    llm.generate(IDS[1:2], greedy(1))
    assert [entry for entry in log if entry[0] in ("launch", "replay")] == [("replay", len(x)) for x in (first, last)]


@pytest.mark.parametrize("mode", ["layer", "row"])
def test_a_single_rank(split, alone, models, mode, device):
    """With a real GPU this runs NCCL, and captures it, even where there is no second one."""
    if device == "cuda" and "GPULLM_STANDIN" in os.environ:
        pytest.skip("the stand-in has no NCCL")
    llm, single = split(models["dense"], mode, 1, device=device), alone(models["dense"])
    assert llm.generate(IDS[:1], greedy(3)).tokens == single.generate(IDS[:1], greedy(3)).tokens
    assert llm.placement[0].weight_bytes < 1.1 * single.placement[0].weight_bytes


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [["cuda:0", "cpu"], ["cuda:0", "cuda:0"]])
def test_ranks_without_a_gpu_each_talk_through_the_host(split, alone, models, devices):
    llm, single = split(models["dense"], "row", 2, device=devices), alone(models["dense"])
    assert [share.device for share in llm.placement] == devices
    assert relative_error(*(one.sequence().append(IDS[:1]) for one in (llm, single))) < 1e-4


@pytest.mark.standin
def test_every_rank_checks_its_card_for_the_model_and_for_an_adapter(split, alone, cluster, models, tmp_path):
    devices, lora = ["cuda:0", "cuda:0"], write_lora(tmp_path / "lora.gguf", lora_tensors(DENSE))
    wrong = "patch('gpullm.backends.cuda.self_check.Verdicts.read', lambda _: {})\n"
    wrong += "patch('gpullm.backends.cuda.self_check.Comparer.wrong_share', lambda *_: 0.5)\n"
    wrong += "patch('gpullm.backends.cuda.self_check.Verdicts.add', lambda *_: None)"
    with pytest.raises(DeviceError, match=r"on rank 1: cuda:0 .* failed its self-check"):
        split(models["dense"], "layer", 2, device=devices, last={"before": wrong})
    assert "failed its self-check" in cluster.endings()[0]

    def logits(one):
        with one.sequence(adapters=[one.load_adapter(lora)]) as sequence:
            return np.concatenate([sequence.append(IDS[:9], all_logits=True), sequence.append(IDS[9:10])])

    llm = split(models["dense"], "layer", 2, device=devices)
    assert relative_error(logits(llm), logits(alone(models["dense"]))) < 3e-3


@pytest.mark.parametrize("mode", ["layer", "row"])
def test_a_rank_uploads_only_its_share(split, alone, mode, tmp_path):
    path = write_model(tmp_path / "model.gguf", replace(DENSE, layers=4, heads=4, kv_heads=4, feed_forward=256), "F32")
    whole = layer_bytes(alone(path))
    for shares, part in (([1, 1], 0.5), ([1, 3], 0.25)):
        with split(path, mode, 2, tensor_split=shares) as llm:
            assert layer_bytes(llm) == pytest.approx(part * whole, rel=0.02)


def test_rotated_weights_are_cut_between_hadamard_blocks_and_their_adapters_with_them(split, alone, tmp_path):
    path = write_rotated(tmp_path / "model.gguf", "qwen3moe")
    lora = write_lora(tmp_path / "lora.gguf", lora_tensors(tiny.ROWS["qwen3moe"].shape), architecture="qwen3moe")
    llm, single = split(path, "row", 2), alone(tiny.path("qwen3moe"))
    logits = (one.sequence(adapters=[one.load_adapter(lora)]).append(IDS[:9]) for one in (llm, single))
    assert relative_error(*logits) < 1e-4
    assert all(share.weight_bytes < 0.7 * single.placement[0].weight_bytes for share in llm.placement)


@pytest.mark.parametrize(("mode", "size"), [("layer", 3), ("row", 2)])
def test_adapters(split, alone, models, mode, size, tmp_path):
    llm, single = split(models["experts"], mode, size), alone(models["experts"])
    lora = write_lora(tmp_path / "lora.gguf", lora_tensors(SHAPES["experts"]))
    vector = write_control_vector(tmp_path / "vector.gguf", SHAPES["experts"])

    def logits(one):
        adapters = [one.load_adapter(lora, scale=0.7), one.load_adapter(vector)]
        alone = one.sequence(adapters=adapters).append(IDS[:9], all_logits=True)
        adapters += one.load_adapter(other), one.load_adapter(vector, scale=-1)  # which are stacked with those
        adapters.append(one.control_vector({0: np.linspace(-1, 1, SHAPES["experts"].width)}))  # which no file has
        return np.concatenate([alone, one.sequence(adapters=adapters[1:]).append(IDS[:9], all_logits=True)])

    other = write_lora(tmp_path / "other.gguf", lora_tensors(SHAPES["experts"], seed=1))
    assert relative_error(logits(llm), logits(single)) < 1e-4
    gc.collect()  # which drops them on every rank
    assert relative_error(*(one.sequence().append(IDS[:9]) for one in (llm, single))) < 1e-4


@pytest.mark.parametrize("mode", ["layer", "row"])
def test_every_kind_of_input_and_output(split, alone, models, mode):
    llm, single = split(models["dense"], mode, 3), alone(models["dense"])
    vectors = np.random.default_rng(0).normal(size=(200, tiny.HIDDEN_SIZE))  # too many for one mailbox
    for result in (
        lambda one: one.sequence().append_embeddings(vectors),
        lambda one: one.sequence().hidden_states(IDS[:5], layers=[0, 1, 2]),
        lambda one: one.hidden_states([IDS[:5]], layers=[0, 1, 2])[0],
        lambda one: one.score(IDS[:300])[None],
        lambda one: one.embed([IDS[:400], IDS[:3]], pooling="mean"),
    ):
        assert relative_error(result(llm), result(single)) < 1e-4
    params = SamplingParams(max_tokens=8, seed=1, logprobs=3, ignore_eos=True)
    assert llm.generate(IDS[:5], params).tokens == single.generate(IDS[:5], params).tokens


@pytest.mark.parametrize("mode", ["layer", "row"])
def test_quantized_weights_and_cache(split, alone, mode, tmp_path):
    path = write_model(tmp_path / "model.gguf", replace(DENSE, layers=2, feed_forward=160), "Q8_0")
    llm, single = split(path, mode, 2, kv_cache_type="q8_0", tensor_split=[2, 1]), alone(path, kv_cache_type="q8_0")
    with llm.sequence() as sequence, single.sequence() as own:
        assert relative_error(sequence.append(IDS[:1]), own.append(IDS[:1])) < 1e-4
        sequence.save(tmp_path / "state")
        assert relative_error(llm.sequence(state=tmp_path / "state").append(IDS[1:2]), own.append(IDS[1:2])) < 1e-4


@pytest.mark.parametrize("name", ["dense", "hybrid"])
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_crowd_in_a_small_cache_with_some_cancelled(split, alone, models, name, draft):
    """InputProcessor are preempted, and cancelled, while their steps are on other ranks."""
    llm = split(models[name], "layer", 3, context_length=400, cache_tokens=400, max_sequences=6, draft=draft)
    random = np.random.default_rng(0)
    prompts = [IDS[start:][:length] * 2 for start, length in random.integers(1, [12, 170], (12, 2))]
    streams = [llm.stream(prompt, greedy(50)) for prompt in prompts[:3]]
    for stream in streams:
        next(stream)
        stream.close()
    actual, expected = (one.generate_batch(prompts, greedy(50)) for one in (llm, alone(models[name])))
    assert [one.tokens for one in actual] == [one.tokens for one in expected]
    assert llm.activity.preemptions
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("size", [2, 3])
def test_micro_batches_keep_every_stage_busy(split, models, size, monkeypatch):
    llm = split(models["dense"], "layer", size)
    flights, steps, start = llm._engine.scheduler.in_flight, [], llm._engine.runner.launch

    def watched(key, items):
        steps.append((sum(item.chunk.length for item in items), len(flights)))
        return start(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", watched)
    llm.generate(IDS[:384], greedy(1))
    assert steps == [(128, min(earlier, size - 1)) for earlier in range(3)]
    steps.clear()
    llm.generate_batch([[token] for token in IDS[:6]], greedy(20))
    assert set(steps[size + 1 : -size]) == {(6 // size, size - 1)}


@pytest.mark.cuda
@pytest.mark.slow
def test_a_gpu_s_rank_leaves_an_ngram_table_in_the_file(split, alone, monkeypatch, tmp_path):
    use_gpus(monkeypatch, 2)
    path = write_model(tmp_path / "model.gguf", replace(tiny.ROWS["qwen4exp"].shape, ngram_rows=140_000), "F32")
    llm = split(path, "layer", 2, device="cuda", context_length=64)
    actual, expected = (one.sequence().append(IDS[:14]) for one in (llm, alone(path, device="reference")))
    assert relative_error(actual, expected) < 3e-3
    assert max(share.weight_bytes for share in llm.placement) < 2**24
