"""The kernels compile for real chips. `make compile-all` covers every format and head size on every chip.

Any fault fails a run: a spill, too much shared memory, tensor-core code without `wgmma` on sm_90 or `mma` elsewhere,
and in the hottest loops, weights that pass through shared memory decoded or a wait after each `wgmma`. So does a
use of the registers of a running `wgmma`, in any kernel.
"""

import os
import re
import subprocess
import sys

import pytest

from gpullm.quant import CACHE_TYPES, FORMATS

CODED = [dtype for dtype in FORMATS if FORMATS[dtype].recipe.codes]
NOTHING_ELSE = "--methods float16 --expert-formats --expanded-formats --cache-types --models --public-ops none"


# As Triton would compile mmq and small_batch if nothing made it wait.
WITHOUT_THE_WAIT = """
import triton
from bench import cuda_compile
from kernels_cuda.tiled import mmq

@triton.jit
def not_awaited(totals):
    return totals

mmq.awaited = not_awaited
cuda_compile.main()
"""


def compile_kernels(arguments, program=("-m", "bench.cuda_compile"), status=0, **environment):
    # In a process of its own, since this one's Triton interprets.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *program, *f"{NOTHING_ELSE} {arguments}".split()]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def instructions_for_a_weight(output, kernel, dtype):
    """Everything in the loop counts. With a warp for each 16 rows, a thread decodes 64 weights in it."""
    return int(re.search(rf"{kernel} {dtype} .*loop of (\d+)", output)[1]) / 64


@pytest.mark.slow
def test_every_kernel_of_a_decode_step_compiles_for_hopper():
    everything = f"--expert-formats MXFP4 --cache-types {' '.join(CACHE_TYPES)} --head-sizes 128 --public-ops all"
    output = compile_kernels(f"--chips 90 --buckets 1 --models gemma4 {everything}")
    assert "norms=3" in output
    assert all(f"mat_vec {dtype} " in output for dtype in FORMATS)
    output = compile_kernels("--chips 90 --buckets 4 --methods int8 --formats Q4_K --expert-formats MXFP4")
    assert " int8_matmul Q4_K " in output


@pytest.mark.slow
def test_every_kernel_of_a_small_batch_compiles_for_hopper():
    everything = f"--expert-formats MXFP4 --cache-types {' '.join(CACHE_TYPES)} --head-sizes 128"
    output = compile_kernels(f"--chips 90 --buckets 16 --models gemma4 {everything}")
    assert all(f"small_batch {dtype} " in output for dtype in FORMATS)


@pytest.mark.slow
def test_hoppers_largest_tiles_decode_in_few_instructions():
    others = "--expert-formats Q4_K --expanded-formats Q4_0 --cache-types F16 --head-sizes 64 128 512"
    output = compile_kernels(f"--chips 90 --buckets 512 --formats Q4_0 Q4_K Q6_K {others}")
    for dtype, most in ("Q4_0", 4), ("Q4_K", 6.5), ("Q6_K", 7):
        assert instructions_for_a_weight(output, "mmq", dtype) <= most
    assert re.search(r"attention .* size=128 .*loop of", output)
    assert " expand Q4_0 " in output and " scale_sums " in output


@pytest.mark.slow
def test_each_family_compiles_for_the_other_chips():
    families = "--formats Q6_K --expert-formats Q8_0 --cache-types F16 Q8_0 --head-sizes 128 --public-ops families"
    output = compile_kernels(f"--chips 80 89 120 --buckets 1 512 {families}")
    assert (output.count(" mmq Q6_K "), output.count(" attention Q8_0 ")) == (3, 6)  # with F16 values too


@pytest.mark.slow
def test_the_int8_prefill_loop_keeps_to_its_registers_on_rtx_cards():
    output = compile_kernels("--methods int8 --chips 89 120 --buckets 2048 --formats Q4_0 Q6_K")
    assert len(re.findall(r" 0 stack .* int8_matmul .* tokens=128 .*loop of", output)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("chip", [89, 120])
def test_every_format_with_codes_has_an_int8_prefill_loop(chip):
    output = compile_kernels(f"--methods int8 --chips {chip} --buckets 2048 --formats {' '.join(CODED)}")
    assert set(re.findall(r" 0 stack .* int8_matmul (\w+) .*loop of", output)) == set(CODED)


@pytest.mark.slow
def test_a_format_that_gathers_takes_a_tile_that_does_not_spill():
    assert " mmq IQ2_XS " in compile_kernels("--chips 80 --buckets 512 --formats IQ2_XS")


@pytest.mark.slow
def test_the_largest_small_batch_compiles_for_every_chip():
    assert compile_kernels("--buckets 64 --formats Q4_K").count(" small_batch Q4_K ") == 4


@pytest.mark.slow
def test_the_oldest_triton_compiles_them_too():
    if not (folder := os.environ.get("GPULLM_TEST_OLDEST_TRITON")):
        pytest.skip("GPULLM_TEST_OLDEST_TRITON is not set")
    families = "--formats Q4_0 IQ2_XS BF16 --expert-formats MXFP4 --cache-types F16 Q4_0 --head-sizes 128 512"
    output = compile_kernels(f"--chips 90 --buckets 512 {families}", PYTHONPATH=folder)
    output += compile_kernels("--chips 80 90 --buckets 64 --formats Q4_K", PYTHONPATH=folder)
    assert output.count("with Triton 3.6") == output.count(" small_batch Q4_K ") == 2
    assert re.search(r"attention Q4_0 .* size=512 ", output)
    assert instructions_for_a_weight(output, "mmq", "Q4_0") <= 4.5


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["", "GPULLM_TEST_OLDEST_TRITON"], ids=["installed", "oldest"])
def test_the_check_finds_the_wgmma_that_triton_leaves_running(tmp_path, folder):
    if folder and not os.environ.get(folder):
        pytest.skip(f"{folder} is not set")
    (script := tmp_path / "racy.py").write_text(WITHOUT_THE_WAIT)
    paths = os.pathsep.join(filter(None, [os.environ.get(folder), "."]))
    output = compile_kernels("--chips 90 --buckets 64 512 --formats Q4_0", [script], 1, PYTHONPATH=paths)
    assert re.findall(r"(\w+) Q4_0 .*FAILED: .* registers of a running wgmma", output) == ["mmq", "small_batch"]


@pytest.mark.slow
@pytest.mark.parametrize("chip", [80, 89, 120])
def test_every_variant_of_the_public_ops_compiles_for_the_other_chips(chip):
    assert " solve_tri" in compile_kernels(f"--chips {chip} --buckets 1 --formats Q4_0 --public-ops all")
