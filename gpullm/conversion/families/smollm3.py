"""The converter for SmolLM3."""

from gpullm.conversion.families.llama import Llama
from gpullm.conversion.family import Keys


class SmolLm3(Llama):
    """The converter for a Llama with NoPE layers."""

    architecture = "smollm3"
    model_types = {"smollm3": {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}}
    fixed = {**Llama.fixed, "use_sliding_window": [False]}

    def settings(self) -> Keys:
        period = self.config.integer("no_rope_layer_interval", 4)
        # Despite its name, this list has a one for each layer that has RoPE.
        has_rope = self.config.get("no_rope_layers", [(index + 1) % period for index in range(self.layers)])
        return super().settings() | {
            **dict.fromkeys(("attention.sliding_window", "attention.sliding_window_pattern")),
            "attention.rope_pattern": [bool(has_rope[index]) for index in range(self.layers)],
        }
