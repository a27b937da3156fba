"""llama.cpp's decoding of the formats that the `gguf` package lacks. To store it again, with llama-cpp-python:

python -m tests.quant.newer_formats
"""

import ctypes
from pathlib import Path

import numpy as np

from bench.synthetic import BEYOND_GGUF
from gpullm import quant

STORED = Path(__file__).with_name("llama_cpp_values.npz")


def blocks(dtype):
    """Return every byte of F8_E4M3, or 64 blocks of random bytes."""
    if dtype == "F8_E4M3":
        return np.arange(256, dtype=np.uint8).reshape(2, -1)
    return np.random.default_rng(0).integers(0, 256, (2, 32 * 18), np.uint8)


if __name__ == "__main__":
    import llama_cpp

    ggml, stored = ctypes.CDLL(str(Path(llama_cpp.__file__).with_name("lib") / "libggml-base.so")), {}
    for dtype in BEYOND_GGUF:
        data = blocks(dtype)
        count = data.size // ggml.ggml_type_size(quant.TYPE_CODES[dtype]) * ggml.ggml_blck_size(quant.TYPE_CODES[dtype])
        stored[dtype] = np.empty((2, count // 2), np.float32)
        getattr(ggml, f"dequantize_row_{dtype.lower()}")(data.ctypes, stored[dtype].ctypes, ctypes.c_int64(count))
    np.savez_compressed(STORED, **stored)
