"""The recurrent models with no attention."""

from dataclasses import dataclass

from bench.shapes import Mamba, biased
from tests.models.rows import (
    Row,
    WithLayerNorms,
    headless,
)


@dataclass(frozen=True)
class Rwkv6(WithLayerNorms):
    architecture = "rwkv6"

    state_size: int = 64
    is_fused: bool = True

    def gain(self, name):
        """Damp the recurrent state's output, as `Shape` does for state-space layers."""
        return 0.4 if "time_mix_output" in name else super().gain(name)

    def keys(self):
        return super().keys() | {"wkv.head_size": self.state_size, "time_mix_extra_dim": 32, "time_decay_extra_dim": 64}

    def ends(self):
        return biased(self.vectors("token_embd_norm", "output_norm"))

    def block(self, index):
        width, products = self.width, ("key", "value", "receptance", "gate", "output")
        apart = self.vectors(*(f"time_mix_lerp_{name}" for name in "wkvrg"))
        return {
            **biased(self.vectors("attn_norm", "attn_norm_2", "time_mix_ln")),
            **self.vectors("time_mix_lerp_x", "time_mix_decay", "channel_mix_lerp_k", "channel_mix_lerp_r"),
            **({"time_mix_lerp_fused": (5, 1, 1, width)} if self.is_fused else apart),
            **{f"time_mix_{name}": (width, width) for name in products},
            "time_mix_first": (width // self.state_size, self.state_size),
            "time_mix_w1": (5 * 32, width),
            "time_mix_w2": (5, width, 32),
            "time_mix_decay_w1": (64, width),
            "time_mix_decay_w2": (width, 64),
            "channel_mix_key": (self.feed_forward, width),
            "channel_mix_value": (width, self.feed_forward),
            "channel_mix_receptance": (width, width),
        }


ROWS = {
    "mamba": Row(headless(Mamba, feed_forward=0)),
    "falcon-mamba": Row(headless(Mamba, feed_forward=0), {"ssm.dt_b_c_rms": True}),
    "rwkv6": Row(headless(Rwkv6, state_size=32), {"rescale_every_n_layers": 1}),
    "rwkv6-unfused": Row(headless(Rwkv6, 1, state_size=32, is_fused=False)),
}
