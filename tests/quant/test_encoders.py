"""Every encoder, in NumPy and on each device, against ggml's."""

import json
import math
import os
import platform
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from bench.synthetic import dequantize
from gpullm import ops, quant
from gpullm.backends import open_backend
from gpullm.quant.encoder import has_finite_scales
from gpullm.quant.encodings import ENCODINGS
from tests.backends.guards import compute_guarded
from tests.backends.op_cases import Maker
from tests.quant.ggml_quantizer import STORED, digest, error, samples

GGML = json.loads(STORED.read_text())
SEARCHED = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
INEXACT = (*SEARCHED, "NVFP4")  # ggml rounds the ties of NVFP4's scales up, and gpullm to even
WITH_HALVES = [dtype for dtype in ENCODINGS if dtype not in ("MXFP4", "NVFP4")]


def encode(place, values, dtype):
    values = np.ascontiguousarray(values, np.float32)
    if place == "numpy":
        return quant.encode(values, dtype)
    encoded = ops.compute(ops.cpy(ops.constant(values), dtype), device=place)
    return quant.encode(encoded, dtype) if dtype == "BF16" else encoded.view(np.uint8)  # BF16 comes back widened


def everywhere(dtypes, hosts=("numpy", "cpu")):
    cases = [(place, dtype) for place in hosts for dtype in dtypes]
    on_gpu = (dtype for dtype in dtypes if dtype in quant.CACHE_TYPES)
    return pytest.mark.parametrize(
        ("place", "dtype"), cases + [pytest.param("cuda", dtype, marks=pytest.mark.cuda) for dtype in on_gpu]
    )


@everywhere([dtype for dtype in quant.ENCODABLE if dtype not in INEXACT])
def test_a_formula_gives_ggmls_bytes(place, dtype):
    for name, values in samples().items():
        assert digest(encode(place, values, dtype)) == GGML[dtype][name][1], name


@everywhere(INEXACT)
def test_the_error_is_no_more_than_ggmls(place, dtype):
    for name, values in samples().items():
        assert error(encode(place, values, dtype), dtype, values) <= 1.02 * GGML[dtype][name][0], name


@everywhere(ENCODINGS)
def test_flat_and_tiny_blocks_stay_sensible(place, dtype):
    flat = np.repeat([[0.0], [0.75], [-3.0]], 256, axis=1)
    assert np.allclose(dequantize(encode(place, flat, dtype), dtype), flat, rtol=0.01, atol=1e-37)
    tiny = samples()["normal"][:3, :256] * [[1e-28], [1e-36], [1e-41]]
    assert np.abs(dequantize(encode(place, tiny, dtype), dtype) - tiny).max() <= np.abs(tiny).max()


@everywhere(WITH_HALVES)
def test_what_a_block_cannot_hold_is_not_lost(place, dtype):
    faults = [math.nan, math.inf, -math.inf, 1e10, -1e10, 1e25, -3e38]
    values = samples()["normal"][: len(faults) + 1, : quant.block_values(dtype)].copy()
    values[1:, 21] = faults
    encoded = encode(place, values, dtype)
    assert [has_finite_scales(block, dtype) for block in encoded] == [True] + [False] * len(faults)
    with np.errstate(all="ignore"):
        assert not np.isfinite(dequantize(encoded[1:], dtype)).any()


@pytest.mark.parametrize("used", [0, 3])
@everywhere(["F8_E4M3", "Q8_0", "Q5_1", "IQ4_NL", "Q4_K"], hosts=["cpu"])
def test_entries_that_are_not_in_use_are_not_written(place, dtype, used):
    make = Maker(used, 5)
    x, values = make.rows(3, quant.block_values(dtype))
    encoded = compute_guarded(ops.cpy(x, dtype), open_backend(place), make.inputs)
    assert np.array_equal(encoded, encode(place, values, dtype)) if used else not len(encoded)


@pytest.mark.parametrize("place", ["numpy", "cpu"])
def test_f8_rounds_to_even_and_saturates(place):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = halves[~np.isnan(halves)].astype(np.float32)[None]
    expected = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert np.array_equal(encode(place, values, "F8_E4M3"), expected)
    assert encode(place, [[math.nan, -math.nan, 1e30]], "F8_E4M3").tolist() == [[0x7F, 0x7F, 0x7E]]


def test_a_row_must_be_whole_blocks():
    with pytest.raises(ValueError, match="a row of 48 values is not a multiple of the Q4_0 block size"):
        quant.encode(np.zeros((2, 48)), "Q4_0")


PORTABLE = """
import sys
from gpullm.backends.cpu.encoding import HostEncoder
from tests.quant.ggml_quantizer import samples
sys.stdout.buffer.write(HostEncoder(1).encode(samples()["with-ties"], "Q5_1"))
sys.stdout.buffer.write(HostEncoder(1).encode(samples()["with-ties"], "Q4_K"))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, all the other tests run the portable code")
def test_the_portable_code_encodes_too():
    output = subprocess.check_output([sys.executable, "-c", PORTABLE], env=os.environ | {"NUMBA_CPU_NAME": "generic"})
    values = samples()["with-ties"]
    by_formula, searched = np.split(np.frombuffer(output, np.uint8), [quant.storage_bytes("Q5_1", values.shape)])
    assert digest(by_formula) == GGML["Q5_1"]["with-ties"][1]
    assert error(searched.reshape(len(values), -1), "Q4_K", values) <= 1.02 * GGML["Q4_K"]["with-ties"][0]
