"""A seeded tiny model for each architecture, and for each variant of one that real files have.

`path(name)` gives a row's file. Windows are 8 long. Where they can, rows share the sizes that kernels are compiled for.
"""

import atexit
import math
import re
import shutil
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.shapes import Gemma2, Mamba, Qwen3, Qwen3Moe, Qwen35, Shape
from bench.synthetic import UNQUANTIZED, VALUE_RANGES, finish, random_matrix, random_table, start_writer
from gpullm.files import GgufFile
from gpullm.quant import TYPE_CODES, decode
from tests.models import shapes

VOCABULARY, CONTEXT, WINDOW, HIDDEN_SIZE = 270, 512, 8, 128

_VALUE_RANGES = VALUE_RANGES | {
    r"time_mix_decay\.": (-4, 0),  # so that some states last for many tokens
    r"token_types|time_mix_first": (-0.3, 0.3),
    r"gate_inp_shexp": (-0.1, 0.1),
    r"_lerp_": (0, 1),
    r"attn_sinks|attn_rel_b": (-3, 3),
    r"rope_f": (1, 8),
}
_UNQUANTIZED = rf"{UNQUANTIZED}|time_mix_(decay_)?w[12]"


class Row(NamedTuple):
    shape: Shape
    keys: dict = {}  # noqa: RUF012  (without the architecture's name)
    extras: dict = {}  # noqa: RUF012  (the sizes of further tensors)
    task: str = "logits"  # or "vectors" or "scores"

    def metadata(self, keys):
        return {key if key.startswith("gpullm.") else f"{self.shape.architecture}.{key}": x for key, x in keys.items()}


def _sized(kind, layers=2, **sizes):
    usual = {"feed_forward": 96, "heads": 4, "kv_heads": 2, "vocabulary": VOCABULARY, "context": CONTEXT}
    return kind(layers, HIDDEN_SIZE, **usual | sizes)


def _scaling(kind, **keys):
    return {f"rope.scaling.{key}": value for key, value in {"type": kind, **keys}.items()}


_narrow = partial(_sized, heads=2, kv_heads=1, head_size=32)  # heads * head_size differs from the hidden size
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
_CLASSIFIER = {
    "cls.weight": (HIDDEN_SIZE, HIDDEN_SIZE),
    "cls.bias": (HIDDEN_SIZE,),
    "cls.output.weight": (1, HIDDEN_SIZE),
}

