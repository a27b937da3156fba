"""Tuning and its cache, with made-up timings of a made-up table.

The table's settings go to the kernel that looks up embeddings, so these tests do not depend on any real kernel's.
"""

import json
import logging
import math
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

from bench.recorder import Recorder
from gpullm import CancelledError, DeviceError, storage
from gpullm.backends import WrongKernelError, open_backend
from gpullm.backends.cuda import CudaBackend, candidates, launchers, tuned_file, variant
from gpullm.backends.cuda.tuned_file import TunedFile
from gpullm.backends.cuda.variant import Variant
from gpullm.config import EngineConfig
from gpullm.engine import tuner
from gpullm.engine.footprint import Footprint
from gpullm.engine.tuner import workloads
from gpullm.engine.tuner.workloads import Blocks, Workload
from gpullm.files import ModelFile
from gpullm.graph import ordered
from gpullm.kv_cache import CacheTypes
from gpullm.models import load_model
from gpullm.progress import no_progress
from kernels_cuda import tuning
from kernels_cuda.launches import LaunchError, RawKernel, RawLaunch
from kernels_cuda.tuning import Query, Target
from tests.engine.small import IDS, SHAPE
from tests.models import tiny

pytestmark = pytest.mark.cuda

QUERY = Query("made_up", ())
TABLE = {"default": [{"use": {"tile": 2}}], "choices": {"tile": [1, 2, 3, 4]}}


