"""How weights get from a file into memory."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bench.shapes import Shape
from gpullm import LLM, CancelledError, ModelError
from gpullm.files.input_file import InputFile
from tests.models.tiny import write_model

SHAPE = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=401, context=40, experts=3, used_experts=2)


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "model.gguf", SHAPE, "Q8_0")


def logits(path, **options):
    with LLM(path, device="cpu", **options) as llm:
        return llm.sequence().append([5, 400])


def is_held(path):
    descriptors = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return str(path) in descriptors or str(path) in Path("/proc/self/maps").read_text()


def test_reading_in_small_parts_without_mmap_changes_nothing(path, monkeypatch):
    expected = logits(path)
    monkeypatch.setattr("gpullm.files.reader._USUAL_HEADER_BYTES", 37)
    monkeypatch.setattr("gpullm.backends.buffers._UPLOAD_BYTES", 100)
    monkeypatch.setattr("gpullm.files.input_file.mmap", None)
    assert np.array_equal(logits(path, mmap=False), expected)


@pytest.mark.parametrize("mmap", [True, False])
def test_the_file_is_not_needed_once_it_is_loaded(path, mmap):
    expected = logits(path)
    with LLM(path, device="cpu", mmap=mmap) as llm:
        assert not is_held(path)
        path.write_bytes(b"")
        assert np.array_equal(llm.sequence().append([5, 400]), expected)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 20000), lambda path: path.write_bytes(path.read_bytes())]
)
def test_a_file_that_changes_during_the_load_is_an_error(path, monkeypatch, change, mmap):
    os.utime(path, (0, 0))
    monkeypatch.setattr("gpullm.loading.SamplerFactory", lambda *arguments: change(path))
    with pytest.raises(ModelError, match=r"model\.gguf: the file changed while it was being read"):
        LLM(path, device="cpu", mmap=mmap)


def test_a_part_that_is_being_read_cannot_be_truncated_away(path):
    """Without a lease, or a copy, that would be a SIGBUS."""
    file, expected = InputFile(path), path.read_bytes()
    with ThreadPoolExecutor() as pool, file.reading(0, len(expected)) as data:
        wait([pool.submit(os.truncate, path, 0)], timeout=0.1)
        assert data.tobytes() == expected
    with pytest.raises(ModelError, match="changed"), file.reading(0, 1):
        pass


def locked_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmLck:")[2].split()[0] or 0)


@pytest.mark.skipif("VmLck" not in Path("/proc/self/status").read_text(), reason="this system does not count them")
def test_mlock_holds_the_weights_until_the_model_is_closed(path, caplog):
    before = locked_bytes()
    with LLM(path, device="cpu", mlock=True) as llm:
        if "mlock failed" in caplog.text:
            pytest.skip("this process may not lock memory")
        assert 0 <= locked_bytes() - before - llm.placement[0].weight_bytes < 32768
    assert locked_bytes() == before


def test_a_refused_mlock_is_warned_of(path, monkeypatch, caplog):
    def refuse(address, size, flags):
        ctypes.set_errno(12)
        return -1

    expected, load = logits(path), ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, **flags: load(name, **flags) if name else SimpleNamespace(mlock2=refuse)
    )
    assert np.array_equal(logits(path, mlock=True), expected)
    assert caplog.text.count("mlock failed (Cannot allocate memory)") == 1


@pytest.mark.parametrize("stop", [lambda: False, lambda: 1 / 0], ids=["by-False", "by-raising"])
def test_progress_cancels_the_load_and_lets_go_of_the_file(path, stop):
    seen = []

    def progress(stage, done, total):
        seen.append(done)
        return stop() if done == 3 else None

    with pytest.raises((CancelledError, ZeroDivisionError), match=r"Loading weights, at 3 of|division") as raised:
        LLM(path, device="cpu", progress=progress)
    assert seen == [0, 1, 2, 3]
    assert raised.traceback  # still held, as in a notebook
    assert not is_held(path)


PEAK = """
import sys
from gpullm import LLM, SamplingParams
with LLM(sys.argv[1], device="cpu", mmap=sys.argv[2] == "True", context_length=600, max_sequences=1) as llm:
    llm.generate([5] * 520, SamplingParams(max_tokens=2))
    print(llm.placement[0].cache_bytes, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
def test_peak_memory_is_near_the_weights(tmp_path):
    """Of 560 MB of weights, a ragged embedding is most. Holding it twice, even briefly, would break the bound."""
    shape = Shape(1, 2048, 2048, heads=32, kv_heads=8, vocabulary=250_001, context=600, tied=True)
    path = write_model(tmp_path / "large.gguf", shape, "Q8_0")
    for mmap in (True, False):
        cache_bytes, peak = map(int, subprocess.check_output([sys.executable, "-c", PEAK, path, str(mmap)]).split())
        assert 1024 * peak < 1.15 * path.stat().st_size + cache_bytes + 400e6
    path.unlink()
