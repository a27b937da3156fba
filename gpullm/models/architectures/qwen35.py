"""Qwen 3.5's text model."""

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.recurrence import Recurrence, gated_delta_net
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.mtp import MtpHead
from gpullm.models.scope import Scope


class Qwen35(Decoder):
    """A hybrid decoder: most layers are recurrent Gated DeltaNets, and every fourth has gated attention."""

    has_mrope = True
    mtp = MtpHead

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        mix = self.delta_net if self.is_recurrent(layer) else self.attention
        x = x + mix(layer.rms_norm(x, "attn_norm"), layer)
        return x + self.feed_forward(layer.rms_norm(x, "post_attention_norm"), layer)

    def is_recurrent(self, layer: Layer) -> bool:
        """Return whether a layer is a Gated DeltaNet rather than attention."""
        if layer.index >= self.layers:  # the MTP head's
            return False
        if flags := self.settings.flags("attention.recurrent_layers"):
            return flags[layer.index]
        return (layer.index + 1) % self.settings.integer("full_attention_interval", 4) > 0

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply attention with QK-norm and a sigmoid output gate, and then its output projection."""
        q_and_gate, k, v = layer.qkv(x, queries=2)
        q, gate = q_and_gate[..., : layer.head_size], q_and_gate[..., layer.head_size :]
        q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        attended = layer.attend(q, k, v, rope=self.rope(layer))
        return layer.linear(attended * join_heads(ops.sigmoid(gate)), "attn_output")

    def delta_net(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply a Gated DeltaNet. The converter has ordered the value heads so that they cycle over the key heads."""
        size, kv_heads, heads = (
            self.settings.integer(f"ssm.{key}") for key in ("state_size", "group_count", "time_step_rank")
        )
        if heads % kv_heads:
            raise ModelError(f"{self.settings.name('ssm.group_count')} is {kv_heads}, which does not divide {heads}")
        keys, values = kv_heads * size, heads * size
        qkv, gate = layer.linears(x, "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
        rate, step = layer.linears(x, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        decay = ops.softplus(step + layer.table("ssm_dt.bias", heads)) * layer.table("ssm_a", heads)

        qkv = layer.convolve(qkv, "ssm_conv1d")
        y = delta_rule(qkv, decay, ops.sigmoid(rate), layer.state("memory", heads, size, size), layer.epsilon)
        return layer.linear(ops.swiglu(gate, join_heads(layer.rms_norm(y, "ssm_norm"))), "ssm_out")

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the SwiGLU feed-forward."""
        return layer.gated_ffn(x, ops.swiglu)

    def vectors(self, x: Tensor, top: Scope) -> Tensor:
        """Apply an embedder's output projection, if it has one."""
        return top.head(x, "cls.output") or x


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memory: Recurrence, epsilon: float) -> Tensor:
    """Split the convolved channels into heads, apply SiLU and Q's and K's L2 norms, and run the gated delta rule."""
    _, heads, size, _ = memory.states.shape
    qkv, kv_heads = split_heads(qkv, size), (qkv.width // size - heads) // 2
    q, k = (_l2_normalize(ops.silu(qkv[:, first : first + kv_heads]), epsilon) for first in (0, kv_heads))
    return gated_delta_net(q, k, ops.silu(qkv[:, 2 * kv_heads :]), decay, rate, memory)


def _l2_normalize(x: Tensor, epsilon: float) -> Tensor:
    """Divide each row by `sqrt(sum(row ** 2) + epsilon)`, which differs from `l2_norm` for rows of small norm."""
    return ops.scale(ops.rms_norm(x, epsilon=epsilon / x.width), x.width**-0.5)


MODEL = Qwen35