@pytest.fixture
def rig(monkeypatch, tmp_path, cuda_or_simulator):
    """Make loads tune `tile` alone, in two workloads. A test sets the times, and what goes wrong with which tile."""
    rig = SimpleNamespace(times={1: 12, 2: 10, 3: 8, 4: 9}, faults={}, timed=Counter(), folder=tmp_path / "tuned")
    table_of, launch, check = tuning.table_of, launchers.launch, Variant.check

    def launch_with_a_tile(target, buffers, call):
        if call.output.tensor.op != "get_rows":
            return launch(target, buffers, call)
        tile = target.choose("made_up")["tile"]
        is_in_tuner = call.inputs[0].tensor.layer is None
        if rig.faults.get(tile) == ("refuses" if is_in_tuner else "refuses the real embedding"):
            raise LaunchError("this tile cannot work")
        if rig.faults.get(tile) == "computes wrongly":  # it looks up no token
            call = call._replace(output=call.output._replace(length=buffers.zeros(1).view(call.output.length.dtype)))
        made = launch(target, buffers, call)
        defines = ("TILE", tile), *[("float", "(")] * (rig.faults.get(tile) == "does not compile")
        return made._replace(kernel=made.kernel._replace(defines=(*made.kernel.defines, *defines)))

    def tile_of(one):
        return one.tuned.get(QUERY, TABLE["default"][0]["use"])["tile"]

    def seconds(self):
        rig.timed[tile_of(self)] += 1
        if rig.faults.get(tile_of(self)) == "crashes":
            self._backend.device.failure = "an illegal address"
            raise DeviceError("an illegal address")
        time = rig.times[tile_of(self)]
        return time(self) if callable(time) else time

    def checked(self):
        if rig.faults.get(tile_of(self)) == "fails the self-check":
            raise WrongKernelError("wrong")
        check(self)

    def stack_bytes(device, launch):
        return 64 * (rig.faults.get(dict(launch.kernel.defines)["TILE"]) == "spills")

    monkeypatch.setattr(tuning, "table_of", lambda kernel: TABLE if kernel == "made_up" else table_of(kernel))
    monkeypatch.setattr(tuning, "choices_of", lambda kernel: TABLE["choices"] if kernel == "made_up" else {})
    monkeypatch.setattr(launchers, "launch", launch_with_a_tile)
    monkeypatch.setattr(Variant, "seconds", seconds)
    monkeypatch.setattr(Variant, "check", checked)
    monkeypatch.setattr(variant, "stack_bytes", stack_bytes)
    monkeypatch.setattr(workloads, "WORKLOADS", [Workload(1, 4), Workload(4, 1)])
    monkeypatch.setattr(workloads, "_MAX_DEPTH", 5)
    monkeypatch.setattr(workloads, "_SLOTS", 64)
    monkeypatch.setattr("gpullm.engine.tuner.search._COMPARISON_SECONDS", math.inf)
    monkeypatch.setattr(tuner, "seconds_at_load", lambda: 600)
    monkeypatch.setattr(tuned_file, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(tuned_file, "kernel_cache", lambda device: rig.folder)
    rig.folder.mkdir()
    return rig


def tile(llm):
    return llm._engine.devices.chosen[0].target.settings(QUERY)["tile"]


def files(rig):
    return list(rig.folder.glob("tuned_v1_*.json"))


def test_the_first_load_climbs_to_the_quickest_tile_and_later_ones_time_nothing(rig, load):
    reports = []
    first = load(device="cuda", progress=lambda *report: reports.append(report))
    assert (tile(first), set(rig.timed)) == (3, {1, 2, 3, 4})
    stages = [stage for stage, *_ in reports]
    assert stages.index("Tuning kernels") < stages.index("Loading weights")
    assert ("Tuning kernels", 600, 600) in reports
    assert json.loads(files(rig)[0].read_text())["tuned"] == [{"kernel": "made_up", "facts": {}, "use": {"tile": 3}}]

    rig.timed.clear()
    second = load(device="cuda", batch_tokens=7, context_length=32)
    assert (tile(second), rig.timed) == (3, {})
    assert np.array_equal(*(llm.sequence().append(IDS[:1]) for llm in (first, second)))
    assert tile(load(device="cuda", deterministic=True)) == 2


@pytest.mark.parametrize("fault", ["computes wrongly", "fails the self-check", "does not compile", "refuses", "spills"])
def test_the_quickest_candidate_is_dropped_if_it(rig, load, fault, caplog):
    caplog.set_level(logging.DEBUG, "gpullm.engine.tuner")
    rig.faults[3] = fault
    assert tile(load(device="cuda")) == 4
    reason = {"computes wrongly": "results are wrong", "fails the self-check": ": wrong", "refuses": "cannot work"}
    (line,) = [line for line in caplog.messages if "tile 2 -> 3" in line]
    assert line.startswith("dropped")
    assert reason.get(fault, "get_rows") in line


def test_a_gain_in_one_workload_must_outweigh_the_loss_in_another(rig, load):
    rig.times = {1: 12, 2: 10, 3: lambda one: 9 if one.bound.calls[0][-1].output.tensor.shape[0] == 1 else 20, 4: 11}
    assert tile(load(device="cuda")) == 2


def test_on_a_busy_card_noise_is_not_taken_for_a_gain(rig, load, caplog):
    noise = cycle([10, 19, 14, 17, 25])
    rig.times = dict.fromkeys(rig.times, lambda one: next(noise))
    assert tile(load(device="cuda")) == 2
    assert "cuda:0 seemed busy" in caplog.text


def test_when_time_runs_out_what_has_been_found_is_kept(rig, load, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1000 * bool(rig.timed[3]))
    monkeypatch.setattr("gpullm.engine.tuner.search.time", clock)
    assert (tile(load(device="cuda")), set(rig.timed), len(files(rig))) == (3, {2, 3}, 1)


def test_an_interrupted_search_saves_nothing_and_holds_no_lock(rig, load):
    with pytest.raises(CancelledError):
        load(device="cuda", progress=lambda stage, done, total: not rig.timed)
    assert not files(rig)
    assert tile(load(device="cuda")) == 3


def test_a_candidate_that_crashes_the_card_is_not_run_by_the_next_load(rig, load):
    rig.faults[4] = "crashes"
    with pytest.raises(DeviceError, match=r"tuning failed in made_up .* tile 2 -> 4: an illegal address"):
        load(device="cuda")
    assert tile(load(device="cuda")) == 3


def test_settings_that_fail_in_the_rest_of_the_model_are_discarded(rig, load, caplog, monkeypatch):
    monkeypatch.setattr("gpullm.engine.model_runner.simulated_gpus", lambda: 0)  # so that the load checks its card
    rig.faults[3] = "refuses the real embedding"
    assert tile(load(device="cuda", batch_tokens=1)) == 2
    assert "tuned settings have been discarded" in caplog.text
    assert json.loads(files(rig)[0].read_text())["tuned"] == []


def test_a_draft_model_has_settings_of_its_own(rig, load, tmp_path):
    load(device="cuda")
    rig.times[4] = 1
    llm = load(device="cuda", draft=tiny.write_model(tmp_path / "draft.gguf", replace(SHAPE, layers=3), "F32"))
    assert (tile(llm), len(files(rig))) == (4, 2)
    llm._engine.call(llm._engine.runner._drop_programs)
    llm.sequence().append(IDS[:2])  # which plans a step again
    assert tile(llm) == 3


def test_nothing_is_timed_where_it_could_not_be_kept_or_has_no_room(rig, load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuned_file, "cache_root", storage.cache_root)  # which the folder is not in
        assert tile(load(device="cuda")) == 2
    monkeypatch.setattr(workloads, "_SLOTS", 1 << 40)
    assert (tile(load(device="cuda")), rig.timed, files(rig)) == (2, {}, [])


def test_a_second_process_waits_for_the_first_and_takes_its_result(rig, load, monkeypatch, caplog):
    (file,) = load(device="cuda")._engine.runner._tuner._files.values()
    file.path.unlink()
    rig.timed.clear()
    is_waiting, has_turn = threading.Event(), threading.Event()

    def tune_elsewhere():
        with file.turn(math.inf, list):
            has_turn.set()
            is_waiting.wait(60)
            file.write({QUERY: {"tile": 1}})

    (other := threading.Thread(target=tune_elsewhere)).start()
    has_turn.wait(60)
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "_PATIENCE_SECONDS", -600)
        assert tile(load(device="cuda")) == 2
    assert "another process is still tuning" in caplog.text
    llm = load(device="cuda", progress=lambda stage, *_: is_waiting.set() if "Waiting" in stage else None)
    other.join()
    assert (tile(llm), rig.timed) == (1, {})


