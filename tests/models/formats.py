"""Seeded Llamas in every weight format, and llama.cpp's logits for them. To store those, with llama-cpp-python:

python -m tests.models.formats
"""

import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

from bench.shapes import Shape
from bench.synthetic import dequantize
from gpullm.files import GgufFile
from tests.models.tiny import write_model

STORED = Path(__file__).with_suffix(".npz")

# The vocabulary size is not a multiple of a tile, and the intermediate size not a multiple of mmq's step.
SHAPE = Shape(3, 256, 768, heads=4, kv_heads=2, vocabulary=333, context=700)
TOKENS = np.random.default_rng(1).integers(3, SHAPE.vocabulary, 77).tolist()
PREFILL = 73
ROWS = [*range(0, PREFILL, 6), *range(PREFILL, len(TOKENS))]  # the positions whose logits are stored

_USUAL = ["Q4_K", "Q6_K", "Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "F16", "IQ2_XS", "BF16", "TQ1_0", "F32"]
# The first gate is IQ3_S and its up Q4_K, as in some files that are called Q4_K_M.
_RARER = [
    "Q2_K",
    "Q3_K",
    "Q5_K",
    "Q4_1",
    "Q5_1",
    "IQ3_S",
    "Q4_K",
    "IQ4_XS",
    "NVFP4",
    "F8_E4M3",
    "MXFP4",
    "IQ1_S",
    "IQ1_M",
]
_RARER += ["IQ2_XXS", "IQ2_S", "IQ3_XXS", "TQ2_0", "Q1_0", "Q2_0"]
_SCALES = {f"blk.1.{name}.scale": np.array([scale], np.float32) for name, scale in (("attn_q", 0.5), ("attn_k", 1.7))}
_YARN = {"type": "yarn", "factor": 8.0, "original_context_length": 32, "attn_factor": 1.1}

MODELS = {
    "usual": (SHAPE, _USUAL, {}, {}),
    "rarer": (SHAPE, _RARER, {}, _SCALES | {"blk.1.attn_q.input_scale": np.ones(1, np.float32)}),
    "experts": (
        Shape(2, 64, 96, heads=2, kv_heads=1, vocabulary=333, context=256, experts=5, used_experts=2),
        ["F32"],
        {f"llama.rope.scaling.{key}": value for key, value in _YARN.items()},
        {"blk.1.ffn_up_exps.scale": np.linspace(0.5, 2, 5, dtype=np.float32)},
    ),
}


def write(folder, name):
    """Write the model, and the same weights in float32. Matrices cycle through the formats, so Q, K and V differ."""
    shape, formats, metadata, extras = MODELS[name]
    matrices = [tensor for tensor, sizes in shape.tensors().items() if len(sizes) > 1]
    chosen = dict(zip(matrices, cycle(formats), strict=False))
    file = GgufFile(path := write_model(folder / f"{name}.gguf", shape, chosen.get, metadata=metadata, tensors=extras))
    widened = {tensor: dequantize(file.data(tensor), entry.dtype) for tensor, entry in file.tensors.items()}
    return path, write_model(folder / f"{name}-widened.gguf", shape, "F32", metadata=metadata, tensors=widened)


def prefill_then_decode(append):
    steps = [TOKENS[:PREFILL], *([token] for token in TOKENS[PREFILL:])]
    return np.concatenate([append(tokens, all_logits=True) for tokens in steps])[ROWS]


if __name__ == "__main__":
    from bench.peer import Peer

    stored = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            for path in write(Path(folder), name)[name == "experts" :]:
                peer = Peer(path, context=256, threads=1, flash_attention=False, float32_cache=True)
                stored[path.stem] = prefill_then_decode(peer.append)
    np.savez_compressed(STORED, **stored)
