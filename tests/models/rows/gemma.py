"""The Gemma models."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.shapes import Gemma2, Shape
from tests.models.rows import EXPERTS, HIDDEN_SIZE, WINDOW, Row, narrow, scaling


class Gemma3(Gemma2):
    architecture = "gemma3"

    def block(self, index):
        return super().block(index) | self.head_norms()


@dataclass(frozen=True)
class Gemma4(Shape):
    """The sizes of a Gemma 4.

    `head_size` and `kv_heads` are those of the sliding-window layers. The others have heads of twice the size.
    """

    architecture = "gemma4"

    period: int = 6
    sharing_layers: int = 0  # they have a feed-forward of twice the size
    layer_input: int = 0
    wide_key_heads: int = 0  # with a number of their own, those layers also use their keys as their values

    def gain(self, name):
        """Put the attention scale into the K norm, since the model applies none itself."""
        return self.head_size**-0.5 if "attn_k_norm" in name else super().gain(name)

    def keys(self):
        layers = range(self.layers)
        lengths = "attention.key_length", "attention.value_length", "rope.dimension_count"
        sizes = {key + kind: times * self.head_size for key in lengths for kind, times in (("", 2), ("_swa", 1))}
        return (super().keys() | sizes) | {
            "attention.head_count_kv": np.array([self._key_heads(at) for at in layers]),
            "attention.sliding_window_pattern": [self._is_local(at) for at in layers],
            "attention.shared_kv_layers": self.sharing_layers,
            "embedding_length_per_layer_input": self.layer_input,
            "feed_forward_length": np.array([self._feed_forward(at) for at in layers]),
            "expert_feed_forward_length": self.feed_forward if self.experts else None,
        }

    def ends(self):
        shapes = super().ends() | {"rope_freqs": (self.head_size,)}
        if inputs := self.layers * self.layer_input:
            shapes |= {"per_layer_token_embd": (self.vocabulary, inputs), "per_layer_model_proj": (inputs, self.width)}
            shapes["per_layer_proj_norm"] = (self.layer_input,)
        return shapes

    def block(self, index):
        size = self.head_size * (1 if self._is_local(index) else 2)
        shapes = self.attention(size, self._key_heads(index)) | self.head_norms(size)
        if self.wide_key_heads and not self._is_local(index):
            del shapes["attn_v"]
        shapes |= self.vectors("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        shapes |= self.gated(self._feed_forward(index)) | {"layer_output_scale": (1,)}
        if self.experts:
            shapes |= self.vectors("ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2") | {
                "ffn_gate_inp": (self.experts, self.width),
                "ffn_gate_up_exps": (self.experts, 2 * self.feed_forward, self.width),
                "ffn_down_exps": (self.experts, self.width, self.feed_forward),
                "ffn_down_exps.scale": (self.experts,),
            }
        if self.layer_input:
            shapes |= {"inp_gate": (self.layer_input, self.width), "proj": (self.width, self.layer_input)}
            shapes |= self.vectors("post_norm")
        return shapes

    def _is_local(self, index):
        return (index + 1) % self.period > 0

    def _key_heads(self, index):
        return self.kv_heads if self._is_local(index) else self.wide_key_heads or self.kv_heads

    def _feed_forward(self, index):
        return self.feed_forward * (1 if index < self.layers - self.sharing_layers else 2)


class Gemma4Assistant(Gemma4):
    architecture = "gemma4-assistant"

    def keys(self):
        return super().keys() | {
            "nextn_predict_layers": self.layers,
            "attention.shared_kv_layers": self.layers,
            "embedding_length_out": HIDDEN_SIZE,
        }

    def ends(self):
        projections = {"nextn.pre_projection": (self.width, 2 * HIDDEN_SIZE)}
        return super().ends() | projections | {"nextn.post_projection": (HIDDEN_SIZE, self.width)}

    def block(self, index):
        return {name: x for name, x in super().block(index).items() if not name.startswith(("attn_k", "attn_v"))}


_gemma = partial(narrow, tied=True, window=WINDOW)
_GEMMA4 = {"rope.freq_base": 1e6, "rope.freq_base_swa": 300.0, "final_logit_softcapping": 3.0}

ROWS = {
    "gemma2": Row(_gemma(Gemma2), {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": Row(_gemma(Gemma3, 6), {"rope.freq_base": 1e6, **scaling("linear", factor=8.0)}),
    "gemma4": Row(_gemma(Gemma4, 4, period=2, sharing_layers=2, layer_input=32), _GEMMA4),
    "gemma4-experts": Row(_gemma(Gemma4, heads=4, kv_heads=4, period=2, wide_key_heads=2, **EXPERTS), _GEMMA4),
}

# The largest Gemmas scale their scores in a way of their own, and are known by their number of layers.
DEEP_ROWS = {
    "gemma2-27b": Row(_gemma(Gemma2, 46, feed_forward=16, heads=1, head_size=8)),
    "gemma3-27b": Row(_gemma(Gemma3, 62, feed_forward=16, heads=1, head_size=8)),
}
