"""The parts that architectures are built from."""

from collections.abc import Callable
from functools import reduce
from typing import Protocol

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.graph import Tensor, ops
from gpullm.models.rope import Rope
from gpullm.models.weights import Weights


class Step(Protocol):
    """A batch of tokens, as a model sees it. The cache, and who may attend to whom, are hidden behind `attend`."""

    tokens: Tensor
    vectors: Tensor | None  # if given, these stand in for the tokens' embeddings
    positions: Tensor
    output_rows: Tensor  # which tokens need logits

    def attend(
        self, cache: int, q: Tensor, k: Tensor, v: Tensor, *, scale: float, turn: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Add `k` and `v` to a cache, then attend to all that each token may see there.

        `turn` is how these keys change when their positions are edited.
        """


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
        self.experts = metadata.integer(f"{architecture}.expert_count", 0, minimum=0)
        if self.experts:
            self.used_experts = metadata.integer(f"{architecture}.expert_used_count", maximum=self.experts)
            self._expert_scale = metadata.real(f"{architecture}.expert_weights_scale", 0) or 1
        if self.heads % self.key_heads:
            raise ModelError(
                f"{architecture}.attention.head_count_kv is {self.key_heads}, which does not divide {self.heads}"
            )

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weights.get(f"blk.{self._index}.{name}.weight", x.width, layer=self._index)
        return ops.rms_norm(x, epsilon=self.epsilon) * weight

    def linear(self, x: Tensor, name: str, outputs: int | None = None) -> Tensor:
        """To the model's width, unless `outputs` says otherwise."""
        return self._weights.linear(x, f"blk.{self._index}.{name}", outputs or self.width, layer=self._index)

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is `[tokens, its heads, head size]`."""

        def project(name: str, heads: int) -> Tensor:
            return ops.reshape(self.linear(x, name, heads * self.head_size), -1, heads, self.head_size)

        return project("attn_q", self.heads), project("attn_k", self.key_heads), project("attn_v", self.key_heads)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, rope: Rope) -> Tensor:
        q, k = (rope(x, self._step.positions) for x in (q, k))
        attended = self._step.attend(self._index, q, k, v, scale=self.head_size**-0.5, turn=rope.turn)
        return ops.reshape(attended, -1, self.heads * self.head_size)

    def gated_ffn(self, x: Tensor, gate: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        hidden = gate(self.linear(x, "ffn_gate", self.feed_forward), self.linear(x, "ffn_up", self.feed_forward))
        return self.linear(hidden, "ffn_down")

    def mixture(self, x: Tensor, gate: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Each token's best experts, weighted by the softmax of their scores. Each is a gated feed-forward."""
        scores = self.linear(x, "ffn_gate_inp", self.experts)
        ids = ops.top_k(scores, self.used_experts)
        shares = ops.soft_max(ops.reshape(ops.get_rows(scores[..., None], ids), ids.shape))

        def project(x: Tensor, name: str, outputs: int) -> Tensor:
            return self._weights.experts(x, ids, f"blk.{self._index}.{name}", self.experts, outputs, layer=self._index)

        hidden = gate(project(x, "ffn_gate_exps", self.feed_forward), project(x, "ffn_up_exps", self.feed_forward))
        weighted = project(hidden, "ffn_down_exps", self.width) * shares[..., None]
        total = reduce(ops.add, (weighted[:, place] for place in range(self.used_experts)))
        return total if self._expert_scale == 1 else total * self._expert_scale


def head_size(metadata: Metadata, architecture: str, layer: int) -> int:
    heads = metadata.integer(f"{architecture}.attention.head_count", at=layer)
    usual = metadata.integer(f"{architecture}.embedding_length") // heads
    size = metadata.integer(f"{architecture}.attention.key_length", usual, maximum=1 << 16)
    if metadata.integer(f"{architecture}.attention.value_length", size) != size:
        raise UnsupportedError(f"{architecture}.attention.value_length differs from the keys' length of {size}")
    return size
