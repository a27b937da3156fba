"""The converter for the text model of Llama 4."""

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import UnsupportedError
from gpullm.models.architectures.llama4 import EXPERTS_WITHOUT_QK_NORM

_DEFAULTS = {
    **{"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e5, "use_qk_norm": True},
    **{"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1},
    **{"attention_chunk_size": 8192, "attn_temperature_tuning": True, "attn_scale": 0.1, "floor_scale": 8192},
}


class Llama4(Family):
    """The converter for Scout and Maverick. Their checkpoints pair adjacent values for RoPE already."""

    architecture = "llama4"
    model_types = {"llama4": _DEFAULTS, "llama4_text": _DEFAULTS}
    fixed = {**Family.fixed, "no_rope_layer_interval": [4]}
    rope_scalings = ("default", "linear", "llama3")
    transposed = r"\.experts\.\w+_proj$"

    @property
    def intermediate_size(self) -> int:
        return self.config.integer("intermediate_size_mlp")

    def settings(self) -> Keys:
        config, step = self.config, self.config.integer("interleave_moe_layer_step")
        has_rope = [(index + 1) % 4 > 0 for index in range(self.layers)]
        implied = {  # by llama.cpp, which reads no keys for them
            "no_rope_layers": has_rope,
            "layer_types": ["chunked_attention" if flag else "full_attention" for flag in has_rope],
            "moe_layers": list(range(step - 1, self.layers, step)),
            "use_qk_norm": config.integer("num_local_experts") != EXPERTS_WITHOUT_QK_NORM,
        }
        given = {**config, "no_rope_layers": config.get("no_rope_layers") or has_rope}  # an empty list is the default
        for key, value in implied.items():
            if given.get(key, value) != value:
                raise UnsupportedError(f"cannot convert a llama4 whose {key} is {given[key]!r}, and not {value!r}")
        return super().settings() | {
            **self.experts(),
            "vocab_size": config.integer("vocab_size"),
            "rope.dimension_count": self.head_size,
            "attention.rope_pattern": has_rope,
            "attention.sliding_window": config.integer("attention_chunk_size"),
            "attention.temperature_scale": config.real("attn_scale") * bool(config["attn_temperature_tuning"]),
            "attention.temperature_length": config.integer("floor_scale"),
            "interleave_moe_layer_step": step,
            "expert_feed_forward_length": config.integer("intermediate_size"),
        }

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        super().finish(tensors)
        if self.rope.scaling == "llama3":
            tensors["rope_freqs.weight"] = LazyTensor.vector(self.rope.llama3_divisors(self.head_size))
