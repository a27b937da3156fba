"""Experts in host memory, which a GPU caches and streams."""

import gc
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest

from bench.offloaded_experts import SMALL, Mixtures, skewed_ids
from bench.synthetic import random_matrix
from gpullm import LLM, DeviceError
from gpullm.backends import HOST, open_backend
from gpullm.backends.protocol import ExpertMoves
from gpullm.cli.timings import TimingTotals
from gpullm.engine.graphs import StepKey
from gpullm.graph import constant
from gpullm.quant import FORMATS, block_values
from tests.comparing import relative_error
from tests.engine.small import greedy, lora_tensors, write_lora
from tests.models import tiny
from tests.models.test_layouts import joined
from tests.server.serving import serving

pytestmark = pytest.mark.cuda

FLOATS = SMALL._replace(experts=6, dtype="F32")


@pytest.fixture
def cpu():
    with closing(open_backend("cpu", threads=2)) as backend:
        yield backend


def laid_out(buffer_type, matrix):
    buffer = np.empty(buffer_type.size(matrix), np.uint8)
    replace(buffer_type, memory=HOST.memory).store(matrix, buffer)
    return buffer


def uploaded(cuda, array):
    buffer = cuda.device.allocate(array.nbytes)
    with cuda.device.writing(buffer) as host:
        host[:] = array.reshape(-1).view(np.uint8)
    return buffer


@pytest.mark.parametrize("is_repacked", [True, False], ids=["repacked", "as in the file"])
def test_the_gpu_repacks_every_format_as_a_load_would(cuda, cpu, is_repacked):
    random, host = np.random.default_rng(0), cpu.matrix_buffer_type if is_repacked else HOST
    for dtype in FORMATS:
        columns = 2 * block_values(dtype) if block_values(dtype) > 1 else 37
        matrix = constant(random_matrix(random, dtype, 3 * 19, columns, 1).reshape(3, 19, -1), dtype)
        expected = laid_out(cuda.matrix_buffer_type, matrix).reshape(3, -1)
        target, numbers = uploaded(cuda, 0 * expected), np.array([3, 0, 2, 2, ~0, 1, 1], np.int32)
        stacks = (uploaded(cuda, x) for x in (laid_out(host, matrix), expected[:1], numbers))
        cuda.expert_mover(matrix, host, ExpertMoves(target, *stacks))()
        with cuda.device.reading(target) as actual:
            assert np.array_equal(actual.reshape(3, -1), expected[::-1]), dtype


@pytest.mark.parametrize(("dtype", "tolerances"), [("F32", (1e-4, 3e-3)), ("Q8_0", (0.05, 0.05))])
def test_results_match_whatever_the_cache_holds_and_whatever_has_failed(cuda, cpu, dtype, tolerances):
    random, device, sizes = np.random.default_rng(0), cuda.device, FLOATS._replace(dtype=dtype)
    offloaded, plain = Mixtures(sizes, cuda, cpu), Mixtures(sizes, cpu)

    def unreliable(function):
        def call(*arguments):
            if random.random() < 0.04:
                raise DeviceError("it broke")
            return function(*arguments)

        return call

    def slow_upload(copies, upload_beside=device.upload_beside):
        upload = upload_beside(copies)
        return upload._replace(is_done=lambda: random.random() < 0.6 and upload.is_done(), join=unreliable(upload.join))

    failures = 0
    for step in range(30):
        bucket = 64 if step % 15 == 7 else int(random.choice([1, 1, 3]))
        tokens = int(random.integers(1, min(bucket, 5) + 1))
        x = random.standard_normal((tokens, FLOATS.hidden_size), np.float32)
        ids = skewed_ids(random, FLOATS, tokens, random.uniform(0, 2))
        faults = {"upload_beside": unreliable(slow_upload), "writing": unreliable(device.writing)}
        try:
            with mock.patch.multiple(device, **faults):
                actual = offloaded.run(x, ids, bucket)
        except DeviceError:
            failures += 1
            actual = offloaded.run(x, ids, bucket)
        assert relative_error(actual, plain.run(x, ids, bucket)) < tolerances[bucket > 3], step
    assert min(failures, offloaded.cache.hits, offloaded.cache.misses) > 0


