"""The converter for Phi-3, 3.5 and 4."""

import math

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError


class Phi3(Family):
    """The converter for GGUF's `phi3`. LongRoPE's factors become two tensors."""

    architecture = "phi3"
    model_types = {"phi3": {"original_max_position_embeddings": 4096}}
    rope_scalings = ("default", "longrope", "su", "yarn")  # the last two are older names for the second

    def settings(self) -> Keys:
        config, original = self.config, self.rope.original_context
        keys = self.sizes() | {
            "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps"),
            "attention.sliding_window": config.integer("sliding_window", 0, minimum=0),
            "rope.freq_base": self.rope.base,
            "rope.dimension_count": self.rope.rotary_dim(self.head_size),
            "rope.scaling.original_context_length": original,
        }
        if 0 < keys["attention.sliding_window"] < keys["context_length"]:
            keys["attention.sliding_window_pattern"] = [True] * self.layers
        if self.rope.scaling != "default":
            stretch = max(1, self.rope.given.positive("factor", config.integer("max_position_embeddings") / original))
            implied = math.sqrt(1 + math.log(stretch, original))
            keys["rope.scaling.attn_factor"] = self.rope.given.positive("attention_factor", implied)
        return keys

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        super().finish(tensors)
        for length in ("long", "short") if self.rope.scaling != "default" else ():
            tensors[f"rope_factors_{length}.weight"] = factors = LazyTensor.vector(self.rope.given[f"{length}_factor"])
            if factors.outputs != (pairs := self.rope.rotary_dim(self.head_size) // 2):
                raise ModelError(f"{length}_factor has {factors.outputs} entries, for {pairs} pairs")