ROWS = {
    "llama": Row(_sized(Shape), {"rope.freq_base": 5e5}, {"rope_freqs.weight": (16,)}),
    "mixtral": Row(_sized(Shape, **_EXPERTS)),
    "mistral3": Row(
        _narrow(shapes.Mistral3),
        _scaling("yarn", factor=16.0, original_context_length=7, yarn_log_multiplier=1.0)
        | {"attention.temperature_scale": 0.3},
    ),
    "qwen2": Row(_sized(shapes.Qwen2), _YARN),
    "qwen3": Row(_narrow(Qwen3)),
    "qwen3-embedder": Row(
        _narrow(Qwen3, tied=True),
        {"pooling_type": 3, "embedding_length_out": 96},
        {"dense_2.weight": (96, HIDDEN_SIZE), "dense_2.bias": (96,)},
        "vectors",
    ),
    "qwen3-reranker": Row(
        _narrow(Qwen3, tied=True),
        {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
        {"cls.output.weight": (2, HIDDEN_SIZE)},
        "scores",
    ),
    "qwen3moe": Row(_narrow(Qwen3Moe, **_EXPERTS)),
    "qwen3vl": Row(_narrow(shapes.Qwen3Vl)),
    "qwen3vlmoe": Row(_narrow(shapes.Qwen3VlMoe, **_EXPERTS)),
    "qwen35": Row(_hybrid(Qwen35, 4)),
    "qwen35moe": Row(_hybrid(shapes.Qwen35Moe, 3, period=2, **_EXPERTS)),
    "gemma2": Row(_gemma(Gemma2), {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": Row(_gemma(shapes.Gemma3, 6), {"rope.freq_base": 1e6, **_scaling("linear", factor=8.0)}),
    "gemma4": Row(_gemma(shapes.Gemma4, 4, period=2, sharing_layers=2, layer_input=32), _GEMMA4),
    "gemma4-experts": Row(_gemma(shapes.Gemma4, heads=4, kv_heads=4, period=2, wide_key_heads=2, **_EXPERTS), _GEMMA4),
    "phi3": Row(_sized(shapes.Phi3), _PHI | {"rope.scaling.original_context_length": CONTEXT}, _LONG_ROPE),
    "phi3-long": Row(_sized(shapes.Phi3), _PHI | {"rope.scaling.original_context_length": 4}, _LONG_ROPE),
    "gpt2": Row(_sized(shapes.Gpt2, kv_heads=4, tied=True)),
    "gpt-oss": Row(_narrow(shapes.GptOss, window=WINDOW, **_EXPERTS), _YARN),
    "mamba": Row(_headless(Mamba, feed_forward=0)),
    "falcon-mamba": Row(_headless(Mamba, feed_forward=0), {"ssm.dt_b_c_rms": True}),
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
    "gemma2-27b": Row(_gemma(Gemma2, 46, feed_forward=16, heads=1, head_size=8)),
    "gemma3-27b": Row(_gemma(shapes.Gemma3, 62, feed_forward=16, heads=1, head_size=8)),
}
# Mixes of cache groups that llama.cpp does not run. Qwen 3.5's even layers are recurrent here.
MIXED_ROWS = {
    "two-windows": Row(_sized(Shape, 3), {"attention.sliding_window": [WINDOW, 0, 3]}),
    "every-cache": Row(_hybrid(Qwen35, 6, period=2), {"attention.sliding_window": [0, 3, 0, 0, 0, WINDOW]}),
}
EVERY_ROW = ROWS | DEEP_ROWS


def write_model(path, shape, dtype, *, seed=0, metadata=None, tensors=None):
    """Write a small model of any shape with seeded weights, which llama.cpp also loads, and return its path.

    `dtype` is the matrices' format, or a function from a tensor's name to its format. `metadata` and `tensors`
    (float32) add or replace entries, and a value of None leaves one out.
    """
    random = np.random.default_rng(seed)
    file = start_writer(path, {**shape.metadata(), **(metadata or {})})
    for name, dimensions in shape.tensors().items():
        if name in (tensors or {}):
            continue
        if (table := random_table(random, name, dimensions, _VALUE_RANGES)) is not None:
            file.add_tensor(name, table * np.float32(shape.gain(name)))
        else:
            chosen = "F32" if re.search(_UNQUANTIZED, name) else dtype if isinstance(dtype, str) else dtype(name)
            *rows, columns = dimensions
            matrix = random_matrix(random, chosen, math.prod(rows), columns, shape.gain(name) * columns**-0.5)
            # Given uint8, the writer would look up the type's sizes, and it does not know every type.
            file.add_tensor(name, matrix.view(np.int8), dimensions, TYPE_CODES[chosen])
    for name, array in (tensors or {}).items():
        if array is not None:
            file.add_tensor(name, array)
    finish(file)
    return path


def write(destination, name, *, dtype="F32", keys=None, tensors=None):
    """Write a row's file with changes. `keys` are as in a row, and `tensors` as for `write_model`."""
    row, random, extras = (EVERY_ROW | MIXED_ROWS)[name], np.random.default_rng(1), {}
    for extra, sizes in row.extras.items():
        table = random_table(random, extra, sizes, _VALUE_RANGES)
        extras[extra] = random.normal(0, sizes[-1] ** -0.5, sizes).astype(np.float32) if table is None else table
    metadata = row.metadata(row.keys | (keys or {}))
    return write_model(destination, row.shape, dtype, metadata=metadata, tensors=extras | (tensors or {}))


@cache
def path(name):
    """Return the path of a row's file, which is written once per process."""
    return write(Path(_folder(), f"{name}.gguf"), name)


def weights(name):
    """Return copies of a row's tensors, to be changed and written again."""
    file = GgufFile(path(name))
    return {key: decode(file.data(key), "F32").reshape(entry.shape).copy() for key, entry in file.tensors.items()}


@cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="tiny-models-"))
    return folder
