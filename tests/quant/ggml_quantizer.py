"""What ggml's quantizer makes of the seeded samples. To store it again, with llama-cpp-python installed:

python -m tests.quant.ggml_quantizer
"""

import ctypes
import functools
import hashlib
import json
from pathlib import Path

import numpy as np

from bench.synthetic import dequantize
from gpullm import quant

STORED = Path(__file__).with_name("ggml_quantizer.json")


@functools.cache
def samples():
    # NumPy promises that this generator's numbers never change. No format has a multiple of 16 blocks in this shape.
    random, shape = np.random.RandomState(0), (11, 768)
    normal = random.normal(0, 0.02, shape).astype(np.float32)
    named = {
        "normal": normal,
        "heavy-tailed": random.standard_t(3, shape) * 0.02,
        "positive": random.uniform(0, 1, shape),
        "clustered": random.normal(-1, 0.05, shape),
        "subnormal-scales": random.normal(0, 1e-4, shape),
        "with-ties": (normal.view(np.uint32) & 0xFFFC0000).view(np.float32),
    }
    return {name: values.astype(np.float32) for name, values in named.items()}


def error(data, dtype, values):
    return float(np.sqrt(np.mean(np.square(dequantize(data, dtype) - values, dtype=np.float64))))


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


if __name__ == "__main__":
    import llama_cpp

    ggml, lines = ctypes.CDLL(str(Path(llama_cpp.__file__).with_name("lib") / "libggml-base.so")), []
    for dtype in quant.ENCODABLE:
        results = {}
        for name, values in samples().items():
            data = np.empty((len(values), quant.storage_bytes(dtype, values.shape[1:])), np.uint8)
            extent = map(ctypes.c_int64, (0, *values.shape))
            ggml.ggml_quantize_chunk(quant.TYPE_CODES[dtype], values.ctypes, data.ctypes, *extent, None)
            results[name] = float(f"{error(data, dtype, values):.6g}"), digest(data)
        lines.append(f'"{dtype}": {json.dumps(results)}')
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
