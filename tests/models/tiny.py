"""A seeded tiny model for each architecture, and for each variant of one that real files have.

`path(name)` gives a row's file. Windows are 8 long. Where they can, rows share the sizes that kernels are compiled for.
"""

import atexit
import shutil
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import shapes
from bench.synthetic import random_table, write_model
from gpullm.files import GgufFile
from gpullm.quant import decode

VOCABULARY, CONTEXT, WINDOW, WIDTH = 270, 512, 8, 128


class Row(NamedTuple):
    shape: shapes.Shape
    keys: dict = {}  # noqa: RUF012  (without the architecture's name)
    extras: dict = {}  # noqa: RUF012  (the sizes of further tensors)
    task: str = "logits"  # or "vectors" or "scores"

    def metadata(self, keys):
        return {key if key.startswith("gpullm.") else f"{self.shape.architecture}.{key}": x for key, x in keys.items()}


def _sized(kind, layers=2, **sizes):
    usual = {"feed_forward": 96, "heads": 4, "kv_heads": 2, "vocabulary": VOCABULARY, "context": CONTEXT}
    return kind(layers, WIDTH, **usual | sizes)


def _scaling(kind, **keys):
    return {f"rope.scaling.{key}": value for key, value in {"type": kind, **keys}.items()}


_narrow = partial(_sized, heads=2, kv_heads=1, head_size=32)  # whose heads together are not as wide as the model
_gemma = partial(_narrow, tied=True, window=WINDOW)
_hybrid = partial(_sized, head_size=32, state_size=32, state_heads=4, state_key_heads=2)
_headless = partial(_sized, heads=0, kv_heads=0)
_bert = _sized(shapes.Bert, kv_heads=4)
_t5 = partial(_narrow, shapes.T5, kv_heads=2)

_EXPERTS = {"experts": 5, "used_experts": 2}
_YARN = _scaling("yarn", factor=8.0, original_context_length=64)
_GEMMA4 = {"rope.freq_base": 1e6, "rope.freq_base_swa": 300.0, "final_logit_softcapping": 3.0}
_LONG_ROPE = dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight"), (12,))
_PHI = {"rope.dimension_count": 24, "rope.scaling.attn_factor": 1.19, "attention.sliding_window": 4 * CONTEXT}
_AS_LLAMA_CPP = {"hidden_activation": "gelu_new"}  # which it runs whatever the file says
_CLASSIFIER = {"cls.weight": (WIDTH, WIDTH), "cls.bias": (WIDTH,), "cls.output.weight": (1, WIDTH)}

