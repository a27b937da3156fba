"""Each instruction set gets the instructions that it was meant to, and computes the right products with them."""

import ctypes
import errno
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from llvmlite import binding as llvm

from bench.synthetic import _set_scales, dequantize
from gpullm import ops, quant
from gpullm.backends import inventory, open_backend
from kernels_cpu.target import Target, current_target
from tests.comparing import compute
from tests.kernels_cpu.qemu import COMPILER, QEMU
from tests.rare import marking_rare

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
DOT_BIT, SVE_BIT, I8MM_BIT = 1 << 20, 1 << 22, 1 << 13  # as in Linux's asm/hwcap.h
I8MM = "+neon,+dotprod,+i8mm"
SVE = r"sdot\s+z", r"tbl\s+z", r"fm(la|ad)\s+z"

# The target, what its assembly must hold, and what it must not.
VARIANTS = {
    "AVX2": (Target(X86, "haswell", AVX2), ("vpmaddubsw.*ymm", "vpsignb", "vpshufb.*ymm"), "zmm|vpdpbusd"),
    "AVX-VNNI": (Target(X86, "alderlake", f"{AVX2},+avxvnni"), (r"\{vex\}\s+vpdpbusd.*ymm",), "zmm|vpmaddubsw"),
    "AVX-512": (Target(X86, "skylake-avx512", AVX512), ("vpmaddubsw.*zmm", "vpshufb.*zmm"), "vpdpbusd|vpmaddubsw.*ymm"),
    "AVX-512 VNNI": (Target(X86, "icelake-server", f"{AVX512},+avx512vnni"), ("vpdpbusd.*zmm",), "vpmaddubsw"),
    "NEON dot product": (Target(ARM, "neoverse-n1", "+neon,+dotprod"), (r"sdot\s.*4s", r"tbl\s", "fcvtl"), "smull"),
    "AVX-512 and AMX": (
        Target(X86, "sapphirerapids", f"{AVX512},+avx512vnni,+amx-tile,+amx-int8"),
        ("ldtilecfg", r"tileloadd.*%tmm7", r"tdpbsud\s+%tmm6, %tmm4, %tmm0", "tilestored.*%tmm3", "tilerelease"),
        "vpmaddubsw",
    ),
    "NEON i8mm": (Target(ARM, "neoverse-v2", f"{I8MM},+sve", 128), (r"smmla\s+v", r"sdot\s+v"), r"(smmla|sdot)\s+z"),
    "SVE-256 i8mm": (Target(ARM, "neoverse-v1", f"{I8MM},+sve", 256), (r"smmla\s+z", *SVE), r"(smmla|sdot|fmla)\s+v"),
    "SVE-512": (Target(ARM, "a64fx", "+neon,-dotprod,+sve", 512), SVE, r"smmla|(sdot|fmla)\s+v"),
}
QEMU_CPUS = {
    "NEON dot product": "neoverse-n1",
    "NEON i8mm": "max,sve128=on",
    "SVE-256 i8mm": "max,sve256=on",
    "SVE-512": "a64fx",
}


@pytest.mark.slow
@pytest.mark.skipif(not current_target().has("avx2"), reason="the foreign instructions are emulated with AVX2's help")
@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "SVE-512"])
def test_an_instruction_set_is_used_and_multiplies_rightly(name, tmp_path):
    check_variant(name, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which(QEMU) and shutil.which(COMPILER)), reason=f"it needs {QEMU} and {COMPILER}")
@pytest.mark.parametrize("name", QEMU_CPUS)
def test_arm_s_machine_code_multiplies_rightly_under_qemu(name, tmp_path):
    check_variant(name, tmp_path, QEMU_CPUS[name])


