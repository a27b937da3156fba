"""The seeded tiny models, and llama.cpp's logits for them. To make those again, with llama-cpp-python installed:

python -m tests.models.tiny
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np

from bench.synthetic import Shape, write_llama
from gpullm.files import GgufFile

STORED = Path(__file__).with_name("llama_cpp_logits.npz")

# The vocabulary is no whole number of tiles, and the feed-forward no whole number of mmq's steps.
SHAPE = Shape(3, 256, 768, heads=4, key_heads=2, vocabulary=333, context=700)
TOKENS = np.random.default_rng(1).integers(3, SHAPE.vocabulary, 77).tolist()
PREFILL = 73
ROWS = [*range(0, PREFILL, 6), *range(PREFILL, len(TOKENS))]  # the positions whose logits are stored

_FORMATS = ["Q4_K", "Q6_K", "Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "F16", "IQ2_XS", "BF16", "TQ1_0", "F32"]


def write_mixed(path):
    """Its matrices take the formats in turn, so Q, K and V differ, as do gate and up."""
    matrices = [name for name, shape in SHAPE.tensors().items() if len(shape) == 2]
    return write_llama(path, SHAPE, lambda name: _FORMATS[matrices.index(name) % len(_FORMATS)])


def write_widened(path, source):
    """The same weights in float32."""
    file = GgufFile(source)
    kinds = {name: gguf.GGMLQuantizationType[entry.dtype] for name, entry in file.tensors.items()}
    return write_llama(
        path, SHAPE, "F32", tensors={name: gguf.quants.dequantize(file.data(name), kinds[name]) for name in kinds}
    )


def prefill_then_decode(append):
    steps = [TOKENS[:PREFILL], *([token] for token in TOKENS[PREFILL:])]
    return np.concatenate([append(tokens, all_logits=True) for tokens in steps])[ROWS]


if __name__ == "__main__":
    from bench.peer import Peer

    with tempfile.TemporaryDirectory() as folder:
        mixed = write_mixed(Path(folder, "mixed.gguf"))
        paths = {"mixed": mixed, "widened": write_widened(Path(folder, "widened.gguf"), mixed)}
        peers = {
            name: Peer(path, context=256, threads=1, flash_attention=False, float32_cache=True)
            for name, path in paths.items()
        }
        np.savez_compressed(STORED, **{name: prefill_then_decode(peer.append) for name, peer in peers.items()})
