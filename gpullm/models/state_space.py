"""The Mamba-2 layer, and how a hybrid's file tells its recurrent layers from those with attention."""

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.recurrence import ssd_scan
from gpullm.models.layers import Layer, join_heads, split_heads


def has_attention(layer: Layer) -> bool:
    """Return whether a hybrid's layer has attention. The others have no KV heads."""
    return layer.settings.integer("attention.head_count_kv", minimum=0, at=layer.index) > 0


def mamba2(x: Tensor, layer: Layer) -> Tensor:
    """Apply Mamba-2: a short convolution, a selective scan with one decay for each head, and a gated RMS norm.

    The heads of a group share what a token writes (`b`) and reads (`c`), and are normalized together.
    """
    settings = layer.settings
    channels, size, heads, groups = (
        settings.integer(f"ssm.{key}") for key in ("inner_size", "state_size", "time_step_rank", "group_count")
    )
    for key, count, total in (("time_step_rank", heads, channels), ("group_count", groups, heads)):
        if total % count:
            raise ModelError(f"{settings.name(f'ssm.{key}')} is {count}, which does not divide {total}")
    gate, xbc, steps = layer.split_linear(x, "ssm_in", channels, channels + 2 * groups * size, heads)
    xbc = ops.silu(layer.convolve(xbc, "ssm_conv1d"))
    steps = ops.softplus(steps + layer.table("ssm_dt.bias", heads))
    a, d = layer.table("ssm_a", heads), layer.table("ssm_d", heads)
    y = ssd_scan(xbc, steps, a, d, layer.state("memory", heads, size, channels // heads))
    y = split_heads(ops.swiglu(gate, join_heads(y)), channels // groups)
    y = ops.rms_norm(y, epsilon=layer.epsilon) * layer.table("ssm_norm.weight", groups, y.width)
    return layer.linear(join_heads(y), "ssm_out")
