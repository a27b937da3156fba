import os
import platform
import subprocess
import sys

import pytest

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


AVX2 = "+avx,+avx2,+fma,+f16c"
MAT_VEC = """
from gpullm.quant import FORMATS
from kernels_cpu.compiler import Kernel, compile_kernel, current_target
types = ("float32", "float32", "int", "uint8", "uint8", "int32", "int", "int", "int32", "int", "int")
module = compile_kernel(Kernel("matrix_integer.mat_vec", types, (FORMATS["Q4_0"].recipe,)))
print(current_target().machine().emit_assembly(module))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86 processors")
@pytest.mark.parametrize(
    ("cpu", "features"),
    [("haswell", AVX2), ("znver2", AVX2), ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw,+avx512vl")],
)
def test_a_block_is_unrolled_and_summed_in_16_bits(cpu, features):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output([sys.executable, "-c", MAT_VEC], env=environment, text=True)
    # Eight words of two registers each, widened once. With AVX-512, LLVM widens both registers in one instruction.
    assert (assembly.count("vpmaddubsw"), assembly.count("vpmaddwd")) in ((16, 2), (16, 1))
