"""Every encoder, in NumPy and on each device, against ggml's."""

import json
import math
import os
import platform
import subprocess
import sys
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
import torch

from bench.synthetic import dequantize
from gpullm import UnsupportedError, quant
from gpullm.backends import Operand, cpu_encoding, cuda_encoding, open_backend
from gpullm.graph import Tensor, placeholder
from gpullm.quant.encoder import has_finite_scales
from gpullm.quant.encodings import ENCODINGS
from gpullm.storage import kernel_cache
from kernels_cpu.library import Library
from kernels_cpu.team import Team
from tests.quant.ggml_quantizer import STORED, digest, error, samples

GGML = json.loads(STORED.read_text())
SEARCHED = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
INEXACT = (*SEARCHED, "NVFP4")  # ggml rounds the ties of NVFP4's scales up, and gpullm to even
WITH_HALVES = [dtype for dtype in ENCODINGS if dtype not in ("MXFP4", "NVFP4")]
UNTOUCHED = 0xA5


def on_cpu(values, dtype, used):
    x, length = placeholder("F32", values.shape), np.array([used], np.int32).view(np.uint8)
    node = Tensor("encode", dtype, x.shape, (x,))
    output = np.full(node.nbytes, UNTOUCHED, np.uint8)
    operands = Operand(node, output, length), Operand(x, values.reshape(-1).view(np.uint8), length)
    with closing(Team(2, Library(kernel_cache("cpu")))) as team:
        team.schedule([cpu_encoding.encode(team.threads, *operands)])()
    return output.reshape(*values.shape[:-1], -1)


def on_cuda(values, dtype, used):
    def uploaded(array, element):
        buffer = gpu.allocate(array.nbytes)
        with gpu.writing(buffer) as host:
            host[:] = array.reshape(-1).view(np.uint8)
        return buffer.view(element).view(array.shape)

    shape = *values.shape[:-1], quant.storage_bytes(dtype, values.shape[-1:])
    with closing(open_backend("cuda")) as backend:
        gpu = backend.device
        output = uploaded(np.full(shape, UNTOUCHED, np.uint8), torch.uint8)
        length, x = uploaded(np.array([used], np.int32), torch.int32), uploaded(values, torch.float32)
        gpu.prepare(cuda_encoding.encode(dtype, output, length, x))()
        return gpu.read(output.view(-1)).reshape(shape)


def encode(place, values, dtype, used=None):
    values = np.ascontiguousarray(values, np.float32)
    if place == "numpy":
        return quant.encode(values, dtype)
    return {"cpu": on_cpu, "cuda": on_cuda}[place](values, dtype, len(values) if used is None else used)


def everywhere(dtypes, hosts=("numpy", "cpu")):
    cases = [(place, dtype) for place in hosts for dtype in dtypes]
    on_gpu = (dtype for dtype in dtypes if dtype in cuda_encoding.ENCODABLE)
    return pytest.mark.parametrize(
        ("place", "dtype"), cases + [pytest.param("cuda", dtype, marks=pytest.mark.cuda) for dtype in on_gpu]
    )


def test_only_the_grid_formats_lack_an_encoder():
    lacking = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"}
    assert set(quant.FORMATS) - set(quant.ENCODABLE) == lacking
    assert set(cuda_encoding.ENCODABLE) == {"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"}
    with pytest.raises(UnsupportedError, match="CUDA cannot encode Q4_K"):
        cuda_encoding.encode("Q4_K", *[torch.empty(0)] * 3)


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
@everywhere(["F16", "F8_E4M3", "Q8_0", "Q5_1", "IQ4_NL", "Q4_K"], hosts=["cpu"])
def test_entries_that_are_not_in_use_are_not_written(place, dtype, used):
    values = samples()["normal"].reshape(-1)[: 5 * 3 * quant.block_values(dtype)].reshape(5, 3, -1)
    encoded = encode(place, values, dtype, used)
    assert np.array_equal(encoded[:used], encode(place, values, dtype)[:used])
    assert (encoded[used:] == UNTOUCHED).all()


@pytest.mark.parametrize("place", ["numpy", "cpu"])
def test_f8_rounds_to_even_and_saturates(place):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = halves[~np.isnan(halves)].astype(np.float32)[None]
    expected = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert np.array_equal(encode(place, values, "F8_E4M3"), expected)
    assert encode(place, [[math.nan, -math.nan, 1e30]], "F8_E4M3").tolist() == [[0x7F, 0x7F, 0x7E]]


def test_a_row_must_be_whole_blocks():
    with pytest.raises(ValueError, match="a row of 48 values is not a whole number of Q4_0 blocks"):
        quant.encode(np.zeros((2, 48)), "Q4_0")


PORTABLE = """
import sys
from gpullm.backends.cpu_encoding import HostEncoder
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


@pytest.mark.parametrize("dtype", cuda_encoding.ENCODABLE)
def test_the_cuda_kernel_keeps_to_its_registers(dtype):
    from bench.cuda_compile import machine_code

    output = torch.empty((1, quant.storage_bytes(dtype, [32])), dtype=torch.uint8)
    launch = cuda_encoding.encode(dtype, output, torch.ones(1, dtype=torch.int32), torch.empty((1, 32)))
    assert machine_code(launch, 90).stack_bytes == 0
