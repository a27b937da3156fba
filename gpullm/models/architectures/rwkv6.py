"""RWKV 6, also called Finch."""

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, constant, ops
from gpullm.graph.ops.recurrence import rwkv_wkv6, ssm_conv
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.scope import Scope

_HEAD_EPSILON = 64e-5
_LERPS = "wkvrg"  # in the order of their tensors: the decay, the key, the value, the receptance and the gate


class Rwkv6(Decoder):
    """A recurrent decoder whose blocks do time mixing, with a decaying state, and then channel mixing.

    Both begin with a token shift, which interpolates each token with the one before.
    """

    def embed(self, front: Scope) -> Tensor:
        return front.layer_norm(super().embed(front), "token_embd_norm")

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        x = x + self.time_mix(layer.layer_norm(x, "attn_norm"), layer)
        x = x + self.channel_mix(layer.layer_norm(x, "attn_norm_2"), layer)
        # The converter has shrunk the later layers' outputs to match, so that float16 can hold the residual stream.
        period = self.settings.integer("rescale_every_n_layers", 0, minimum=0)
        return ops.scale(x, 0.5) if period and not (layer.index + 1) % period else x

    def time_mix(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply time mixing: the WKV recurrence, a norm per head, a gate and the output projection."""
        heads, remainder = divmod(self.hidden_size, size := self.settings.integer("wkv.head_size"))
        if remainder:
            raise ModelError(
                f"{self.settings.name('wkv.head_size')} is {size}, which does not divide {self.hidden_size}"
            )
        w, k, v, r, g = self.lerps(x, layer)
        w = ops.tanh(layer.linear(w, "time_mix_decay_w1", self.settings.integer("time_decay_extra_dim")))
        w = layer.linear(w, "time_mix_decay_w2") + layer.table("time_mix_decay.weight", self.hidden_size)
        projected = layer.linear(r, "time_mix_receptance"), layer.linear(k, "time_mix_key")
        r, k, v, w = (split_heads(y, size) for y in (*projected, layer.linear(v, "time_mix_value"), w))
        bonus, state = layer.table("time_mix_first.weight", heads, size), layer.state("memory", heads, size, size)
        y = ops.norm(rwkv_wkv6(r, k, v, bonus, ops.exp(-ops.exp(w)), state), epsilon=_HEAD_EPSILON)
        y = ops.swiglu(layer.linear(g, "time_mix_gate"), layer.affine(join_heads(y), "time_mix_ln"))
        return layer.linear(y, "time_mix_output")

    def lerps(self, x: Tensor, layer: Layer) -> list[Tensor]:
        """Return the inputs of time mixing, in the order of `_LERPS`.

        Each interpolates towards the previous token by an amount that depends on both, through a low-rank projection.
        """
        shift, count, rank = _token_shift(x, layer, "time"), len(_LERPS), self.settings.integer("time_mix_extra_dim")
        mixed = x + shift * layer.table("time_mix_lerp_x.weight", self.hidden_size)
        lerps = []
        for at, narrow in enumerate(layer.split_linear(mixed, "time_mix_w1", *[rank] * count)):
            if layer.has("time_mix_lerp_fused"):
                usual = layer.table("time_mix_lerp_fused.weight", count, self.hidden_size, index=at)
            else:
                usual = layer.table(f"time_mix_lerp_{_LERPS[at]}.weight", self.hidden_size)
            widening = layer.table("time_mix_w2.weight", count, self.hidden_size, rank, index=at)
            lerps.append(x + shift * (ops.mul_mat(widening, ops.tanh(narrow)) + usual))
        return lerps

    def channel_mix(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply channel mixing: a squared-ReLU feed-forward with a sigmoid gate."""
        shift = _token_shift(x, layer, "channel")
        k, r = (x + shift * layer.table(f"channel_mix_lerp_{name}.weight", self.hidden_size) for name in "kr")
        k = ops.sqr(ops.relu(layer.linear(k, "channel_mix_key", layer.feed_forward)))
        return ops.sigmoid(layer.linear(r, "channel_mix_receptance")) * layer.linear(k, "channel_mix_value")

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        return top.layer_norm(x, "output_norm")


def _token_shift(x: Tensor, layer: Layer, name: str) -> Tensor:
    """Return the previous token's `x` minus this token's, computed as a convolution with two taps."""
    taps = constant(np.array([[1], [-1]], np.float32).repeat(x.width, axis=1))
    return ssm_conv(x, taps, layer.state(f"{name}_shift", 1, x.width))


MODEL = Rwkv6