def test_uploads_fall_as_the_hit_rate_of_an_lru_cache_predicts(cuda, cpu, monkeypatch):
    def waited_for(copies, upload_beside=cuda.device.upload_beside):  # so that the link's speed plays no part
        return upload_beside(copies)._replace(is_done=lambda: True)

    monkeypatch.setattr(cuda.device, "upload_beside", waited_for)
    mixtures, random = Mixtures(SMALL, cuda, cpu, streams=False), np.random.default_rng(0)
    uniform, skewed = (mixtures.decode(skewed_ids(random, SMALL, 32, skew)) for skew in (0, 2))
    for found in (uniform, skewed):
        assert (found.hit_rate, found.uploaded_bytes) == pytest.approx((found.lru_hit_rate, found.predicted_bytes))
    assert skewed.uploaded_bytes < 0.6 * uniform.uploaded_bytes

    mixtures.cache.size = mixtures.cache.size._replace(misses_per_upload=4 * SMALL.used)
    paced = mixtures.decode(skewed_ids(random, SMALL, 16, 0))
    assert 0 < paced.uploaded_bytes < paced.predicted_bytes / 3


@pytest.mark.standin
def test_uploads_overlap_the_gpu_s_kernels_and_the_cpu_s(cuda, cpu, card, monkeypatch):
    sizes, random = SMALL._replace(layers=3), np.random.default_rng(0)
    mixtures, x = Mixtures(sizes, cuda, cpu), np.ones((2, sizes.hidden_size), np.float32)
    for tokens, bucket in [(2, 128), (1, 1)] * 2:
        mixtures.run(x[:tokens], skewed_ids(random, sizes, tokens, 0), bucket)
    # An expert takes a second to upload, and a layer six to multiply, beside which the host's time is nothing.
    monkeypatch.setattr("bench.standin.card._COPY_BYTES_PER_SECOND", mixtures.expert_bytes)
    monkeypatch.setattr(card, "replay_seconds", lambda kernels: 6.0 * ("route" in kernels))
    card.history.clear()
    mixtures.run(x, skewed_ids(random, sizes, 2, 0), 128)
    layers = [one for one in card.history if "route" in one.kernels]
    # Eight experts of each layer are not cached. One after the other, a layer would take 14 seconds.
    assert [after.start - before.start for before, after in pairwise(layers)] == pytest.approx([8, 8], abs=0.5)

    uncached = np.array([np.flatnonzero(layer.slot_of < 0)[None, :2] for layer in mixtures.cache.layers.values()])
    start, uploaded_before = card.clock.now(), mixtures.cache.uploaded_bytes
    mixtures.run(x[:1], uncached.astype(np.int32))
    assert mixtures.cache.uploaded_bytes - uploaded_before == 2 * mixtures.expert_bytes
    assert card.clock.now() - start < 1  # the step has not waited for them


@pytest.mark.standin
def test_memory_that_cannot_be_pinned_goes_through_a_bounce_buffer(cuda, cpu, monkeypatch, caplog):
    monkeypatch.setattr("kernels_cuda.copy_stream._BOUNCE_BYTES", 5000)
    monkeypatch.setattr(cuda.device, "pin", lambda memory: False)
    random, offloaded, plain = np.random.default_rng(0), Mixtures(FLOATS, cuda, cpu), Mixtures(FLOATS, cpu)
    for bucket in (1, 64, 1, 1):
        step = random.standard_normal((1, FLOATS.hidden_size), np.float32), skewed_ids(random, FLOATS, 1, 0), bucket
        assert relative_error(offloaded.run(*step), plain.run(*step)) < 3e-3
    assert "cannot be pinned" in caplog.text


