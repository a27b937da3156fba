"""Tests of the disk cache of compiled CPU kernels."""

import os
import subprocess
import sys
import time

import psutil
import pytest
from llvmlite import binding as llvm

from gpullm import LLM, SamplingParams
from gpullm.backends.cpu import CpuBackend
from kernels_cpu import compiler_pool, library
from kernels_cpu.library import ENTRY, Kernel, Library
from kernels_cpu.team import SCHEDULER_KERNELS
from tests.limits import largest_file
from tests.models import tiny

ADD = """
import numpy as np
from gpullm.backends import open_backend
from gpullm.graph import constant
from tests.comparing import compute
x = constant(np.ones((1, 3), np.float32))
print(compute(x + x, open_backend("cpu")))
"""


def add_in_new_process(cache):
    environment = os.environ | {"GPULLM_CACHE": str(cache)}
    result = subprocess.run([sys.executable, "-c", ADD], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "[[2. 2. 2.]]\n"
    return result.stderr


def compile_to_nothing(monkeypatch):
    empty = f"define void @{ENTRY}() {{ ret void }}"
    monkeypatch.setattr("kernels_cpu.compiler.compile_kernel", lambda kernel: llvm.parse_assembly(empty))


def test_a_damaged_cache_is_mended(tmp_path):
    add_in_new_process(tmp_path)
    (file,) = tmp_path.rglob("elementwise.*")
    file.write_bytes(file.read_bytes()[:-200])
    size = file.stat().st_size
    add_in_new_process(tmp_path)
    assert file.stat().st_size > size


def test_a_cache_that_cannot_be_written_is_warned_of(tmp_path):
    (tmp_path / "file").touch()
    assert "set GPULLM_CACHE" in add_in_new_process(tmp_path / "file")


def test_a_full_disk_is_warned_of_once_and_leaves_no_part_of_a_kernel(tmp_path, monkeypatch, caplog):
    compile_to_nothing(monkeypatch)
    with largest_file(100):
        addresses = [Library(tmp_path).address(Kernel(name, ())) for name in ("unstored.one", "unstored.two")]
    assert all(addresses)
    assert caplog.messages == [f"cannot write to {tmp_path} (File too large), so new kernels are not kept"]
    assert not list(tmp_path.iterdir())


def test_a_kernel_that_another_process_has_locked_comes_last_and_is_not_awaited_for_ever(tmp_path, monkeypatch):
    compile_to_nothing(monkeypatch)
    monkeypatch.setattr(library, "_PATIENCE_SECONDS", 0.05)
    cache, (locked, free) = Library(tmp_path), (pending := [Kernel("locked.one", ()), Kernel("free.one", ())])
    with library._locked(cache._path(locked), 0):
        cache.take_one(pending)
        assert (pending, cache.needs_compiling(free)) == ([locked], False)
        cache.take_one(pending)
    assert [path.suffix for path in tmp_path.iterdir()] == [".bin", ".bin"]


def test_a_kernel_that_may_raise_is_refused(monkeypatch):
    from kernels_cpu import compiler, matrix, native

    def stepping(task, output, step):
        for index in range(0, 8, step):  # a step of zero is a ValueError
            output[index] = 0

    stepping.__module__ = matrix.__name__
    monkeypatch.setattr(matrix, "stepping", native.inline(stepping), raising=False)
    with pytest.raises(RuntimeError, match=r"matrix\.stepping may raise or allocate"):
        compiler.compile_kernel(Kernel("matrix.stepping", ("int64", "int")))


def test_the_pool_compiles_into_the_cache_and_ends_when_it_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler_pool, "_KERNELS_PER_PROCESS", 1)
    monkeypatch.setattr(compiler_pool, "MAX_PROCESSES", 8)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    cache, before = Library(tmp_path), set(psutil.Process().children())
    pool = compiler_pool.CompilerPool(cache, cores=2)
    paths = list(map(cache._path, pool.share(SCHEDULER_KERNELS)))
    (process,) = set(psutil.Process().children()) - before
    while not all(map(library._stored, paths)):
        assert process.status() != psutil.STATUS_ZOMBIE
        time.sleep(0.02)
    pool.close()
    assert not process.is_running()


def test_a_cold_load_compiles_a_prompt_s_kernels_with_the_others_at_its_end(monkeypatch):
    def tokens(**options):
        with LLM(tiny.path("llama"), device="cpu", **options) as llm:
            at_load = set(taken)
            completion = llm.generate(list(range(5, 45)), SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))
        assert taken == at_load
        return completion.tokens

    taken, totals = set(), set()
    expected = tokens()
    monkeypatch.setattr(CpuBackend, "is_cold", True)
    monkeypatch.setattr(Library, "needs_compiling", lambda cache, kernel: kernel not in taken)
    monkeypatch.setattr(Library, "take_one", lambda cache, pending: taken.add(pending.pop()))
    assert tokens(progress=lambda stage, done, total: totals.add(total) if "Compiling" in stage else None) == expected
    assert totals == {len(taken)}
    assert {"attention_prefill.many_tokens", "attention_decode.splits"} < {kernel.function for kernel in taken}