@pytest.mark.parametrize(
    "damage",
    [("]", ""), ('"tile": 3', '"tile": 0'), ("tile", "tail"), ("made_up", "gone"), ('"tuned": [', '"tuned": [1,')],
)
def test_a_damaged_file_counts_as_missing(rig, damage):
    file = TunedFile(Recorder(89), "llama", "shapes")
    file.write({QUERY: {"tile": 3}})
    assert file.read() == {QUERY: {"tile": 3}}
    file.path.write_text(file.path.read_text().replace(*damage))
    assert file.read() is None


def test_another_card_driver_kernel_or_model_has_another_file(rig, monkeypatch):
    def path(shapes="shapes", **changes):
        vars(device := Recorder(89)).update(changes)
        return TunedFile(device, "llama", shapes).path

    assert path(identity="another of its kind") == path()
    paths = [path(), path("other"), path(description="other"), path(software="newer"), path(multiprocessors=1)]
    monkeypatch.setattr(tuned_file, "source_digest", lambda: "edited")
    assert len({*paths, path()}) == 6


def test_a_long_search_goes_on_from_the_last_and_loads_use_it(rig, load, path):
    assert tile(load(device="cuda")) == 3
    rig.times[1] = 5
    with closing(open_backend("cuda")) as card, closing(ModelFile(path)) as file:
        model, config = load_model(file), EngineConfig(kv_cache_type="f32")
        found = tuner.Tuner(model, config).search_longer(
            card, Footprint(model, config, card), 600, no_progress, resumes=True
        )
    assert (found.settings, found.is_complete) == ([("made_up", "", "tile 2 -> 1")], True)
    assert found.speedups == {"decode of 1 in a bucket of 1": 2, "decode of 4 in a bucket of 4": 2}
    assert tile(load(device="cuda")) == 1


