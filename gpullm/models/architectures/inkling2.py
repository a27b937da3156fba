"""Inkling 2's text models without a loop, such as Inkling-2-Small."""

from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import cycle

import numpy as np

from gpullm.graph import Tensor, ops
from gpullm.graph.ops.attention import depth_attention, relative_bias
from gpullm.graph.ops.elementwise import situ
from gpullm.graph.ops.recurrence import ssm_conv
from gpullm.models.decoder import Decoder
from gpullm.models.experts import SIGMOID
from gpullm.models.layers import Layer, split_heads
from gpullm.models.model import run_blocks
from gpullm.models.scope import Scope

_DEPTH_EPSILON = 1e-6


@dataclass(frozen=True)
class Depth:
    """The residual streams that earlier groups of layers have ended with (block attention residuals)."""

    streams: tuple[Tensor, ...] = ()

    @cached_property
    def _stacked(self) -> Tensor:
        return ops.concat([x[:, None] for x in self.streams], axis=1)

    def attend(self, x: Tensor, scope: Scope, name: str, count: int = 1) -> list[Tensor]:
        """Return a mix of these streams and the current one, `x`, for each of the learned queries called `name`."""
        queries = [scope.table(f"{name}.weight", count, x.width, index=at) for at in range(count)]
        if not self.streams:
            return [ops.rms_norm(x, epsilon=_DEPTH_EPSILON)] * count
        return [depth_attention(x, self._stacked, query, epsilon=_DEPTH_EPSILON) for query in queries]


@dataclass
class Pass:
    """One run through some layers, which add to its `depth`."""

    depth: Depth = Depth()
    name: str = ""  # which starts the names of its caches

    def steered(self, x: Tensor, layer: Layer, target: str) -> Tensor:
        """Return the input of a layer's `q`, `k`, `v` or `ffn`, as earlier passes change it."""
        return x


