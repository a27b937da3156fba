"""The attention, feed-forward and recurrent parts that blocks are built from."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from gpullm.errors import ModelError, UnsupportedError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.recurrence import Recurrence, ssm_conv
from gpullm.models.experts import Router
from gpullm.models.rope import NoPe, Rope
from gpullm.models.scope import Route, Scope

Gate = Callable[[Tensor, Tensor], Tensor]


def split_heads(x: Tensor, size: int) -> Tensor:
    """Reshape `[tokens, heads * size]` to `[tokens, heads, size]`."""
    return ops.reshape(x, x.shape[0], -1, size)


def join_heads(x: Tensor) -> Tensor:
    """Reshape `[tokens, heads, size]` to `[tokens, heads * size]`."""
    return ops.reshape(x, x.shape[0], -1)


class Layer(Scope):
    """One block's view of the model: its sizes, its weights and its cache. Sizes are read on first use."""

    @classmethod
    def of(cls, top: Scope, index: int, stem: str = "blk") -> Self:
        """Return the layer whose tensor names start with `{stem}.{index}.`."""
        return cls(top.settings, top.weights, top.adapters, index, f"{stem}.{index}.", batch=top.batch)

    @cached_property
    def heads(self) -> int:
        """The number of query heads."""
        return self.settings.integer("attention.head_count", at=self.index)

    @cached_property
    def kv_heads(self) -> int:
        """The number of KV heads. With GQA it is a divisor of `heads`."""
        key = "attention.head_count_kv"
        if self.heads % (count := self.settings.integer(key, self.heads, at=self.index)):
            raise ModelError(f"{self.settings.name(key)} is {count}, which does not divide {self.heads}")
        return count

    @cached_property
    def head_size(self) -> int:
        """The size of one head, which must be the same for keys and values."""
        size = self.hidden_size // self.heads
        for kind in ("", "_swa") if self.window else ("",):
            size = self.settings.integer(f"attention.key_length{kind}", size, maximum=1 << 16)
            if self.settings.integer(key := f"attention.value_length{kind}", size) != size:
                raise UnsupportedError(f"{self.settings.name(key)} differs from the keys' length of {size}")
        return size

    @cached_property
    def window(self) -> int | None:
        """The size of the sliding window, or None for full attention.

        The file's pattern is either a flag for each layer, or a period whose last layer has full attention. An
        architecture's `defaults` may make that the first layer.
        """
        window = self.settings.integer("attention.sliding_window", 0, minimum=0, at=self.index)
        key = "attention.sliding_window_pattern"
        if flags := self.settings.flags(key):
            return window if window and flags[self.index] else None
        period = self.settings.integer(key, 0, minimum=0)
        place = self.index if self.settings.flag("attention.full_layer_first", False) else self.index + 1
        return window if window and (not period or place % period) else None

    @cached_property
    def feed_forward(self) -> int:
        """The intermediate size of the feed-forward."""
        return self.settings.integer("feed_forward_length", at=self.index)

    @cached_property
    def experts(self) -> int:
        """The number of experts, or 0 in a dense model and in the leading dense layers of an MoE model."""
        is_leading = self.index < self.settings.integer("leading_dense_block_count", 0, minimum=0)
        return 0 if is_leading else self.settings.integer("expert_count", 0, minimum=0, at=self.index)

    @cached_property
    def expert_size(self) -> int:
        """The intermediate size of a routed expert."""
        return self.settings.integer("expert_feed_forward_length", 0, minimum=0, at=self.index) or self.feed_forward

    @cached_property
    def shared_expert_size(self) -> int:
        """The intermediate size of the shared experts, which are one feed-forward. Files differ in how they say it."""
        return self.weights.rows(f"{self.prefix}ffn_up_shexp.weight")

    def qkv(self, x: Tensor, *, queries: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """Project to Q, K and V, each `[tokens, its heads, head size]`. A head of Q is `queries` times as long."""
        size, keys = self.head_size, self.kv_heads * self.head_size
        q, k, v = self.linears(x, "attn_qkv", {"attn_q": self.heads * queries * size, "attn_k": keys, "attn_v": keys})
        return split_heads(q, queries * size), split_heads(k, size), split_heads(v, size)

    def project(self, x: Tensor, name: str, heads: int) -> Tensor:
        """Apply one projection, and split the result into `[tokens, heads, head size]`."""
        return split_heads(self.linear(x, name, heads * self.head_size), self.head_size)

    def rms_norm_across_heads(self, x: Tensor, name: str) -> Tensor:
        """Apply one RMS norm to all of a token's heads together."""
        return split_heads(self.rms_norm(join_heads(x), name), x.width)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, rope: Rope | NoPe | None, **extras: Any) -> Tensor:
        """Apply RoPE and self-attention within the layer's window, and return `[tokens, heads * head size]`.

        The extras are further keyword arguments of `ForwardBatch.attend`, such as `sinks` and `bias`.
        """
        if rope:
            q, k = rope(q, self.batch), rope(k, self.batch)
        k_shift, scale, softcap = rope.k_shift if rope else None, self._scale, self._softcap
        return join_heads(
            self.batch.attend(
                self.index, q, k, v, scale=scale, k_shift=k_shift, window=self.window, softcap=softcap, **extras
            )
        )

    def attend_again(self, earlier: int, q: Tensor, *, rope: Rope) -> Tensor:
        """Attend to the KV cache of the layer `earlier`, for a layer that has none of its own."""
        q = rope(q, self.batch)
        return join_heads(self.batch.attend_again(earlier, q, scale=self._scale, softcap=self._softcap))

    def store_cross(self, k: Tensor, v: Tensor) -> None:
        """Store the keys and values for this layer's cross-attention, during the encoder's pass."""
        self.batch.store_cross(self.index, k, v, has_window=bool(self.window))

    def attend_cross(self, q: Tensor) -> Tensor:
        """Attend to the encoder's output."""
        has_window = bool(self.window)
        return join_heads(
            self.batch.attend_cross(self.index, q, self.kv_heads, scale=self._scale, has_window=has_window)
        )

    def state(self, name: str, *shape: int) -> Recurrence:
        """Return this layer's recurrent state called `name`."""
        return self.batch.recurrence(self.index, name, *shape)

    def convolve(self, x: Tensor, name: str, kernel_size: int | None = None, *, state: str = "convolution") -> Tensor:
        """Apply a causal depthwise convolution, whose last inputs are kept as the recurrent state called `state`.

        `kernel_size` defaults to that of the state-space layers.
        """
        kernel_size = kernel_size or self.settings.integer("ssm.conv_kernel", minimum=2)
        taps = self.table(f"{name}.weight", x.width, kernel_size, transposed=True)
        return self.biased(ssm_conv(x, taps, self.state(state, kernel_size - 1, x.width)), name)

    def ffn(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply the dense feed-forward with no gate."""
        return self.ungated(x, activation, "", self.feed_forward)

    def ungated(
        self, x: Tensor, activation: Callable[[Tensor], Tensor], kind: str, size: int, route: Route | None = None
    ) -> Tensor:
        """Apply the feed-forward with no gate, of intermediate size `size`, whose tensor names end in `kind`."""
        inner = activation(self.linear(x, f"ffn_up{kind}", size, route=route))
        return self.linear(inner, f"ffn_down{kind}", x.width, route=route)

    def gated_ffn(self, x: Tensor, gate: Gate) -> Tensor:
        """Apply the dense gated feed-forward, with a gate such as SwiGLU or GeGLU."""
        return self.gated(x, gate, "", self.feed_forward)

    def fused_ffn(self, x: Tensor, gate: Gate) -> Tensor:
        """Apply the dense gated feed-forward of a file whose `ffn_up` has the gate's rows before its own."""
        return self.linear(gate(*self.split_linear(x, "ffn_up", self.feed_forward, self.feed_forward)), "ffn_down")

    def gated(self, x: Tensor, gate: Gate, kind: str, size: int, route: Route | None = None) -> Tensor:
        """Apply the gated feed-forward of intermediate size `size` whose tensor names end in `kind`."""
        halves = self.linears(x, f"ffn_gate_up{kind}", {f"ffn_gate{kind}": size, f"ffn_up{kind}": size}, route)
        return self.linear(gate(*halves), f"ffn_down{kind}", x.width, route=route)

    def router(self, x: Tensor) -> Router:
        """Score the experts for each token, and choose the best."""
        return Router(self, self.linear(x, "ffn_gate_inp", self.settings.integer("expert_count", at=self.index)))

    def mixture(self, x: Tensor, gate: Gate, scores: Tensor | None = None) -> Tensor:
        """Apply an MoE layer's routed experts, each a gated feed-forward. `scores` replaces the router's output."""
        router = Router(self, scores) if scores else self.router(x)
        return router.mix(self.gated(x, gate, "_exps", self.expert_size, router.route))

    def shared_expert(self, x: Tensor, gate: Gate) -> Tensor:
        """Apply the gated feed-forward that every token of an MoE layer goes through, beside its routed experts."""
        return self.gated(x, gate, "_shexp", self.shared_expert_size)

    def dense_or_mixture(self, x: Tensor, gate: Gate) -> Tensor:
        """Apply the gated feed-forward of a dense layer, or else the routed experts and any shared ones."""
        if not self.experts:
            return self.gated_ffn(x, gate)
        has_shared = self.settings.integer("expert_shared_count", 0, minimum=0) or self.has("ffn_up_shexp")
        return self.mixture(x, gate) + self.shared_expert(x, gate) if has_shared else self.mixture(x, gate)

    @property
    def _scale(self) -> float:
        return self.settings.real("attention.scale", 0) or float(self.head_size**-0.5)

    @property
    def _softcap(self) -> float:
        return abs(self.settings.real("attn_logit_softcapping", 0))
