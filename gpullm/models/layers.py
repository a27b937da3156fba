"""The parts that architectures are built from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.graph import Tensor, constant, ops
from gpullm.models.weights import Weights
from gpullm.quant import decode


class Step(Protocol):
    """A batch of tokens, as a model sees it. The cache, and who may attend to whom, are hidden behind `attend`."""

    tokens: Tensor
    positions: Tensor
    output_rows: Tensor  # which tokens need logits

    def attend(self, cache: int, q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
        """Add `k` and `v` to a cache, then attend to all that each token may see there."""


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    neox: bool = False

    @classmethod
    def read(cls, metadata: Metadata, architecture: str, weights: Weights, head_size: int) -> "Rope":
        rotated = metadata.integer(f"{architecture}.rope.dimension_count", head_size, minimum=2, maximum=head_size)
        base = metadata.positive(f"{architecture}.rope.freq_base", 10000)
        frequencies = base ** -(np.arange(rotated // 2) * 2 / rotated)
        if "rope_freqs.weight" in weights:
            divisors = weights.get("rope_freqs.weight", rotated // 2).data
            assert divisors is not None
            frequencies /= decode(divisors, "F32")
        scaling = metadata.text(f"{architecture}.rope.scaling.type", "linear")
        if scaling not in ("none", "linear"):
            raise UnsupportedError(f"the rope scaling {scaling!r} is not supported; none and linear are")
        if scaling == "linear":
            older = metadata.real(f"{architecture}.rope.scale_linear", 0)
            frequencies /= metadata.real(f"{architecture}.rope.scaling.factor", older) or 1  # zero means unscaled
        return cls(constant(frequencies.astype(np.float32), name="rope frequencies"))


class Layer:
    """One block's view of the model: its sizes, its weights by their short names, and its cache."""

    def __init__(self, metadata: Metadata, architecture: str, weights: Weights, step: Step, index: int) -> None:
        self._weights, self._step, self._index = weights, step, index
        self.width = metadata.integer(f"{architecture}.embedding_length")
        self.feed_forward = metadata.integer(f"{architecture}.feed_forward_length", at=index)
        self.heads = metadata.integer(f"{architecture}.attention.head_count", at=index)
        self.key_heads = metadata.integer(f"{architecture}.attention.head_count_kv", self.heads, at=index)
        self.head_size = head_size(metadata, architecture, index)
        self.epsilon = metadata.positive(f"{architecture}.attention.layer_norm_rms_epsilon")
        if self.heads % self.key_heads:
            raise ModelError(
                f"{architecture}.attention.head_count_kv is {self.key_heads}, which does not divide {self.heads}"
            )

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        return ops.rms_norm(x, epsilon=self.epsilon) * self._weights.get(f"blk.{self._index}.{name}.weight", x.width)

    def linear(self, x: Tensor, name: str, outputs: int | None = None) -> Tensor:
        """To the model's width, unless `outputs` says otherwise. It has a bias if the file has one."""
        stem, outputs = f"blk.{self._index}.{name}", outputs or self.width
        product = ops.mul_mat(self._weights.get(f"{stem}.weight", outputs, x.width), x)
        return product + self._weights.get(f"{stem}.bias", outputs) if f"{stem}.bias" in self._weights else product

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is `[tokens, its heads, head size]`."""

        def project(name: str, heads: int) -> Tensor:
            return ops.reshape(self.linear(x, name, heads * self.head_size), heads, self.head_size)

        return project("attn_q", self.heads), project("attn_k", self.key_heads), project("attn_v", self.key_heads)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, rope: Rope) -> Tensor:
        q, k = (ops.rope(x, self._step.positions, rope.frequencies, neox=rope.neox) for x in (q, k))
        attended = self._step.attend(self._index, q, k, v, scale=self.head_size**-0.5)
        return ops.reshape(attended, self.heads * self.head_size)

    def gated_ffn(self, x: Tensor, gate: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        hidden = gate(self.linear(x, "ffn_gate", self.feed_forward), self.linear(x, "ffn_up", self.feed_forward))
        return self.linear(hidden, "ffn_down")


def head_size(metadata: Metadata, architecture: str, layer: int) -> int:
    heads = metadata.integer(f"{architecture}.attention.head_count", at=layer)
    usual = metadata.integer(f"{architecture}.embedding_length") // heads
    size = metadata.integer(f"{architecture}.attention.key_length", usual, maximum=1 << 16)
    if metadata.integer(f"{architecture}.attention.value_length", size) != size:
        raise UnsupportedError(f"{architecture}.attention.value_length differs from the keys' length of {size}")
    return size
