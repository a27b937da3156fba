"""The converter for OLMo 2 and OLMo 3."""

from gpullm.conversion.family import Family, Keys


class Olmo2(Family):
    """The converter for GGUF's `olmo2`, which is also OLMo 3 when it has sliding windows."""

    architecture = "olmo2"
    model_types = {"olmo2": {}, "olmo3": {"rope_theta": 5e5, "sliding_window": 4096}}

    def settings(self) -> Keys:
        if self.config["model_type"] == "olmo2":
            return super().settings()
        return super().settings() | {
            "attention.sliding_window": self.optional("sliding_window"),
            "attention.sliding_window_pattern": self.layers_of_type("sliding_attention", 4),
            "rope.freq_base_swa": self.rope.sliding.positive("rope_theta", self.rope.base),
        }
