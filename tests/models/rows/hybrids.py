"""Mamba-2, and the hybrids of attention with it or with short convolutions."""

from bench.shapes import Mamba2, NemotronH, Shape
from tests.models.rows import EXPERTS, Row, headless, narrow, sized

LATENT_SIZE = 64


def every_other_attends(shape):
    return {"attention.head_count_kv": [shape.kv_heads * (index % 2) for index in range(shape.layers)]}


class Lfm2(Shape):
    architecture = "lfm2"

    def keys(self):
        return super().keys() | every_other_attends(self) | {"shortconv.l_cache": 3}

    def ends(self):
        return self.vectors("token_embd_norm")

    def block(self, index):
        width = self.width
        convolution = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
        convolution = {f"shortconv.{name}": sizes for name, sizes in convolution.items()}
        mixer = self.attention() | self.head_norms(width // self.heads) if index % 2 else convolution
        return self.vectors("attn_norm", "ffn_norm") | mixer | self.feed_forward_of(index)

    def feed_forward_of(self, index):
        return self.ffn()


class Lfm2Moe(Lfm2):
    architecture = "lfm2moe"

    def keys(self):
        experts = {"expert_feed_forward_length": self.feed_forward, "expert_gating_func": 2}
        return super().keys() | experts | {"leading_dense_block_count": 1}

    def feed_forward_of(self, index):
        return self.ffn() | {"exp_probs_b.bias": (self.experts,)} if index else self.gated(self.feed_forward)


class NemotronHMoe(NemotronH):
    architecture = "nemotron_h_moe"

    def gain(self, name):
        """Keep the squares of the routed experts from swamping the other layers."""
        return 0.4 if "latent_up" in name else super().gain(name)

    def keys(self):
        sizes = dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), self.feed_forward)
        weights = {"expert_weights_norm": True, "expert_weights_scale": 2.5}
        return super().keys() | sizes | weights | {"moe_latent_size": LATENT_SIZE}

    def ffn(self):
        return {f"{name}_shexp": sizes for name, sizes in super().ffn().items()} | {
            "ffn_gate_inp": (self.experts, self.width),
            "exp_probs_b.bias": (self.experts,),
            "ffn_latent_down": (LATENT_SIZE, self.width),
            "ffn_up_exps": (self.experts, self.feed_forward, LATENT_SIZE),
            "ffn_down_exps": (self.experts, LATENT_SIZE, self.feed_forward),
            "ffn_latent_up": (self.width, LATENT_SIZE),
        }


class GraniteHybrid(Mamba2):
    architecture = "granitehybrid"

    def keys(self):
        scales = {"embedding_scale": 3.0, "residual_scale": 0.6, "logit_scale": 4.0, "attention.scale": 0.125}
        shared = {"expert_shared_feed_forward_length": self.feed_forward}
        return super().keys() | every_other_attends(self) | scales | shared | {"rope.scaling.finetuned": False}

    def block(self, index):
        mixer = self.attention() if index % 2 else self.state_space()
        return self.vectors("attn_norm", "ffn_norm") | mixer | self.ffn() | self.gated(self.feed_forward, "_shexp")


STATES = {"state_size": 16, "groups": 2}

ROWS = {
    "mamba2": Row(headless(Mamba2, feed_forward=0, **STATES)),
    "nemotron_h": Row(narrow(NemotronH, 4, pattern="M*-", **STATES)),
    "nemotron_h_moe": Row(narrow(NemotronHMoe, 3, pattern="M-*", **STATES, **EXPERTS)),
    "granitehybrid": Row(sized(GraniteHybrid, state_size=16, groups=1, tied=True, **EXPERTS)),
    "lfm2": Row(sized(Lfm2, 3, tied=True)),
    "lfm2moe": Row(sized(Lfm2Moe, tied=True, **EXPERTS)),
}
