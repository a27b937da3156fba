"""Qwen 3.5's text model."""

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.recurrence import Recurrence, gated_delta_net
from gpullm.graph.ops.sparse import Selection
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.mtp import MtpHead
from gpullm.models.scope import Scope


class Qwen35(Decoder):
    """A hybrid decoder: most layers are recurrent Gated DeltaNets, and every fourth has gated attention."""

    has_mrope = True
    mtp = MtpHead
    groups_value_heads = False  # whether a key head's value heads are adjacent; otherwise they cycle over the key heads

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

    def attention(self, x: Tensor, layer: Layer, selection: Selection | None = None) -> Tensor:
        """Apply attention with QK-norm and a sigmoid output gate, and then its output projection."""
        q_and_gate, k, v = layer.qkv(x, queries=2)
        q, gate = q_and_gate[..., : layer.head_size], q_and_gate[..., layer.head_size :]
        q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        attended = layer.attend(q, k, v, rope=self.rope(layer), selection=selection)
        return layer.linear(attended * join_heads(ops.sigmoid(gate)), "attn_output")

    def delta_net(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply a Gated DeltaNet."""
        size, kv_heads, heads = (
            self.settings.integer(f"ssm.{key}") for key in ("state_size", "group_count", "time_step_rank")
        )
        if heads % kv_heads:
            raise ModelError(f"{self.settings.name('ssm.group_count')} is {kv_heads}, which does not divide {heads}")
        qkv, gate, rate, step = self.delta_projections(x, layer, heads, kv_heads, size)
        decay = ops.softplus(step + layer.table("ssm_dt.bias", heads)) * layer.table("ssm_a", heads)

        qkv, memory = layer.convolve(qkv, "ssm_conv1d"), layer.state("memory", heads, size, size)
        group = heads // kv_heads if self.groups_value_heads else 1
        y = delta_rule(qkv, decay, ops.sigmoid(rate), memory, layer.epsilon, group)
        return layer.linear(self.delta_gate(gate, join_heads(layer.rms_norm(y, "ssm_norm"))), "ssm_out")

    def delta_projections(self, x: Tensor, layer: Layer, heads: int, kv_heads: int, size: int) -> list[Tensor]:
        """Return a Gated DeltaNet's Q, K and V as one tensor, its output gate, and each head's rate and step."""
        channels = {"attn_qkv": (2 * kv_heads + heads) * size, "attn_gate": heads * size}
        scalars = {"ssm_beta": heads, "ssm_alpha": heads}
        return layer.linears(x, "attn_qkv_gate", channels) + layer.linears(x, "ssm_beta_alpha", scalars)

    def delta_gate(self, gate: Tensor, y: Tensor) -> Tensor:
        """Apply a Gated DeltaNet's output gate."""
        return ops.swiglu(gate, y)

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the SwiGLU feed-forward."""
        return layer.gated_ffn(x, ops.swiglu)

    def vectors(self, x: Tensor, top: Scope) -> Tensor:
        """Apply an embedder's output projection, if it has one."""
        return top.head(x, "cls.output") or x


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memory: Recurrence, epsilon: float, group: int = 1) -> Tensor:
    """Split the convolved channels into heads, apply SiLU and Q's and K's L2 norms, and run the gated delta rule."""
    _, heads, size, _ = memory.states.shape
    qkv, kv_heads = split_heads(qkv, size), (qkv.width // size - heads) // 2
    q, k = (_l2_normalize(ops.silu(qkv[:, first : first + kv_heads]), epsilon) for first in (0, kv_heads))
    return gated_delta_net(q, k, ops.silu(qkv[:, 2 * kv_heads :]), decay, rate, memory, group)


def _l2_normalize(x: Tensor, epsilon: float) -> Tensor:
    """Divide each row by `sqrt(sum(row ** 2) + epsilon)`, which differs from `l2_norm` for rows of small norm."""
    return ops.scale(ops.rms_norm(x, epsilon=epsilon / x.width), x.width**-0.5)


MODEL = Qwen35
