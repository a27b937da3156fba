"""The tiny models' sizes, tensors and metadata. `tests.models.tiny` collects the `ROWS` of each module here.

Windows are 8 long. Where they can, rows share the sizes that kernels are compiled for.
"""

from functools import partial
from typing import NamedTuple

from bench.shapes import Shape

VOCABULARY, CONTEXT, WINDOW, HIDDEN_SIZE = 270, 512, 8, 128


class Row(NamedTuple):
    shape: Shape
    keys: dict = {}  # noqa: RUF012  (without the architecture's name)
    extras: dict = {}  # noqa: RUF012  (the sizes of further tensors)
    task: str = "logits"  # or "vectors" or "scores"

    def metadata(self, keys):
        return {key if key.startswith("gpullm.") else f"{self.shape.architecture}.{key}": x for key, x in keys.items()}


def sized(kind, layers=2, **sizes):
    usual = {"feed_forward": 96, "heads": 4, "kv_heads": 2, "vocabulary": VOCABULARY, "context": CONTEXT}
    return kind(layers, HIDDEN_SIZE, **usual | sizes)


def scaling(kind, **keys):
    return {f"rope.scaling.{key}": value for key, value in {"type": kind, **keys}.items()}


def ungated_ffn(shape):
    return {"ffn_up": (shape.feed_forward, shape.width), "ffn_down": (shape.width, shape.feed_forward)}


class WithLayerNorms(Shape):
    def keys(self):
        return super().keys() | {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-5}

    def fused_attention(self):
        return {"attn_qkv": (3 * self.width, self.width), "attn_output": (self.width, self.width)}


narrow = partial(sized, heads=2, kv_heads=1, head_size=32)  # heads * head_size differs from the hidden size
headless = partial(sized, heads=0, kv_heads=0)
EXPERTS = {"experts": 5, "used_experts": 2}
YARN = scaling("yarn", factor=8.0, original_context_length=64)
