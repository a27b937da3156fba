"""Qwen3-Next and Qwen3-Coder-Next."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.qwen35moe import Qwen35Moe
from gpullm.models.layers import Layer, join_heads, split_heads


class Qwen3Next(Qwen35Moe):
    """The forerunner of Qwen 3.5's MoE models. Its Gated DeltaNets keep their projections in order of key head."""

    has_mrope = False

    def prepare(self) -> None:
        super().prepare()
        self.groups_value_heads = not self.settings.flag("ssm.v_head_reordered", False)

    def delta_projections(self, x: Tensor, layer: Layer, heads: int, kv_heads: int, size: int) -> list[Tensor]:
        def by_key_head(name: str, *sizes: int) -> list[Tensor]:
            """Apply a matrix that has outputs of these sizes for each key head in turn, and join each kind."""
            y = split_heads(layer.linear(x, name, kv_heads * sum(sizes)), sum(sizes))
            return [join_heads(y[..., sum(sizes[:at]) : sum(sizes[: at + 1])]) for at in range(len(sizes))]

        group = heads // kv_heads
        if layer.has("ssm_in"):  # in the first files
            *parts, gate = by_key_head("ssm_in", size, size, group * size, group * size)
            qkv = ops.concat(parts, axis=1)
        else:
            qkv, gate = (
                layer.linear(x, "attn_qkv", (2 * kv_heads + heads) * size),
                layer.linear(x, "attn_gate", heads * size),
            )
        return [qkv, gate, *by_key_head("ssm_ba", group, group)]


MODEL = Qwen3Next
