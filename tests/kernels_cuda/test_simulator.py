"""The simulator is worth only as much as it refuses. Each test here plants a fault that a GPU would suffer from."""

import os

import numpy as np
import pytest
import torch

from gpullm.storage import kernel_cache
from kernels_cuda import attention, launches
from kernels_cuda.launches import LaunchError, RawKernel, RawLaunch
from kernels_cuda.simulator import SimulatedGpu
from kernels_cuda.tuning import Target

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton is compiling for a real GPU")


@pytest.fixture
def gpu():
    return SimulatedGpu(0, 2, kernel_cache("simulator"))


@pytest.fixture
def planted(gpu, tmp_path, monkeypatch, request):
    """Makes a launch of `body`, with 64 floats in and out. Both are the middle of larger allocations."""
    (tmp_path / "common.cuh").write_text((launches._SOURCES / "common.cuh").read_text())
    monkeypatch.setattr(launches, "_SOURCES", tmp_path)

    def make(body):
        head = '#include "common.cuh"\nextern "C" __global__ void planted(float* output, const float* x, int count)'
        (tmp_path / "planted.cu").write_text(f"{head} {{ const int i = threadIdx.x; {body} }}")
        output, x = (gpu.allocate(1024).view(torch.float32)[64:128] for _ in range(2))
        x[:] = torch.arange(64)
        return RawLaunch(RawKernel("planted", (("TEST", f"{abs(hash(body))}"),)), (1,), 64, (output, x, 64))

    return make


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("output[i] = x[i + 1];", "a read out of bounds, in thread 63"),
        ("output[i - 1] = x[i];", "a write out of bounds, in thread 0"),
        ("output[i] = load_quad_around((const unsigned char*)(x + i + 1)).x;", "a read out of bounds, in thread 63"),
        ("prefetch_to_l2(x + i + 1);", "a read out of bounds, in thread 63"),
        ("((float*)x)[i] = 0;", "a write out of bounds"),
        ("const float4 four = *(const float4*)(x + i % 2); output[i] = four.x;", "a misaligned access"),
        ("__shared__ float few[32]; few[i] = x[i]; output[i] = few[0];", "an index outside its array"),
        ("if (i % 2) output[i] = __shfl_xor_sync(ALL_LANES, x[i], 2);", "others never reach"),
        ("__shared__ float many[13000]; many[i] = 1; __syncthreads(); output[i] = many[count - 1];", "48 KiB"),
    ],
)
def test_a_faulty_kernel_is_stopped_and_the_next_one_runs(gpu, planted, body, message):
    with pytest.raises(LaunchError, match=message):
        gpu.prepare(planted(body))()
    gpu.prepare(launch := planted("output[i] = reduce_lanes<WARP>(x[i], Sum());"))()
    assert launch.arguments[0].tolist() == [sum(range(32))] * 32 + [sum(range(32, 64))] * 32


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_a_missing_barrier_reads_poison(gpu, planted, barrier):
    launch = planted(f"__shared__ float row[64]; row[i] = x[i]; {barrier} output[i] = row[i / 2];")
    assert launch.arguments[0].isnan().all()
    for _ in range(2):
        gpu.prepare(launch)()
        assert launch.arguments[0].isnan().any() == (not barrier)


def test_arguments_and_geometry_are_checked(gpu, planted):
    launch = planted("output[i] = x[i];")
    output, x, _ = launch.arguments
    elsewhere = SimulatedGpu(1, 2, kernel_cache("simulator")).allocate(256).view(torch.float32)
    for changes, message in (
        ({"arguments": (output, x)}, "takes 3 arguments"),
        ({"arguments": (output, x, 64.0)}, "takes int count, not 64.0"),
        ({"arguments": (output, x, 2**31)}, "takes int count"),
        ({"arguments": (output, x.view(torch.int32), 64)}, r"takes float\* x, not a tensor of torch.int32"),
        ({"arguments": (output, elsewhere, 64)}, "not on this device"),
        ({"threads": 1025}, "beyond a GPU's limits"),
        ({"grid": (1, 65536)}, "beyond a GPU's limits"),
    ):
        with pytest.raises(LaunchError, match=message):
            gpu.prepare(launch._replace(**changes))


def test_capture_runs_nothing_and_forbids_what_a_gpu_forbids(gpu, planted):
    launch = planted("output[i] = 2 * x[i];")
    (output, x, _), queue = launch.arguments, gpu.prepare(launch)
    for forbidden in (queue, lambda: gpu.allocate(4), lambda: gpu.reading(x).__enter__()):
        with pytest.raises(LaunchError, match=r"during .*capture"):
            gpu.capture([forbidden])
    queue()
    x[:] = 5
    replay = gpu.capture([queue])
    assert output[1] == 2
    replay()
    assert output[1] == 10


def test_a_triton_kernel_is_bounded_too(gpu):
    def zeros(dtype, *shape):
        return gpu.allocate(4 * int(np.prod(shape))).view(dtype).view(shape).zero_()

    q, cache, table, spans, length = (
        zeros(torch.float32, 8, 1, 16),
        zeros(torch.float32, 4, 1, 16),
        *(zeros(torch.int32, *shape) for shape in ((4,), (8, 2), (1,))),
    )
    length[0], spans[0, 1], table[0] = 1, 1, 4
    tensors = zeros(torch.float32, 8, 1, 16), length, q, cache, cache, table, spans
    launch = attention.flash(
        Target(90, 1), (None, None), attention.Scoring(1.0), *tensors, is_decode=False, row_length=0
    )
    with pytest.raises(LaunchError, match="a read out of bounds"):
        gpu.prepare(launch)()
