"""Each instruction set gets the instructions that it was meant to, and computes the right products with them."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from bench.synthetic import _set_scales, dequantize
from gpullm import ops, quant
from gpullm.backends import open_backend
from kernels_cpu.target import Target, current_target
from tests.comparing import compute

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"

# The target, what its assembly must hold, and what it must not.
VARIANTS = {
    "AVX2": (Target(X86, "haswell", AVX2), ("vpmaddubsw.*ymm", "vpsignb", "vpshufb.*ymm"), "zmm|vpdpbusd"),
    "AVX-VNNI": (Target(X86, "alderlake", f"{AVX2},+avxvnni"), (r"\{vex\}\s+vpdpbusd.*ymm",), "zmm|vpmaddubsw"),
    "AVX-512": (Target(X86, "skylake-avx512", AVX512), ("vpmaddubsw.*zmm", "vpshufb.*zmm"), "vpdpbusd|vpmaddubsw.*ymm"),
    "AVX-512 VNNI": (Target(X86, "icelake-server", f"{AVX512},+avx512vnni"), ("vpdpbusd.*zmm",), "vpmaddubsw"),
    "NEON dot product": (Target(ARM, "neoverse-n1", "+neon,+dotprod"), (r"sdot\s.*4s", r"tbl\s", "fcvtl"), "smull"),
}


@pytest.mark.skipif(not current_target().has("avx2"), reason="the foreign instructions are emulated with AVX2's help")
@pytest.mark.parametrize("name", VARIANTS)
def test_an_instruction_set_is_used_and_multiplies_rightly(name, tmp_path):
    target, wanted, unwanted = VARIANTS[name]
    assert target.instructions == name
    command = [sys.executable, "-m", "tests.kernels_cpu.foreign", *target]
    environment = os.environ | {"GPULLM_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert [pattern for pattern in wanted if not re.search(pattern, result.stdout)] == []
    assert not re.search(unwanted, result.stdout)


def test_avx512_needs_its_byte_and_quadword_parts():
    phi = Target(X86, "knl", f"{AVX2},+avx512f,-avx512bw,-avx512dq")
    assert (phi.instructions, phi.register_bits) == ("AVX2", 256)
    assert Target(ARM, "cortex-a53", "+neon,-dotprod").instructions == "portable"


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("dtype", [dtype for dtype in quant.FORMATS if quant.block_values(dtype) > 1])
def test_the_largest_codes_overflow_no_sum(dtype, tokens):
    """Each row is one byte over and over, and the activations are as large as their scale allows, with one sign."""
    blocks = np.arange(256, dtype=np.uint8).repeat(quant.storage_bytes(dtype, [256])).reshape(256, -1)
    each = blocks.reshape(-1, quant.storage_bytes(dtype, [quant.block_values(dtype)]))
    _set_scales(each, dtype, np.full((len(each), 1), 0.01))
    weights, backend = dequantize(blocks, dtype), open_backend("cpu")
    for pattern in ([1.0], [1.0, 1.0, 0, 0], [1.0, 1.0, 0, 0, 0, 0, 0, 0], [1.0, 0.35, 0.35, 0.35, 0.3, 0.35]):
        x = np.resize(np.float32(pattern), (tokens, 256))
        product = compute(ops.mul_mat(ops.constant(blocks, dtype), ops.constant(x)), backend)
        assert (np.abs(product - x @ weights.T) <= 0.01 * (x @ np.abs(weights.T)) + 1e-3).all()