@pytest.mark.parametrize(
    ("setting", "seconds"),
    [({}, 20), ({"GPULLM_TUNE_SECONDS": "0"}, 0), ({"GPULLM_STANDIN": "89"}, 0), ({"GPULLM_SIMULATE_CUDA": "1"}, 0)],
)
def test_only_a_real_card_is_tuned_and_only_if_that_is_wanted(setting, seconds, monkeypatch):
    monkeypatch.setattr("os.environ", setting)
    assert tuner.seconds_at_load() == seconds
    setting["GPULLM_TUNE_SECONDS"] = "nan"
    with pytest.raises(ValueError, match="GPULLM_TUNE_SECONDS must be a number of seconds"):
        tuner.seconds_at_load()


def test_the_formats_of_a_step_change_their_method_together(monkeypatch):
    def query(dtype, tokens):
        return Query("matmul", (("coded", True), ("format", dtype), ("routed", False), ("tokens", tokens)))

    monkeypatch.setattr(tuning, "choices_of", lambda kernel: {"method": ["mat_vec", "int8", "float16", "cublas"]})
    for tokens, others in {1: [], 4: ["mat_vec", "float16"], 32: ["float16"], 2048: ["float16", "cublas"]}.items():
        queries = [query("Q4_K", tokens), query("Q6_K", tokens)]
        target = Target(89, 128, tuned={one: {"method": "int8" if tokens > 1 else "mat_vec"} for one in queries})
        expected = [{one: {"method": method} for one in queries} for method in others]
        assert list(candidates.methods(target, queries)) == expected


def test_spills_are_read_from_the_compiled_kernel(monkeypatch):
    source = """extern "C" __global__ void indexed(float* x, int at) {
        volatile float local[SIZE];
        for (int i = 0; i < SIZE; i++) local[i] = x[i];
        x[0] = local[at];
    }"""
    monkeypatch.setattr(RawKernel, "source", property(lambda self: source.replace("SIZE", self.name)))
    launches = (RawLaunch(RawKernel(size), (1,), 32, ()) for size in ("4", "64"))
    assert [variant.stack_bytes(Recorder(89), launch) for launch in launches] == [16, 256]


@pytest.mark.parametrize(
    "name", ["qwen35moe", "gemma4", "every-cache", "rwkv6", "bert", "modern-bert", "inkling2_loop"]
)
def test_the_blocks_of_any_model_give_the_same_finite_result_at_each_run(name, monkeypatch):
    monkeypatch.setattr(workloads, "WORKLOADS", [Workload(16, 1), Workload(65, 1)])
    monkeypatch.setattr(workloads, "_SLOTS", 128)
    with closing(ModelFile(tiny.path(name))) as file:
        model, backend = load_model(file), open_backend("reference")
        blocks = Blocks(model, CacheTypes(), backend, Footprint(model, EngineConfig(), backend).specs)
        assert len(blocks.steps) == 1 + model.is_causal
        for step in blocks.steps:
            program, tokens = blocks.program(step), blocks.draw_tokens(step)
            first, second = (blocks.added(step, program, tokens) for _ in range(2))
            assert np.array_equal(first, second)
            assert np.isfinite(first).all() and first.any(axis=1).all()


def test_blocks_of_each_kind_are_chosen_until_they_outgrow_l2(monkeypatch, tmp_path):
    def layers(uncached_bytes):
        monkeypatch.setattr(workloads, "_UNCACHED_BYTES", uncached_bytes)
        blocks = Blocks(model, CacheTypes(), backend, Footprint(model, EngineConfig(), backend).specs)
        return {node.layer for node in ordered([blocks.steps[0].output])} - {None}

    path = tiny.write_model(tmp_path / "model.gguf", replace(tiny.ROWS["qwen35"].shape, layers=12, period=4), "F32")
    with closing(ModelFile(path)) as file:
        model, backend = load_model(file), CudaBackend("recorder", Recorder(89))
        assert layers(1) == {1, 3}
        assert layers(1 << 30) == {1, 2, 3, 4, 5, 6, 7, 11}
