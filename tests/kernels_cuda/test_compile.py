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
    "arguments",
    [
        "--buckets 1 16 --expert-formats MXFP4 --head-sizes 128",
        "--buckets 512 --formats Q4_0 Q4_K --expert-formats Q4_K --cache-types F16 --head-sizes 128 512"
        " --public-ops none",
    ],
)
def test_every_kernel_compiles_for_hopper(arguments):
    assert "mmq Q4_K" in compile_kernels(f"--chips 90 {arguments}")


def test_each_family_compiles_for_the_other_chips():
    families = "--formats Q6_K --expert-formats Q8_0 --cache-types F16 Q8_0 --head-sizes 128 --public-ops families"
    assert "0 with faults" in compile_kernels(f"--chips 80 89 120 --buckets 1 512 {families}")


def test_the_oldest_triton_compiles_them_too():
    if not (folder := os.environ.get("GPULLM_TEST_OLDEST_TRITON")):
        pytest.skip("GPULLM_TEST_OLDEST_TRITON is not set")
    families = "--formats IQ2_XS BF16 --expert-formats MXFP4 --cache-types F16 Q4_0 --head-sizes 128 --public-ops none"
    output = compile_kernels(f"--chips 90 --buckets 512 {families}", PYTHONPATH=folder)
    assert "with Triton 3.6" in output
