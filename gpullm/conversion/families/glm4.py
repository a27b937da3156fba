"""The converter for GLM-4-0414 and GLM-Z1."""

from gpullm.conversion.family import Family, Keys


class Glm4(Family):
    """The converter for the dense GLM-4. Its checkpoints pair adjacent values for RoPE already."""

    architecture = "glm4"
    model_types = {"glm4": {"num_key_value_heads": 2, "head_dim": 128, "partial_rotary_factor": 0.5}}

    def settings(self) -> Keys:
        return super().settings() | {"rope.dimension_count": self.rope.rotary_dim(self.head_size)}
