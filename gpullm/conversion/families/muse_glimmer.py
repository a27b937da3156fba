"""The converter for Muse Glimmer's text model."""

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.rope import interleaved
from gpullm.errors import UnsupportedError

_DEFAULTS = {
    **{"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": 2048},
    **{"final_logit_softcapping": 20.0, "qk_scale_factor": 3.87, "output_multiplier": 26**-0.5},
}


class MuseGlimmer(Family):
    """The converter for a model whose QK-norm has no weights. It makes some, which carry the queries' scale."""

    architecture = "muse-glimmer"
    model_types = dict.fromkeys(("muse_glimmer", "muse_glimmer_text"), _DEFAULTS)
    fixed = {"hidden_activation": ["silu"], "post_norm_eps": [1e-8], "attention_bias": [False]}
    takes_embedding_lora = False  # its module includes a norm
    own_names = {
        "self_attn.gate_proj": "attn_gate",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def settings(self) -> Keys:
        usual = [(self.layers - 1 - index) % 4 > 0 for index in range(self.layers)]
        sliding = self.layers_of_type("sliding_attention", 4) if "layer_types" in self.config else usual
        if list(map(bool, self.config.get("layer_rope_theta", usual))) != sliding:
            raise UnsupportedError("cannot convert a layer_rope_theta that gives RoPE to other than the sliding layers")
        return super().settings() | {
            "attention.sliding_window": self.config.integer("sliding_window"),
            "attention.sliding_window_pattern": sliding,
            "final_logit_softcapping": self.config.positive("final_logit_softcapping"),
            "logit_scale": self.config.positive("output_multiplier"),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name.endswith("norm.weight") and name != "output_norm.weight":
            return {name: tensor.mapped(lambda weight: weight + 1)}
        if name not in ("attn_q.weight", "attn_k.weight"):
            return {name: tensor}
        scale = self.config.real("qk_scale_factor") if name == "attn_q.weight" else 1
        norm = LazyTensor.vector(np.full(self.head_size, scale))
        return {name: interleaved(tensor, self.head_size), name.replace(".", "_norm."): norm}
