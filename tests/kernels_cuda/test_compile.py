"""The kernels compile for real chips. `make compile-all` covers every format and head size on every chip."""

import os
import subprocess
import sys

import pytest


def compile_kernels(arguments, **environment):
    # In a process of its own, since this one's Triton interprets.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "bench.cuda_compile", *arguments.split()]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    "arguments", ["--buckets 1 512 --head-sizes 128", "--buckets 16 64 --formats Q4_0 Q4_K --head-sizes 64"]
)
def test_every_kernel_compiles_for_hopper(arguments):
    assert "mmq Q4_K" in compile_kernels(f"--chips 90 {arguments}")


@pytest.mark.parametrize("chip", [80, 89, 120])
def test_each_family_compiles_for_the_other_chips(chip):
    assert "0 with faults" in compile_kernels(f"--chips {chip} --buckets 1 512 --formats Q8_0 Q6_K --head-sizes 128")


def test_the_oldest_triton_compiles_them_too():
    if not (folder := os.environ.get("GPULLM_TEST_OLDEST_TRITON")):
        pytest.skip("GPULLM_TEST_OLDEST_TRITON is not set")
    output = compile_kernels(
        "--chips 90 --buckets 512 --formats Q4_0 IQ4_NL IQ2_XS BF16 --head-sizes 128", PYTHONPATH=folder
    )
    assert "with Triton 3.6" in output
