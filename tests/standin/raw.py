"""Runs CUDA C on the stand-in card, through NVRTC, CuPy and torch."""

import tempfile

import cupy
import numpy as np
import torch
from cupy_backends.cuda.libs import nvrtc

KINDS = {"float32": "float", "int32": "int", "uint32": "unsigned", "uint16": "unsigned short", "int8": "signed char"}


def compiled(body, kinds, architecture=None):
    """Return a kernel with this body, in which the pointers are `a`, `b` and so on, and the thread's number is `i`."""
    parameters = ", ".join(f"{kind}* {name}" for kind, name in zip(kinds, "abcd", strict=False))
    source = f"""extern "C" __global__ void planted({parameters}) {{
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        {body}
    }}"""
    program = nvrtc.createProgram(source, "planted.cu", (), ())
    nvrtc.compileProgram(program, [f"-arch={architecture or 'sm_{}{}'.format(*torch.cuda.get_device_capability())}"])
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(nvrtc.getCUBIN(program) + b"\0")
        return cupy.RawModule(path=file.name).get_function("planted")


def run(body, *arrays, threads=64, blocks=1, shared_bytes=0, architecture=None):
    """Run a kernel's body on copies of the arrays, and return what it leaves in the first."""
    kernel = compiled(body, [KINDS[x.dtype.name] for x in arrays], architecture)
    tensors = [torch.from_numpy(x.view(np.uint8)).cuda() for x in arrays]
    kernel((blocks,), (threads,), tuple(np.uint64(tensor.data_ptr()) for tensor in tensors), shared_mem=shared_bytes)
    return tensors[0].cpu().numpy().view(arrays[0].dtype)