@pytest.mark.standin
def test_a_closed_cache_holds_no_memory_of_a_gpu_that_stays_open(cuda, cpu, card):
    """A load whose tuned settings fail the self-check plans again on the same device."""
    mixtures = Mixtures(SMALL, cuda, cpu)
    mixtures.run(np.ones((1, SMALL.hidden_size), np.float32), skewed_ids(np.random.default_rng(0), SMALL, 1, 0))
    bound = next(iter(mixtures.cache._bound.values()))
    on_host, on_gpu = bound.sources[0].ctypes.data, bound.arrivals[0].data_ptr()
    assert card.is_pinned(on_host) and card.is_on_device(on_gpu)
    mixtures.cache.close()
    del mixtures, bound
    gc.collect()
    card.synchronize()
    assert not card.has(on_host) and not card.has(on_gpu)


def two_slots(name, tensors):
    """Return the `expert_cache` that holds two of each layer's five experts."""
    return 0.41 * sum(x.nbytes for key, x in tensors.items() if key.endswith("_exps.weight")) / 2**20


def fused_and_scaled(tensors):
    joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")(tensors)
    scales = np.random.default_rng(0).uniform(0.5, 2, 5).astype(np.float32)
    tensors |= {
        key.replace(".weight", ".scale"): scales for key, x in tensors.items() if x is not None and "_exps" in key
    }


@pytest.mark.parametrize(
    ("name", "change", "loras", "options"),
    [
        ("mixtral", fused_and_scaled, 2, {}),
        ("mixtral", fused_and_scaled, 0, {"repack": False}),
        ("gpt-oss", None, 0, {"cpu_experts": None, "override_tensor": "exps|0.ffn_gate_inp|1.attn_output=CPU"}),
    ],
    ids=["fused, scaled and with LoRAs", "fused and mapped", "biases, and placed by name as are two matrices"],
)
def test_a_model_matches_one_device(tmp_path, card, name, change, loras, options):
    if card and "repack" not in options:
        pytest.skip("the simulator checks these graphs, and the stand-in adds only the uploads")
    tensors = tiny.weights(name)
    options = {"device": "cuda", "cpu_experts": True, "expert_cache": two_slots(name, tensors), **options}
    if change:
        change(tensors)
    path, logits = tiny.write(tmp_path / "model.gguf", name, tensors=tensors), []
    files = []
    for seed in range(loras):
        parts = {key: x for key, x in lora_tensors(tiny.ROWS[name].shape, seed).items() if "_exps" in key}
        parts = {key: x for key, x in parts.items() if "ffn_gate" not in key}
        for key in [key for key in parts if "ffn_up" in key]:
            halves = [parts.pop(key)] * (1 + key.endswith("lora_b"))
            parts[key.replace("ffn_up", "ffn_gate_up")] = np.concatenate(halves, 1)
        files.append(write_lora(tmp_path / f"{seed}.gguf", parts))
    for chosen in ({"device": "cpu"}, options):
        with LLM(path, kv_cache_type="f32", context_length=64, **chosen) as llm:
            adapters = [llm.load_adapter(file, scale=0.3) for file in files]
            sequence, chunks = llm.sequence(adapters=adapters[-1:]), np.split(np.arange(41), [1, 2, 5, 39, 40])
            logits.append(np.stack([sequence.append(chunk) for chunk in chunks]))
            share, activity, runner = llm.placement[0], llm.activity, llm._engine.runner
            for *_, program in runner.programs.values():
                assert all(x.arena_bytes <= runner.shares[at].working_bytes for at, x in program.bindings.items())
    assert (share.cached_experts, share.expert_cache_layers, share.expert_layers) == (2, (0, 1), ())
    # The chunk of 34 tokens is streamed, but for the last layer, which has only its last token.
    assert activity.expert_hits + activity.expert_misses == 2 * (7 + 6) and activity.expert_misses
    assert relative_error(logits[1][:3], logits[0][:3]) < 1e-4
    assert relative_error(logits[1], logits[0]) < 3e-3


