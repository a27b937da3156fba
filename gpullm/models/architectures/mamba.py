"""Mamba and Falcon Mamba."""

from gpullm.graph import Tensor, ops
from gpullm.graph.ops.recurrence import ssm_scan
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer


class Mamba(Decoder):
    """A gated, selective state-space model (SSM) after a short convolution, with no attention or feed-forward."""

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        channels = self.settings.integer("ssm.inner_size")
        inner, gate = layer.split_linear(layer.rms_norm(x, "attn_norm"), "ssm_in", channels, channels)
        inner = ops.silu(layer.convolve(inner, "ssm_conv1d"))
        return x + layer.linear(ops.swiglu(gate, self.state_space(inner, layer)), "ssm_out")

    def state_space(self, x: Tensor, layer: Layer) -> Tensor:
        """Run the selective scan. Each token chooses its time step, what it writes (`b`) and what it reads (`c`)."""
        rank, size = self.settings.integer("ssm.time_step_rank"), self.settings.integer("ssm.state_size")
        steps, b, c = layer.split_linear(x, "ssm_x", rank, size, size)
        if self.settings.flag("ssm.dt_b_c_rms", False):
            steps, b, c = (ops.rms_norm(part, epsilon=layer.epsilon) for part in (steps, b, c))
        steps = ops.softplus(layer.linear(steps, "ssm_dt", x.width))
        a = layer.table("ssm_a", x.width, size, transposed=True)
        return ssm_scan(x, steps, a, b, c, layer.state("memory", size, x.width)) + x * layer.table("ssm_d", x.width)


MODEL = Mamba
