"""Tests of the disk cache of compiled CPU kernels."""

import os
import subprocess
import sys

from llvmlite import binding as llvm

from kernels_cpu.library import ENTRY, Kernel, Library
from tests.limits import largest_file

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
    empty = f"define void @{ENTRY}() {{ ret void }}"
    monkeypatch.setattr("kernels_cpu.compiler.compile_kernel", lambda kernel: llvm.parse_assembly(empty))
    with largest_file(100):
        addresses = [Library(tmp_path).address(Kernel(name, ())) for name in ("unstored.one", "unstored.two")]
    assert all(addresses)
    assert caplog.messages == [f"cannot write to {tmp_path} (File too large), so new kernels are not kept"]
    assert not list(tmp_path.iterdir())
