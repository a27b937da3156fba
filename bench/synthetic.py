"""Seeded weights and models in any format, made in moments and with no download. The tests use them too."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

from gpullm import quant

_DISTINCT_BLOCKS = 4099  # a prime, so that rows which are drawn from them do not repeat

BEYOND_GGUF = ("Q1_0", "Q2_0", "F8_E4M3")
"""The formats that the `gguf` package cannot decode. The tests hold gpullm's decoding of them to llama.cpp's."""

# Which half of a block is its scale, where that is not the first. Where the next one scales a minimum, its size
# relative to the scale, chosen to put the mean near zero.
_SCALE_PLACES = {"Q2_K": -2, "Q3_K": -1, "Q6_K": -1, "TQ1_0": -1, "TQ2_0": -1}
_MINIMUM_SCALES = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q4_1": -7.5, "Q5_1": -15.5}


def dequantize(data: np.ndarray, dtype: str) -> np.ndarray:
    """By the `gguf` package wherever it can, so that a test's expectation owes gpullm nothing."""
    if dtype in BEYOND_GGUF:
        return quant.decode(data, dtype)
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype])


def random_matrix(random: np.random.Generator, dtype: str, rows: int, columns: int, spread: float = 1.0) -> np.ndarray:
    """uint8 `[rows, row bytes]`, whose values have a root mean square of about `spread`.

    Blocks are random bytes, so they hold every code and sub-scale, and formats without an encoder are covered. Only
    their float scales are chosen.
    """
    block_values = quant.block_values(dtype)
    if block_values == 1:
        values = random.standard_normal((rows, columns), np.float32) * np.float32(spread)
        if dtype == "F8_E4M3":
            return _e4m3(values)
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype]).view(np.uint8)
    blocks = random.integers(0, 256, (_DISTINCT_BLOCKS, quant.storage_bytes(dtype, [block_values])), np.uint8)
    relative = random.uniform(0.5, 1.5, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    _set_scales(blocks, dtype, relative)
    _set_scales(blocks, dtype, relative * spread / np.sqrt(np.mean(dequantize(blocks.reshape(1, -1), dtype) ** 2)))
    return blocks[random.integers(0, _DISTINCT_BLOCKS, (rows, columns // block_values))].reshape(rows, -1)


def _set_scales(blocks: np.ndarray, dtype: str, scales: np.ndarray) -> None:
    if dtype == "MXFP4":
        blocks[:, :1] = 128 + np.round(np.log2(np.abs(scales)))
    elif dtype == "NVFP4":
        blocks[:, :4] = _e4m3(np.abs(scales) * [1.7, 2.3, 1.9, 2.1])
    elif dtype == "IQ1_M":  # a half, in the top nibbles of the last four shorts
        shorts, bits = blocks.view(np.uint16)[:, -4:], scales.astype(np.float16).view(np.uint16)
        shorts[:] = shorts & 0x0FFF | bits >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        if dtype in _MINIMUM_SCALES:
            scales = np.abs(scales) * [1, _MINIMUM_SCALES[dtype]]
        blocks.view(np.float16)[:, _SCALE_PLACES.get(dtype, 0) :][:, : scales.shape[1]] = scales


def _e4m3(values: np.ndarray) -> np.ndarray:
    import ml_dtypes  # which takes a second

    return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    key_heads: int
    vocabulary: int
    context: int
    tied: bool = False
    experts: int = 0
    used_experts: int = 0

    def tensors(self) -> dict[str, tuple[int, ...]]:
        key_width = self.width // self.heads * self.key_heads
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (self.width,),
            "attn_q": (self.width, self.width),
            "attn_k": (key_width, self.width),
            "attn_v": (key_width, self.width),
            "attn_output": (self.width, self.width),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.feed_forward, self.width),
            "ffn_up": (self.feed_forward, self.width),
            "ffn_down": (self.width, self.feed_forward),
        }
        if self.experts:
            layer |= {f"{name}_exps": (self.experts, *layer.pop(name)) for name in ("ffn_gate", "ffn_up", "ffn_down")}
            layer["ffn_gate_inp"] = self.experts, self.width
        shapes = {"token_embd": (self.vocabulary, self.width), "output_norm": (self.width,)}
        shapes |= {f"blk.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}
        if not self.tied:
            shapes["output"] = (self.vocabulary, self.width)
        return {f"{name}.weight": shape for name, shape in shapes.items()}


SHAPES = {
    "tiny": Shape(2, 128, 160, heads=2, key_heads=1, vocabulary=333, context=1024),
    "llama-3.2-1b": Shape(16, 2048, 8192, heads=32, key_heads=8, vocabulary=128256, context=8192, tied=True),
    "llama-2-7b": Shape(32, 4096, 11008, heads=32, key_heads=32, vocabulary=32000, context=4096),
}


def write_llama(
    path: Path,
    shape: Shape,
    dtype: str | Callable[[str], str],
    *,
    seed: int = 0,
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, np.ndarray | None] | None = None,
) -> Path:
    """A Llama with random weights and a SentencePiece vocabulary of bytes, which llama.cpp also loads.

    `dtype` is the matrices' format, or gives it for each name. `metadata` and `tensors` (float32) add entries or
    replace them, and a value of None leaves one out.
    """
    random = np.random.default_rng(seed)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    entries = {
        "llama.block_count": shape.layers,
        "llama.context_length": shape.context,
        "llama.embedding_length": shape.width,
        "llama.feed_forward_length": shape.feed_forward,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.key_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.expert_count": shape.experts or None,
        "llama.expert_used_count": shape.used_experts or None,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"▁w{index}" for index in range(len(tokens), shape.vocabulary)],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (shape.vocabulary - len(tokens)),
        **(metadata or {}),
    }
    writer = gguf.GGUFWriter(path, entries.pop("general.architecture", "llama"), use_temp_file=True)
    for key, value in entries.items():
        if value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, dimensions in shape.tensors().items():
        if name in (tensors or {}):
            continue
        if len(dimensions) == 1:
            writer.add_tensor(name, random.uniform(0.5, 1.5, dimensions).astype(np.float32))
        else:
            chosen = "F32" if "gate_inp" in name else dtype if isinstance(dtype, str) else dtype(name)
            # With this spread every product is as large as its input, so that a fault in any layer shows in the logits.
            spread = 1.0 if name == "token_embd.weight" and not shape.tied else dimensions[-1] ** -0.5
            matrix = random_matrix(random, chosen, math.prod(dimensions[:-1]), dimensions[-1], spread)
            # Given uint8, the writer would look up the type's sizes, and it does not know every type.
            writer.add_tensor(name, matrix.view(np.int8), dimensions, cast(Any, quant.TYPE_CODES[chosen]))
    for name, array in (tensors or {}).items():
        if array is not None:
            writer.add_tensor(name, array)
    finish(writer)
    return path


def finish(writer: gguf.GGUFWriter) -> None:
    """Write out all that was added."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
