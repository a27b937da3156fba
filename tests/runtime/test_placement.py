"""Models on several devices."""

import os
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from bench.shapes import Shape
from gpullm import LLM, CancelledError, DeviceError, UnsupportedError, devices
from gpullm.backends import cuda
from gpullm.engine.graphs import StepKey
from tests.comparing import relative_error
from tests.models.tiny import write_model

pytestmark = pytest.mark.cuda

SHAPE = Shape(3, 32, 64, heads=1, kv_heads=1, vocabulary=270, context=32)
MODELS = {
    "dense": SHAPE,
    "tied": replace(SHAPE, tied=True),
    "experts": replace(SHAPE, experts=4, used_experts=2),
    "large": replace(SHAPE, width=256, feed_forward=16384, heads=4),
}
IS_SIMULATED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        name: write_model(folder / name, shape, "Q8_0" if name == "large" else "F32") for name, shape in MODELS.items()
    }


@pytest.fixture
def two_gpus(monkeypatch, cuda_or_simulator):
    if IS_SIMULATED:
        monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "2")
    elif torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")


def run(path, chunks=(3, 1, 2, 1), **options):
    """The third chunk replays what the first captured. Gives the logits, the placement, and the last step's route."""
    with LLM(path, kv_cache_type="f32", **options) as llm, llm.sequence() as sequence, llm.sequence() as other:
        logits = []
        for tokens in np.split(np.arange(sum(chunks)), np.cumsum(chunks)[:-1]):
            logits.append(sequence.append(tokens, all_logits=True))
            other.append([9])
        shares = {share.device: share for share in llm.placement}
        for *_, program in llm._engine.runner.programs.values():
            assert all(frame.arena_bytes <= shares[at.name].working_bytes for at, frame in program.bindings.items())
        segments = llm._engine.runner.planned(StepKey()).program.segments
        route = [segment.backend.name for segment in segments if segment.sends]
        return np.concatenate(logits), shares, route


@pytest.mark.parametrize("split", [split for split in product(range(4), repeat=3) if sum(split) == 3], ids=str)
def test_a_split_at_every_boundary_matches_one_device(paths, two_gpus, split):
    on_cpu, *on_gpus = split
    options = {
        "device": ["cuda:0", "cuda:1"],
        "gpu_layers": 3 - on_cpu,
        "tensor_split": on_gpus if any(on_gpus) else None,
    }
    logits, shares, _ = run(paths["dense"], **options)
    layers = [shares[name].layers if name in shares else () for name in ("cpu", "cuda:0", "cuda:1")]
    assert (tuple(map(len, layers)), sum(layers, ())) == (split, (0, 1, 2))
    assert relative_error(logits, run(paths["dense"], device="cpu")[0]) < 1e-4


def test_a_prefill_on_the_tensor_cores_crosses_devices_too(paths, two_gpus):
    logits, _, route = run(paths["dense"], (9, 1), device=["cuda:1", "cpu", "cuda:0"], tensor_split=[1, 1, 1])
    assert route == ["cuda:1", "cpu", "cuda:0", "cuda:1"]  # the main one has the output
    assert relative_error(logits, run(paths["dense"], (9, 1), device="cpu")[0]) < 3e-3


def test_a_tied_embedding_stays_with_the_output(paths):
    logits, shares, route = run(paths["tied"], device="cuda", gpu_layers=1)
    assert (route, shares["cuda:0"].has_embedding) == (["cuda:0", "cpu", "cuda:0"], True)
    assert relative_error(logits, run(paths["tied"], device="cpu")[0]) < 1e-4


@pytest.mark.parametrize(("cpu_experts", "layers"), [(False, 0), (1, 1), (True, 3)])
def test_experts_on_the_cpu_cost_one_round_trip_a_layer(paths, cpu_experts, layers):
    logits, shares, route = run(paths["experts"], device="cuda", cpu_experts=cpu_experts, expert_cache=0)
    assert route == ["cuda:0", "cpu"] * layers + ["cuda:0"]
    assert (shares["cuda:0"].layers, shares["cuda:0"].expert_layers) == ((0, 1, 2), (0, 1, 2)[layers:])
    assert relative_error(logits, run(paths["experts"], device="reference")[0]) < 1e-4


@pytest.mark.skipif(not IS_SIMULATED, reason="only a simulated GPU's memory can be chosen")
def test_a_model_is_fitted_before_anything_is_uploaded(paths, two_gpus, monkeypatch, caplog):
    """A layer has 13 MiB, and a device needs 66 MiB to work in."""
    monkeypatch.setattr("kernels_cuda.simulator.device.CAPACITY", 100 << 20)
    with LLM(paths["large"], device="cuda") as llm:
        gpu, cpu = llm.placement
        assert (gpu.layers, cpu.layers) == ((2,), (0, 1))
        taken = (100 << 20) - llm._engine.devices.chosen[0].device.free_bytes()
        assert 0 <= taken - gpu.weight_bytes - gpu.cache_bytes - gpu.working_bytes < 8192
    assert "2 of 3 layers run on the CPU, since cuda:0 lacks the memory" in caplog.text
    with LLM(paths["large"]) as llm:
        assert [share.layers for share in llm.placement] == [(1,), (2,), (0,)]
    with pytest.raises(DeviceError, match=r"cuda:0 has 100\.0 MiB free, and needs 1\d\d\.\d MiB"):
        LLM(paths["large"], device="cuda", gpu_layers=-1, progress=lambda *report: pytest.fail("began to load"))


