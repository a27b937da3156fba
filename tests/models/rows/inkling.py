"""The Inkling models. Their limits, reach and floor are so low that a short prompt passes them all."""

import re

from bench.shapes import Shape
from tests.models.rows import EXPERTS, WINDOW, Row, sized

RANK, EXTENT, PADDING = 5, 11, 18
_DAMPED = r"_ctrl_(gain|forget)|ffn_(gate_up|down)|conv_proj|rel_bias|attn_(q|gate)\."


class Inkling2(Shape):
    architecture = "inkling2"
    group_size = 2

    def keys(self):
        return super().keys() | {
            **{"vocab_size": self.vocabulary + PADDING, "vocab_size_unpadded": self.vocabulary},
            **{"attn_res.block_size": self.group_size, "shortconv.l_cache": 4, "final_logit_softcapping": 5.0},
            **{"attention.relative_length": RANK, "attention.relative_extent": EXTENT, "attention.relative_clip": 2.0},
            **{"attention.qk_clip": 2.0, "attention.log_scale_floor": 6, "attention.log_scale_alpha": 0.3},
            **{"activation.situ_beta": 0.3, "activation.situ_linear_beta": 0.7, "expert_weights_scale": 2.0},
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window_pattern": [index != 1 for index in range(self.layers)],
            "expert_feed_forward_length": self.feed_forward,
        }

    def tensors(self):
        padded = self.vocabulary + PADDING, self.width
        return super().tensors() | {"token_embd.weight": padded, "output.weight": padded}

    def gain(self, name):
        """Let queries prefer some streams, and damp what magnifies rounding, as every layer normalizes its output."""
        if re.search("attn_res_query|msg_query", name):
            return 3.0
        return 0.3 if re.search(_DAMPED, name) else super().gain(name)

    def ends(self):
        return self.vectors("token_embd_norm", "output_norm", "output_res_query")

    def block(self, index):
        width, size, is_full = self.width, self.width // self.heads, index == 1
        tensors = self.attention() | self.vectors("ffn_norm", "ffn_res_query")
        tensors |= {
            **{"attn_gate": (width, width), "attn_sink_proj": (self.heads, width), "attn_q_clip": (self.heads, size)},
            **{"attn_rel": (self.heads * RANK, width), "attn_rel_clip": (self.heads, RANK)},
            "attn_rel_bias": (EXTENT if is_full else self.window, RANK),
            **dict.fromkeys(("attn_k_conv", "attn_v_conv"), (self.kv_heads * size, 4)),
            **dict.fromkeys(("attn_post_conv", "ffn_post_conv"), (width, 4)),
            **{"ffn_gate_inp": (self.experts, width), "exp_probs_b.bias": (self.experts,)},
            "ffn_gate_up_exps": (self.experts, 2 * self.feed_forward, width),
            "ffn_down_exps": (self.experts, width, self.feed_forward),
        }
        tensors |= {"attn_res_query": (3 if is_full else 1, width)} if index else {}
        if not is_full:
            return tensors | self.vectors("attn_norm")
        own_taps = dict.fromkeys(("attn_k_conv_proj", "attn_v_conv_proj"), (4 * self.kv_heads, width))
        return tensors | own_taps | self.vectors(*(f"attn_{target}_inp_norm" for target in "qkv"))


class Inkling2Loop(Inkling2):
    architecture = "inkling2_loop"
    group_size = 1

    def keys(self):
        return super().keys() | {"loop.start": 1, "loop.end": 3, "loop.count": 2, "loop.gate_rank": 16}

    def block(self, index):
        gates = {"down": (16, 2 * self.width), "gain": (self.width, 16), "forget": (self.width, 16)}
        looped = {f"loop_{target}_ctrl_{gate}": gates[gate] for target in ("q", "k", "v", "ffn") for gate in gates}
        return super().block(index) | (looped | {"loop_msg_query": (4, self.width)} if index else {})


ROWS = {
    "inkling2": Row(sized(Inkling2, 2, window=WINDOW, **EXPERTS)),
    "inkling2_loop": Row(sized(Inkling2Loop, 3, window=WINDOW, **EXPERTS)),
}
