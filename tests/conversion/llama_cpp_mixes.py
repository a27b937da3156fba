"""The types that llama.cpp gives to the tensors of a few models. To store them again, with llama-cpp-python installed:

python -m tests.conversion.llama_cpp_mixes
"""

import json
import math
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np

from bench.shapes import Shape
from gpullm.conversion.mixes import CALIBRATED_MIXES, MIXES
from gpullm.files import GgufFile, Metadata, writer
from tests.models import tiny

STORED = Path(__file__).with_name("llama_cpp_mixes.npz")
CASES = [(mix, False) for mix in sorted(MIXES)] + [(mix, True) for mix in sorted(CALIBRATED_MIXES)]

_ODD_ONES = [
    *("position_embd", "token_types", "per_layer_token_embd", "enc.blk.0.attn_rel_b", "enc.blk.0.attn_v"),
    *(f"blk.0.{name}" for name in ("attn_q_norm", "ssm_conv1d", "shortconv.conv", "altup_router", "attn_kv_b")),
    *(f"blk.1.time_mix_{name}" for name in ("first", "w1", "a2", "g1", "decay_w2", "lerp_fused", "key")),
]
_EXPERTS = {
    "ffn_down_exps": (2, 2, 256),
    "ffn_up_exps": (2, 2, 256),
    "ffn_down_shexp": (2, 256),
    "ffn_gate_inp": (2, 256),
}


def _model(
    architecture, layers, kv_heads, *, hidden_size=256, feed_forward=256, tied=False, experts=0, layer=None, extra=()
):
    """Return a model's metadata and tensor shapes. Only the length of a row matters, so there are few rows."""
    shape = Shape(layers, hidden_size, feed_forward, 8, kv_heads, vocabulary=2, context=64, tied=tied)
    shapes = {name: (2, size[1]) if len(size) == 2 else size for name, size in shape.tensors().items()}
    if layer:
        shapes = {
            name: size for name, size in shapes.items() if not name.endswith(("ffn_down.weight", "attn_v.weight"))
        }
        shapes |= {f"blk.{index}.{name}.weight": size for index in range(layers) for name, size in layer.items()}
    settings = {
        "block_count": layers,
        "context_length": 64,
        "embedding_length": hidden_size,
        "attention.head_count": 8,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }
    entries = {f"{architecture}.{key}": value for key, value in settings.items()}
    return Metadata({"general.architecture": architecture, **entries}), shapes | dict(extra)


MODELS = {
    "grouped": _model("llama", 34, kv_heads=2),
    "tied-and-ragged": _model("llama", 13, kv_heads=4, hidden_size=576, feed_forward=100, tied=True),
    "65b": _model("llama", 80, kv_heads=8),
    "70b": _model("llama", 80, kv_heads=1),
    "eight-experts": _model("llama", 9, kv_heads=2, experts=8, layer={**_EXPERTS, "attn_v": (2, 256)}),
    "many-experts": _model("llama", 17, kv_heads=8, experts=64, layer={**_EXPERTS, "attn_qkv": (2, 256)}),
    "falcon": _model("falcon", 32, kv_heads=1, layer={"ffn_down": (2, 256), "attn_qkv": (2, 256)}),
    "odd-ones": _model(
        "llama",
        8,
        kv_heads=8,
        extra={**{f"{name}.weight": (2, 256) for name in _ODD_ONES}, "cls.weight": (1, 256), "cls.bias": (2, 256)},
    ),
}
ARCHITECTURES = [
    *("mixtral", "mistral3", "qwen2", "qwen3-reranker", "qwen3moe", "qwen35", "qwen35moe", "gemma2", "gemma3"),
    *("gemma4", "gemma4-experts", "phi3", "gpt2", "gpt-oss", "mamba", "rwkv6", "bert-reranker", "nomic-bert", "t5"),
]


def _model_named(name):
    """Return a model by name. An architecture's name gives its tiny model, with rows as long as K-quants need."""
    if name in MODELS:
        return MODELS[name]
    file = GgufFile(tiny.path(name))
    leading = {tensor: file.tensors[tensor].shape[:-1] for tensor in sorted(file.tensors)}
    return file.metadata, {tensor: (*(min(size, 2) for size in sizes), 256) for tensor, sizes in leading.items()}


def _write(path, metadata, shapes):
    entries = {key: writer.encoded(value) for key, value in metadata.items() if not isinstance(value, tuple)}
    tensors = [writer.TensorStream(name, "F32", shape, [np.ones(shape, np.float32)]) for name, shape in shapes.items()]
    writer.write(path, entries, tensors, gguf.GGUF_DEFAULT_ALIGNMENT)


if __name__ == "__main__":
    from bench.quantize_error import quantize_with_llama_cpp
    from gpullm.conversion.recoding import Options

    stored = {}
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "source.gguf"), Path(folder, "output.gguf")
        for model in (*MODELS, *ARCHITECTURES):
            metadata, shapes = _model_named(model)
            _write(source, metadata, shapes)
            rows = []
            ones = {name: np.ones(math.prod(shape[:-2]) * shape[-1], np.float32) for name, shape in shapes.items()}
            for mix, is_calibrated in CASES:
                quantize_with_llama_cpp(source, output, mix, Options(threads=1), ones if is_calibrated else None)
                tensors = GgufFile(output).tensors
                rows.append([tensors[name].dtype for name in shapes])
            # With what they were chosen for, so that they stay true when a tiny model changes.
            keys = {key: value for key, value in metadata.items() if re.search("architecture|_count", key)}
            stored[model] = json.dumps([keys, shapes, rows], default=np.ndarray.tolist).encode()
    np.savez_compressed(STORED, **stored)