def test_a_cache_never_crosses_devices(tmp_path):
    path = write_model(tmp_path / "wide.gguf", replace(SHAPE, layers=1, width=544), "Q8_0")
    with pytest.raises(UnsupportedError, match="cuda:0 cannot run flash_attn_ext on heads of 544; use the CPU"):
        LLM(path, device="cuda", progress=lambda *report: pytest.fail("began to load"))


def test_each_gpu_is_listed_with_its_free_memory(two_gpus):
    found = devices()
    assert [device.name for device in found][:3] == ["cpu", "cuda:0", "cuda:1"]
    assert all(0 < device.free_bytes <= device.total_bytes and not device.problem for device in found)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": []}, ValueError, "a list for device"),
        ({"device": ["auto", "cpu"]}, ValueError, "a list for device"),
        ({"device": ["cuda", "cuda:0"]}, ValueError, "the same one twice"),
        ({"device": [0, 1]}, TypeError, "a string or a list"),
        ({"device": ["cuda:0", "cuda:77"]}, DeviceError, "no (simulated )?GPU 77"),
        ({"device": "cpu", "gpu_layers": 2}, ValueError, "gpu_layers is 2, but the device is cpu"),
        ({"gpu_layers": -2}, ValueError, "gpu_layers must be at least -1"),
        ({"device": "cuda", "tensor_split": [1, 1]}, ValueError, r"one share for each device \(cuda:0\), not 2"),
        ({"tensor_split": [0]}, ValueError, "a share above zero"),
        ({"tensor_split": [float("nan")]}, ValueError, "must be finite"),
        ({"tensor_split": "3,1"}, TypeError, "a list of numbers"),
        ({"device": ["cpu", "cuda"], "tensor_split": [1, 1], "gpu_layers": 1}, ValueError, "give one"),
        ({"cpu_experts": "yes"}, TypeError, "cpu_experts"),
    ],
)
def test_a_bad_placement_is_refused_before_the_model_is_looked_for(options, error, message):
    with pytest.raises(error, match=message):
        LLM("absent.gguf", **options)


@pytest.mark.skipif(not IS_SIMULATED, reason="other processes change what is free on a real GPU")
def test_a_cancelled_load_frees_the_gpu_while_its_error_is_still_held(paths, monkeypatch):
    opened, open_device = [], cuda.open_device
    monkeypatch.setattr(cuda, "open_device", lambda *where: opened.append(open_device(*where)) or opened[-1])
    with pytest.raises(CancelledError) as raised:
        LLM(paths["dense"], device="cuda", progress=lambda stage, done, total: done < total)
    assert raised.traceback
    assert opened[0].free_bytes() == opened[0].total_bytes()


def test_a_gpu_reserves_no_room_for_experts_that_are_on_the_cpu(tmp_path):
    path = write_model(tmp_path / "wide.gguf", replace(MODELS["experts"], feed_forward=1024), "F32")
    reserved = []
    for cpu_experts in (False, True):
        with LLM(path, device="cuda", cpu_experts=cpu_experts, expert_cache=0) as llm:
            program = llm._engine.runner.planned(StepKey(512, 128, top_logprobs=5)).program
            reserved.append(llm.placement[0].working_bytes)
            assert program.bindings[llm._engine.devices.chosen[0]].arena_bytes <= reserved[-1]
    assert reserved[1] < reserved[0] / 4


def test_the_plan_has_room_to_sample_and_score_a_large_vocabulary(tmp_path):
    path = write_model(tmp_path / "wide.gguf", replace(MODELS["dense"], vocabulary=20000), "F32")
    with LLM(path, device="cuda") as llm:
        (frame,) = llm._engine.runner.planned(StepKey(512, 128, top_logprobs=64)).program.bindings.values()
        assert frame.arena_bytes <= llm.placement[0].working_bytes


def test_auto_passes_over_a_gpu_that_cannot_be_used(paths, two_gpus, monkeypatch, caplog):
    def open_device(index, count, original=cuda.open_device):
        if not index:
            raise DeviceError("it is too old")
        return original(index, count)

    monkeypatch.setattr(cuda, "open_device", open_device)
    with LLM(paths["dense"]) as llm:
        assert llm.device == "cuda:1"
    assert "leaving out cuda:0: it is too old" in caplog.text


def test_on_a_gpu_buckets_double_and_the_plan_has_room_for_each(paths):
    with LLM(paths["dense"], device="cuda", batch_tokens=3000) as llm:
        runner = llm._engine.runner
        assert [runner.bucket(tokens) for tokens in (65, 513, 1025, 2049)] == [512, 1024, 2048, 3000]
        for tokens in (1024, 3000):
            (bindings,) = runner.planned(StepKey(tokens, 128)).program.bindings.values()
            assert bindings.arena_bytes <= llm.placement[0].working_bytes