ROWS = {
    "llama": Row(_sized(shapes.Shape), {"rope.freq_base": 5e5}, {"rope_freqs.weight": (16,)}),
    "mixtral": Row(_sized(shapes.Shape, **_EXPERTS)),
    "mistral3": Row(
        _narrow(shapes.Mistral3),
        _scaling("yarn", factor=16.0, original_context_length=7, yarn_log_multiplier=1.0)
        | {"attention.temperature_scale": 0.3},
    ),
    "qwen2": Row(_sized(shapes.Qwen2), _YARN),
    "qwen3": Row(_narrow(shapes.Qwen3)),
    "qwen3-embedder": Row(
        _narrow(shapes.Qwen3, tied=True),
        {"pooling_type": 3, "embedding_length_out": 96},
        {"dense_2.weight": (96, WIDTH), "dense_2.bias": (96,)},
        "vectors",
    ),
    "qwen3-reranker": Row(
        _narrow(shapes.Qwen3, tied=True),
        {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
        {"cls.output.weight": (2, WIDTH)},
        "scores",
    ),
    "qwen3moe": Row(_narrow(shapes.Qwen3Moe, **_EXPERTS)),
    "qwen35": Row(_hybrid(shapes.Qwen35, 4)),
    "qwen35moe": Row(_hybrid(shapes.Qwen35Moe, 3, period=2, **_EXPERTS)),
    "gemma2": Row(_gemma(shapes.Gemma2), {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": Row(_gemma(shapes.Gemma3, 6), {"rope.freq_base": 1e6, **_scaling("linear", factor=8.0)}),
    "gemma4": Row(_gemma(shapes.Gemma4, 4, period=2, sharing_layers=2, layer_input=32), _GEMMA4),
    "gemma4-experts": Row(_gemma(shapes.Gemma4, heads=4, kv_heads=4, period=2, wide_key_heads=2, **_EXPERTS), _GEMMA4),
    "phi3": Row(_sized(shapes.Phi3), _PHI | {"rope.scaling.original_context_length": CONTEXT}, _LONG_ROPE),
    "phi3-long": Row(_sized(shapes.Phi3), _PHI | {"rope.scaling.original_context_length": 4}, _LONG_ROPE),
    "gpt2": Row(_sized(shapes.Gpt2, kv_heads=4, tied=True)),
    "gpt-oss": Row(_narrow(shapes.GptOss, window=WINDOW, **_EXPERTS), _YARN),
    "mamba": Row(_headless(shapes.Mamba, feed_forward=0)),
    "falcon-mamba": Row(_headless(shapes.Mamba, feed_forward=0), {"ssm.dt_b_c_rms": True}),
    "rwkv6": Row(_headless(shapes.Rwkv6, state_size=32), {"rescale_every_n_layers": 1}),
    "rwkv6-unfused": Row(_headless(shapes.Rwkv6, 1, state_size=32, is_fused=False)),
    "bert": Row(_bert, _AS_LLAMA_CPP | {"pooling_type": 1}, task="vectors"),
    # llama.cpp gives both texts of a pair the first token type, so they can be compared only where there is one.
    "bert-reranker": Row(
        replace(_bert, token_types=1),
        _AS_LLAMA_CPP | {"pooling_type": 4},
        _CLASSIFIER | {"cls.output.bias": (1,)},
        "scores",
    ),
    "nomic-bert": Row(_sized(shapes.NomicBert, kv_heads=4), {"pooling_type": 1, "rope.freq_base": 1e3}, {}, "vectors"),
    "t5": Row(_t5(decoder_layers=2)),
    "t5-relu": Row(
        _t5(3, decoder_layers=1, is_gated=False, tied=True, buckets=8),
        {"gpullm.converter_version": 2},  # which says that the scale is in the last norm, as llama.cpp takes it to be
        extras={"enc.blk.2.attn_rel_b.weight": (8, 2), "dec.blk.0.cross_attn_rel_b.weight": (8, 2)},
    ),
}

# The largest Gemmas scale their scores in a way of their own, and are known by their number of layers.
DEEP_ROWS = {
    "gemma2-27b": Row(_gemma(shapes.Gemma2, 46, feed_forward=16, heads=1, head_size=8)),
    "gemma3-27b": Row(_gemma(shapes.Gemma3, 62, feed_forward=16, heads=1, head_size=8)),
}
# Mixes of cache groups that llama.cpp does not run. Qwen 3.5's even layers are recurrent here.
MIXED_ROWS = {
    "two-windows": Row(_sized(shapes.Shape, 3), {"attention.sliding_window": [WINDOW, 0, 3]}),
    "every-cache": Row(_hybrid(shapes.Qwen35, 6, period=2), {"attention.sliding_window": [0, 3, 0, 0, 0, WINDOW]}),
}
EVERY_ROW = ROWS | DEEP_ROWS


def write(destination, name, *, dtype="F32", keys=None, tensors=None):
    """A row's file, with changes: `keys` are as a row's, and `tensors` as for `write_model`."""
    row, random, extras = (EVERY_ROW | MIXED_ROWS)[name], np.random.default_rng(1), {}
    for extra, sizes in row.extras.items():
        table = random_table(random, extra, sizes)
        extras[extra] = random.normal(0, sizes[-1] ** -0.5, sizes).astype(np.float32) if table is None else table
    metadata = row.metadata(row.keys | (keys or {}))
    return write_model(destination, row.shape, dtype, metadata=metadata, tensors=extras | (tensors or {}))


@cache
def path(name):
    """Written once for each process."""
    return write(Path(_folder(), f"{name}.gguf"), name)


def weights(name):
    """A row's tensors, to be changed and written again."""
    file = GgufFile(path(name))
    return {key: decode(file.data(key), "F32").reshape(entry.shape).copy() for key, entry in file.tensors.items()}


@cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="tiny-models-"))
    return folder
