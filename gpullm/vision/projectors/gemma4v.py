"""Gemma 4's vision encoder, and the resizing and the prompt that the unified models share with it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.vision.layers import COLUMN, ROW, Grid, VisionScope
from gpullm.vision.projector import EMBEDDING_MARK, Layout, Projector

_START, _END = "<|image>", "<image|>"
_MAX_TOKENS = 1120  # the largest budget that the models were trained with
_POSITIONS = "v.position_embd.weight"


class Gemma4Base(Projector):
    """A projector that scales each image, up or down, to fill a budget of tokens. `image_max_tokens` is that budget."""

    architectures = ("gemma4",)
    placeholder = "<|image|>"
    special_tokens = (_START, _END)

    def prepare(self) -> None:
        self.merge = self.settings.integer("projector.scale_factor", 3, maximum=16)
        self._places = self.weights.rows(_POSITIONS) // 2
        budget = self.max_tokens or self.settings.integer("max_soft_tokens", 280)
        self.tile_tokens = range(1, min(budget, _MAX_TOKENS) + 1)

    def layout(self, width: int, height: int) -> Layout:
        budget, unit = self.tile_tokens[-1], self.token_pixels
        scale = math.sqrt(budget * unit**2 / (width * height))
        rows, columns = (int(scale * side / unit) for side in (height, width))
        if not (rows and columns):  # too thin for a whole token
            length = min(max(width, height) // min(width, height), budget)
            rows, columns = (length, 1) if height > width else (1, length)
        return Layout(f"{_START}{EMBEDDING_MARK * (rows * columns)}{_END}", [Grid(rows, columns)])

    def positioned(self, x: Tensor, top: VisionScope) -> Tensor:
        """Add the learned embeddings of each patch's column and row."""
        if (longest := self.tile_tokens[-1] * self.merge) > self._places:
            raise ModelError(f"{_POSITIONS} has {self._places} positions, and an image may need {longest}")
        for at, axis in enumerate((COLUMN, ROW)):
            table = top.table(_POSITIONS, 2, self._places, self.hidden_size, index=np.s_[at, :longest])
            x = x + stored_rows(table, top.batch.coordinate(axis))
        return x

    def project(self, x: Tensor, top: VisionScope) -> Tensor:
        """Return the embeddings for the text model."""
        return top.linear(ops.rms_norm(x, epsilon=top.epsilon), "mm.input_projection", self.model.hidden_size)


@dataclass(frozen=True, kw_only=True)
class ClippedScope(VisionScope):
    """A block whose linear layers clamp their inputs and outputs, if the file has bounds, as E2B's and E4B's have."""

    def linear(self, x: Tensor, name: str, outputs: int | None = None, **options: Any) -> Tensor:
        return self._clipped(super().linear(self._clipped(x, name, "input"), name, outputs, **options), name, "output")

    def _clipped(self, x: Tensor, name: str, side: str) -> Tensor:
        if not self.has(name, f"{side}_min"):
            return x
        low, high = (self.table(f"{name}.{side}_{end}", 1).read().view(np.float32).item() for end in ("min", "max"))
        if not low <= high:
            raise ModelError(f"the {side} of {self.prefix}{name} has bounds of {low} and {high}")
        return ops.clamp(x, low, high)


class Gemma4(Gemma4Base):
    """A ViT with 2-D RoPE and the norms of Gemma's text blocks, followed by average pooling."""

    def forward(self, top: VisionScope) -> list[Tensor]:
        x = self.positioned(self.embed_patches(top, ops.scale(top.batch.pixels, 2, -1)), top)
        rope = top.batch.rope(self.rope_frequencies(top, 100), (COLUMN, ROW), neox=True)
        for layer in self.blocks(top, ClippedScope):
            q, k, v = layer.qkv(layer.rms_norm(x, "ln1"))
            q, k = (rope(_as_neox(layer.rms_norm(*pair))) for pair in ((q, "attn_q_norm"), (k, "attn_k_norm")))
            attended = layer.attend(q, k, ops.rms_norm(v, epsilon=top.epsilon), scale=1)
            x = x + layer.rms_norm(attended, "attn_post_norm")
            x = x + layer.rms_norm(layer.gated_mlp(layer.rms_norm(x, "ln2"), ops.geglu), "ffn_post_norm")
            x = x * layer.table("out_scale.weight", 1) if layer.has("out_scale") else x
        x = ops.scale(top.batch.pooled(x), math.sqrt(x.width))
        if "v.std_bias" in self.weights:
            x = (x - top.table("v.std_bias", x.width)) * top.table("v.std_scale", x.width)
        return [self.project(x, top)]


def _as_neox(x: Tensor) -> Tensor:
    """Exchange the middle quarters of each head. Its halves have their own NeoX pairs, and then it has as a whole.

    Q and K get the same order, so their products stay the same.
    """
    return ops.reshape(ops.permute(ops.reshape(x, *x.shape[:2], 2, 2, -1), 0, 1, 3, 2, 4), x.shape)


PROJECTOR = Gemma4