@pytest.mark.parametrize("name", ["glm4moe", "llama4"])
def test_routing_by_groups_and_weights_on_the_inputs_match_one_device(card, name):
    if card:
        pytest.skip("the simulator checks these graphs")
    offloading, logits = (
        {"device": "cuda", "cpu_experts": True, "expert_cache": two_slots(name, tiny.weights(name))},
        [],
    )
    for options in ({"device": "reference"}, offloading):
        with LLM(tiny.path(name), kv_cache_type="f32", context_length=64, **options) as llm:
            sequence = llm.sequence()
            logits.append(np.concatenate([sequence.append([token]) for token in range(4)]))
            activity = llm.activity
    assert activity.expert_misses and relative_error(*logits) < 1e-4


@pytest.mark.slow
def test_looped_layers_use_their_one_cache_of_experts_in_every_pass():
    cache, logits = two_slots("inkling2_loop", tiny.weights("inkling2_loop")), []
    for options in ({"device": "cpu"}, {"device": "cuda", "cpu_experts": True, "expert_cache": cache}):
        with LLM(tiny.path("inkling2_loop"), kv_cache_type="f32", context_length=64, **options) as llm:
            sequence = llm.sequence()
            logits.append(np.concatenate([sequence.append(chunk) for chunk in np.split(np.arange(35), [1])]))
            share, activity = llm.placement[0], llm.activity
    assert share.expert_cache_layers == (0, 1, 2) and activity.expert_hits + activity.expert_misses == 2 * 5
    assert relative_error(*logits) < 3e-3


def test_hit_rates_are_reported_and_the_plan_has_all_the_memory():
    path, size = tiny.path("mixtral"), two_slots("mixtral", tiny.weights("mixtral"))
    with LLM(path, device="cuda", cpu_experts=True, expert_cache=size, context_length=64) as llm:
        completion, totals, share = llm.generate([5], greedy(4)), TimingTotals(llm), llm.placement[0]
        timings, activity = completion.timings, llm.activity
        assert (timings.expert_hits, timings.expert_misses) == (activity.expert_hits, activity.expert_misses)
        assert timings.expert_hit_rate == timings.expert_hits / (4 * 2 * 2)
        totals.add(completion)
        assert f"{timings.expert_hit_rate:.0%} hits in the expert cache" in totals.summary()
        device = llm._engine.devices.chosen[0].device
        taken = device.total_bytes() - device.free_bytes()
        with serving(llm) as client:
            counts = [client.metric(f"gpullm:expert_cache_{kind}_total") for kind in ("hits", "misses")]
        assert counts == [activity.expert_hits, activity.expert_misses]
    if device.software == "the simulator":
        assert 0 <= taken - share.total_bytes < 1 << 16
        assert device.free_bytes() == device.total_bytes()


@pytest.mark.parametrize("options", [{"deterministic": True}, {"expert_cache": 0}], ids=str)
def test_results_that_must_repeat_leave_the_experts_to_the_cpu(options):
    with LLM(tiny.path("mixtral"), device="cuda", cpu_experts=True, context_length=64, **options) as llm:
        assert (llm.placement[0].expert_cache_bytes, llm.batch_tokens) == (0, 512)
        for tokens in (1, 512):
            assert not llm._engine.runner.planned(StepKey(tokens)).program.host_calls


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"expert_cache": 1, "deterministic": True}, ValueError, "deterministic=True leaves it out"),
        ({"expert_cache": -1}, ValueError, "expert_cache must be"),
        ({"expert_cache": "1G"}, TypeError, "expert_cache must be a number"),
        ({"expert_cache": 0.1}, ValueError, "must hold one token's experts of each offloaded layer, which take 0.56"),
    ],
)
def test_a_bad_expert_cache_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny.path("mixtral"), device="cuda", cpu_experts=True, **options)