class Inkling2(Decoder):
    """An MoE decoder with short convolutions, and with a learned bias by distance in place of RoPE.

    Each group of layers starts a residual stream of its own, and a layer's inputs attend over those of all groups.
    """

    defaults = {"expert_gating_func": SIGMOID}

    def prepare(self) -> None:
        """Read the sizes that all layers share."""
        self.group_size = self.settings.integer("attn_res.block_size")
        self.kernel_size = self.settings.integer("shortconv.l_cache", minimum=2, maximum=64)
        self.settings.integer("vocab_size_unpadded", minimum=self.vocabulary, maximum=self.vocabulary)
        self.padded_vocabulary = self.settings.integer("vocab_size", minimum=self.vocabulary)

    def embed_tokens(self, front: Scope) -> Tensor:
        """Normalize the embeddings."""
        return front.rms_norm(super().embed_tokens(front), "token_embd_norm")

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        """Return the stream after each layer, and then the mix of streams that the output reads."""
        states = self.run(x, top, range(self.layers), visit := Pass())
        return states + visit.depth.attend(states[-1], top, "output_res_query")

    def run(self, x: Tensor, top: Scope, layers: range, visit: Pass) -> list[Tensor]:
        """Run some layers, and return the stream after each."""
        return run_blocks(partial(self.block, visit=visit), x, top, layers.stop, first=layers.start)

    def block(self, x: Tensor, layer: Layer, visit: Pass | None = None) -> Tensor:
        assert visit
        attended = self.attention(*self.attention_inputs(x, layer, visit), layer, visit)
        if layer.index % self.group_size:
            x += attended
        else:
            x, visit.depth = attended, Depth((*visit.depth.streams, x))
        (mixed,) = visit.depth.attend(x, layer, "ffn_res_query")
        return x + self.feed_forward(layer.rms_norm(visit.steered(mixed, layer, "ffn"), "ffn_norm"), layer, visit)

    def attention_inputs(self, x: Tensor, layer: Layer, visit: Pass) -> tuple[Tensor, Tensor, Tensor]:
        """Return the inputs of Q, K and V. Where attention is full, each has a query and a norm of its own."""
        mixed = visit.depth.attend(x, layer, "attn_res_query", 1 if layer.window else 3) if layer.index else [x]
        norm = cache(layer.rms_norm)  # since matmuls of one node can be fused
        q, k, v = (
            norm(visit.steered(one, layer, target), "attn_norm" if layer.window else f"attn_{target}_inp_norm")
            for one, target in zip(cycle(mixed), "qkv")
        )
        return q, k, v

    def attention(self, x: Tensor, x_k: Tensor, x_v: Tensor, layer: Layer, visit: Pass) -> Tensor:
        """Apply gated attention, in which queries and keys have a limited length."""
        heads, size, limit = layer.heads, layer.head_size, self.settings.positive("attention.qk_clip")
        q = _clipped(layer.project(x, "attn_q", heads) * layer.table("attn_q_clip.weight", heads, size), limit)
        k = _clipped(self.convolved_heads(x_k, "attn_k", layer, visit), limit)
        v = ops.rms_norm(self.convolved_heads(x_v, "attn_v", layer, visit), epsilon=layer.epsilon)
        bias, sinks = self.bias(x, layer), layer.derived("zero sinks", lambda: np.zeros(heads))
        attended = layer.attend(self.log_scaled(q, layer), k, v, rope=None, bias=bias, sinks=sinks, cache=visit.name)
        y = layer.linear(attended * ops.sigmoid(layer.linear(x, "attn_gate", heads * size)), "attn_output")
        return self.convolved(y, "attn_post_conv", layer, visit)

    def bias(self, x: Tensor, layer: Layer) -> Tensor:
        """Return each token's own bias by distance, less its own attention sink, which leaves every sink at zero."""
        heads, rank = layer.heads, self.settings.integer("attention.relative_length")
        extent = self.settings.integer("attention.relative_extent")

        def farthest_first() -> np.ndarray:
            by_distance = layer.values("attn_rel_bias.weight", layer.window or extent, rank)
            return np.pad(by_distance, ((0, 0 if layer.window else 1), (0, 0)))[::-1].T  # beyond the extent, no bias

        states = split_heads(layer.linear(x, "attn_rel", heads * rank), rank)
        states *= layer.table("attn_rel_clip.weight", heads, rank)
        states = self.log_scaled(_clipped(states, self.settings.positive("attention.relative_clip")), layer)
        table, sinks = layer.derived("attn_rel_bias.weight", farthest_first), layer.linear(x, "attn_sink_proj", heads)
        return relative_bias(states, table, sinks, layer.batch.positions)

    def log_scaled(self, x: Tensor, layer: Layer) -> Tensor:
        """Where attention is full, scale up heads with the logarithm of their position, once that is large."""
        step = 1 / self.settings.integer("attention.log_scale_floor")
        ratios = ops.clamp(ops.scale(ops.cpy(layer.batch.positions, "F32"), step, step), 1)
        factors = ops.scale(ops.log(ratios), self.settings.real("attention.log_scale_alpha"), 1)
        return x if layer.window else x * factors[:, None, None]

    def feed_forward(self, x: Tensor, layer: Layer, visit: Pass) -> Tensor:
        """Apply the mixture of experts, whose SwiGLU has soft caps."""
        gate_cap, up_cap = (self.settings.positive(f"activation.situ_{key}") for key in ("beta", "linear_beta"))
        y = layer.mixture(x, partial(situ, gate_cap=gate_cap, up_cap=up_cap))
        return self.convolved(y, "ffn_post_conv", layer, visit)

    def convolved(self, x: Tensor, name: str, layer: Layer, visit: Pass) -> Tensor:
        """Add a short causal convolution of `x` to it, and scale the sum. Both steps are folded into the taps."""
        lags = self.kernel_size
        taps = layer.derived(f"{name}.weight", lambda: self._taps(name, x.width, layer) / (lags + 1) ** 0.5)
        return ssm_conv(x, taps, layer.state(visit.name + name, lags - 1, x.width))

    def convolved_heads(self, x: Tensor, name: str, layer: Layer, visit: Pass) -> Tensor:
        """Project to K or V, and convolve that. Where attention is full, a token adds its own taps to each head's."""
        lags, heads, size, conv = self.kernel_size, layer.kv_heads, layer.head_size, f"{name}_conv"
        y = layer.linear(x, name, heads * size)
        if layer.window:
            return split_heads(self.convolved(y, conv, layer, visit), size)
        # Copy `i` of the channels has a single tap, which gives their scaled values of `i` tokens ago.
        delays = layer.derived("delays", lambda: np.eye(lags)[::-1].repeat(y.width, axis=1) / (2 * lags + 1) ** 0.5)
        state = layer.state(visit.name + conv, lags - 1, lags * y.width)
        delayed = ops.reshape(ssm_conv(ops.concat([y] * lags, axis=1), delays, state), -1, lags, heads, size)
        fixed = layer.derived(f"{conv}.weight", lambda: self._taps(conv, y.width, layer)[::-1].reshape(lags, heads, -1))
        own = ops.transpose(split_heads(layer.linear(x, f"{conv}_proj", heads * lags), lags))
        terms = delayed * (own[..., None] + fixed)
        return reduce(ops.add, (terms[:, lag] for lag in range(lags)))

    def _taps(self, name: str, channels: int, layer: Layer) -> np.ndarray:
        """Return a convolution's `[kernel size, channels]` taps, with the residual connection in the last."""
        taps = layer.values(f"{name}.weight", channels, self.kernel_size).T
        return np.vstack([taps[:-1], taps[-1] + 1])


def _clipped(x: Tensor, limit: float) -> Tensor:
    """Scale down each row that is longer than `limit`."""
    return ops.scale(ops.l2_norm(x, epsilon=limit), limit)


MODEL = Inkling2