def check_variant(name, tmp_path, *qemu_cpu):
    target, wanted, unwanted = VARIANTS[name]
    assert target.instructions == name
    command = [sys.executable, "-m", "tests.kernels_cpu.foreign", *map(str, target), *qemu_cpu]
    environment = os.environ | {"GPULLM_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert [pattern for pattern in wanted if not re.search(pattern, result.stdout)] == []
    assert not re.search(unwanted, result.stdout)


@pytest.fixture
def detect(monkeypatch):
    """Return the instructions that are chosen, given LLVM's features and the system's answers."""

    def detected(triple, features, disabled="", *, hardware=(0, 0), sve_bytes=0, refuses_amx=False):
        def syscall(*arguments):
            assert [argument.value for argument in arguments] == [158, 0x1023, 18]
            ctypes.set_errno(errno.EINVAL)
            return -refuses_amx

        system = SimpleNamespace(
            syscall=syscall, getauxval={16: hardware[0], 26: hardware[1]}.get, prctl=lambda *_: sve_bytes | 1 << 17
        )
        monkeypatch.setattr("kernels_cpu.target._libc", lambda: system)
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: dict.fromkeys(features[1:].split(",+"), True))
        monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
        monkeypatch.setenv("GPULLM_CPU_DISABLE", disabled)
        return current_target.__wrapped__().instructions

    return detected


@pytest.mark.parametrize(
    ("hardware", "sve_bytes", "disabled", "expected"),
    [
        ((0, 0), 0, "", "portable"),
        ((DOT_BIT, 0), 0, "sve", "NEON dot product"),
        ((DOT_BIT | SVE_BIT, I8MM_BIT), 16, "", "NEON i8mm"),
        ((DOT_BIT | SVE_BIT, I8MM_BIT), 32, "", "SVE-256 i8mm"),
        ((DOT_BIT | SVE_BIT, I8MM_BIT), 32, "i8mm", "SVE-256"),
        ((DOT_BIT | SVE_BIT, I8MM_BIT), 32, "sve", "NEON i8mm"),
        ((DOT_BIT | SVE_BIT, I8MM_BIT), 32, "SVE, i8mm", "NEON dot product"),
        ((SVE_BIT, 0), 64, "amx", "SVE-512"),
    ],
)
def test_arm_s_features_come_from_the_system(detect, hardware, sve_bytes, disabled, expected):
    assert detect(ARM, "+neon", disabled, hardware=hardware, sve_bytes=sve_bytes) == expected


def test_amx_needs_permission_and_can_be_switched_off(detect, caplog):
    features = VARIANTS["AVX-512 and AMX"][0].features
    assert detect(X86, features) == "AVX-512 and AMX"
    assert detect(X86, features, "amx", refuses_amx=True) == "AVX-512 VNNI"
    assert not caplog.messages
    assert detect(X86, features, refuses_amx=True) == "AVX-512 VNNI"
    assert caplog.messages == ["the system refuses AMX (Invalid argument), so matmuls use AVX-512"]
    with pytest.raises(ValueError, match="GPULLM_CPU_DISABLE may list amx, i8mm, sve, not 'avx'"):
        detect(X86, features, "avx")


@pytest.mark.parametrize(("name", "caveat"), [("AVX2", ""), ("SVE-512", " (tested only in emulation)")])
def test_the_inventory_says_what_has_run_on_hardware(monkeypatch, name, caveat):
    monkeypatch.setattr("kernels_cpu.target.current_target", lambda: VARIANTS[name][0])
    monkeypatch.setattr(inventory, "numa_nodes", lambda: [{0}, {1}])
    assert re.search(
        rf", {name} kernels{re.escape(caveat)}, \d+ usable cores on 2 NUMA", inventory.cpu_info().description
    )


def test_avx512_needs_its_byte_and_quadword_parts():
    phi = Target(X86, "knl", f"{AVX2},+avx512f,-avx512bw,-avx512dq")
    assert (phi.instructions, phi.register_bits) == ("AVX2", 256)
    assert Target(ARM, "cortex-a53", "+neon,-dotprod").instructions == "portable"


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("dtype", marking_rare(dtype for dtype in quant.FORMATS if quant.block_values(dtype) > 1))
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
