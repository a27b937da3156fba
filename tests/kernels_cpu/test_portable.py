"""The code for processors without AVX2. `make test-portable` runs every op case with it."""

import os
import platform
import subprocess
import sys

import pytest

from gpullm.backends import open_backend
from gpullm.graph import ops
from gpullm.runtime import Placement, Program
from kernels_cpu.library import Library
from tests.backends.op_cases import CASES, Maker

# Besides each family of kernels, these use each instruction that has a portable form: signed and unsigned products,
# table look-ups, and conversions from and to halves.
CHOSEN = (
    "attention-F16-6-2-64-[333]-1of1",
    "attention_with-IQ4_NL-19-1of1",
    "attention_by_distance-131-3of4",
    "attention_over_depth-1-7-5of8",
    "selected_slots-F32-4-32-(4,2)-50-5of8",
    "rope-100-21-True-5of8",
    "walsh_hadamard-(2,96)-32-5of8",
    "hashed_rows-5of8",
    "mix_streams-5of8",
    "add_to_streams-5of8",
    "routing-8-4-softmax-True-(4,2)-9of12",
    "mul_mat-F16-1of1",
    "mul_mat-F16-13of16",
    "mul_mat-Q8_0-1of1",
    "mul_mat-MXFP4-1of1",
    "mul_mat-Q4_K-3of4",
    "mul_mat_id-Q4_0-5-3-False-37of40",
    "mixture-32-4-True-3of4",
    "mul_mat_id_of_computed_experts-1of1",
    "solve_tri-37-19-True-1of1",
    "get_rows-F16-5of8",
    "get_rows-Q6_K-5of8",
    "decode-F8_E4M3-1of1",
    "decode-IQ3_XXS-1of1",
    "cpy-F32-F16-40of64",
    "cpy-F16-BF16-40of64",
    "unary-gelu_erf-5of8",
    "unary-tanh-5of8",
    "rms_norm-(1031,)-True-5of8",
    "soft_max-(1031,)-True-5of8",
    "cross_entropy_loss-1of1",
    "top_k-301-7-2of3",
    "recurrent-ssm_conv-(200,4)-results-14of16",
    "recurrent-ssm_scan-(128,16)-results-14of16",
    "recurrent-ssd_scan-(4,2,128,64)-results-14of16",
    "recurrent-gated_delta_net-(2,1,128)-results-14of16",
    "recurrent-rwkv_wkv6-(2,64)-results-14of16",
)


def test_the_chosen_cases_reach_every_family_of_kernels(monkeypatch):
    def families(cases):
        found = set()
        monkeypatch.setattr(Library, "address", lambda library, kernel: found.add(kernel.function) or 0)
        for case in cases:
            output, _ = case.build(Maker(case.tokens, case.capacity, is_strided=True))
            Program([ops.cont(output)], Placement(open_backend("cpu", threads=1)))
        return found

    assert families(CASES[name] for name in CHOSEN) == families(case for case in CASES.values() if case.is_repeated)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, all the other tests run the portable code")
def test_the_chosen_cases_pass_with_the_portable_code():
    """`generic` is x86-64 as it first was: no AVX, no FMA and no conversion of halves."""
    tests = [
        f"tests/backends/test_ops.py::test_a_device_agrees_with_torch_on_strided_inputs[cpu-{name}]" for name in CHOSEN
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
