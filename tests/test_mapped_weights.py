"""Models that run from the mapped file: what stays there, and what happens when the file changes."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from gpullm import LLM, DeviceError, ModelError, SamplingParams, SharedResources
from gpullm.backends.buffers import HostMemory
from gpullm.backends.cpu import CpuBackend
from tests.models import tiny
from tests.models.tiny import write_model
from tests.test_loading import SHAPE, is_held

SIZES = {"device": "cpu", "context_length": 40, "max_sequences": 1, "cache_ram": 0}
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("mapped") / "model.gguf", replace(SHAPE, experts=16), "Q8_0")


@pytest.fixture(scope="module")
def repacked(original):
    with LLM(original, **SIZES) as llm:
        return llm.placement[0], logits(llm)


@pytest.fixture
def path(original, tmp_path):
    return shutil.copy2(original, tmp_path / "model.gguf")


def logits(llm):
    with llm.sequence() as sequence:
        return sequence.append([5, 400, 7]).tobytes() + sequence.append([9]).tobytes()


def mapped_names(llm):
    return {leaf.name for leaf in llm._engine.runner._plan.arrangement.mapped}


@pytest.mark.parametrize("mlock", [False, True])
def test_without_repacking_the_logits_are_the_same_and_closing_lets_go_of_the_file(path, repacked, mlock):
    share, expected = repacked
    with LLM(path, repack=False, mlock=mlock, **SIZES) as llm:
        assert logits(llm) == expected
        (own,) = llm.placement
        assert (share.mapped_bytes, own.weight_bytes + own.mapped_bytes) == (0, share.weight_bytes)
        assert own.weight_bytes < 2000  # the norms
        assert is_held(path)
    assert not is_held(path)


def test_short_of_memory_dense_matrices_are_repacked_before_experts(path, repacked, monkeypatch, caplog):
    share, expected = repacked
    rest, counts = share.total_bytes - share.weight_bytes, []
    for room in (share.weight_bytes // 2, share.weight_bytes // 20):
        monkeypatch.setattr(HostMemory, "free_bytes", lambda self, room=room: rest + room)
        with LLM(path, **SIZES) as llm:
            assert logits(llm) == expected
            assert llm.placement[0].weight_bytes <= room // 2 + 2000
            names = mapped_names(llm)
            counts.append((sum("_exps" in name for name in names), sum(name.startswith("blk") for name in names)))
    assert counts[0] == (6, 6)
    assert counts[1][0] == 6 < counts[1][1] < 16
    for refused in ({"repack": True}, {"mmap": False}, {"mlock": True}, {"mlock": True, "repack": False}):
        with pytest.raises(DeviceError, match="cpu has"):
            LLM(path, **SIZES | refused)


def test_a_model_that_the_disk_may_slow_down_is_warned_of(tmp_path, monkeypatch, caplog):
    path = write_model(tmp_path / "model.gguf", replace(SHAPE, experts=128), "Q8_0")
    monkeypatch.setattr(HostMemory, "free_bytes", lambda self: path.stat().st_size // 2)
    with LLM(path, batch_tokens=4, **SIZES) as llm:
        assert len(llm.generate([5], GREEDY).tokens) == 4
    assert "5 MiB of weights run from the mapped file" in caplog.text


def test_max_memory_is_not_evaded_by_mapping(path, repacked):
    with pytest.raises(DeviceError, match="cpu has"):
        LLM(path, resources=SharedResources(max_memory=repacked[0].total_bytes - 1), **SIZES)


def test_a_huge_table_is_read_on_demand(path, repacked, monkeypatch):
    monkeypatch.setattr("gpullm.engine.mapping_plan._HUGE_TABLE", 1000)
    with LLM(path, **SIZES) as llm:
        assert (mapped_names(llm), logits(llm)) == ({"token_embd.weight"}, repacked[1])


def test_not_repacking_needs_the_mapping(path):
    with pytest.raises(ValueError, match="needs mmap"):
        LLM(path, repack=False, mmap=False)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(np.random.default_rng(0).bytes(path.stat().st_size))


@pytest.mark.parametrize("is_during_a_step", [False, True])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 100), overwrite], ids=["truncated", "overwritten"])
def test_a_file_that_changes_under_a_model_is_an_error(path, monkeypatch, change, is_during_a_step):
    due, bind = [], CpuBackend.bind

    def changing(*arguments):
        replay = bind(*arguments)
        return lambda: (due and due.pop()(path), replay())

    monkeypatch.setattr(CpuBackend, "bind", changing)
    with LLM(path, repack=False, threads=2, **SIZES) as llm:
        llm.generate([5, 6], GREEDY)
        due.append(change) if is_during_a_step else change(path)
        for _ in range(2):
            with pytest.raises(ModelError, match=r"model\.gguf: the file changed while the model was running"):
                llm.generate([7, 8], GREEDY)
    assert not due


def test_a_file_that_is_replaced_or_deleted_goes_on_as_it_was(path, repacked):
    with LLM(path, repack=False, **SIZES) as llm:
        (other := path.with_name("new")).write_bytes(b"another model")
        other.replace(path)
        assert logits(llm) == repacked[1]
        path.unlink()
        assert logits(llm) == repacked[1]


FAULTS = """
import faulthandler, mmap, os, pathlib, sys
from gpullm import ModelError
from gpullm.files.input_file import InputFile
file, status = InputFile(path := pathlib.Path(sys.argv[1])), path.stat()
data, foreign = file.extent(0, status.st_size).view(), mmap.mmap(os.open(path, os.O_RDWR), 0)
with file.guarding():
    faulthandler.enable()
try:
    with file.guarding():  # as when a disk fails: a page cannot be read, though the file's size and time are as before
        os.truncate(path, 0)
        data.sum()
        os.truncate(path, status.st_size)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
except ModelError as error:
    print(error, flush=True)
os.truncate(path, 0)
foreign[0]
"""


def test_an_unreadable_page_is_an_error_and_the_faults_of_others_stay_fatal(path):
    done = subprocess.run([sys.executable, "-c", FAULTS, path], capture_output=True, text=True, timeout=60, check=False)
    assert "a part of the file could not be read" in done.stdout
    assert (done.returncode, "Bus error" in done.stderr) == (-signal.SIGBUS, True)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-experts", "phi3"])
def test_fused_and_per_layer_tensors_run_from_the_file(name, caplog):
    results = []
    for repack in (True, False):
        with LLM(tiny.path(name), device="cpu", kv_cache_type="f32", threads=1, repack=repack) as llm:
            results.append(llm.sequence().append([5]).tobytes())
    assert results[0] == results[1]
    assert not caplog.text
