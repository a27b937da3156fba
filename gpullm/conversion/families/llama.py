"""Converters for Llama, Mistral and Mixtral, and for the language models of Mistral 3, Idefics3 and SmolVLM."""

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.rope import interleaved

_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096}


class Llama(Family):
    """The converter for GGUF's `llama`. It permutes the Q and K rows for interleaved RoPE."""

    architecture = "llama"
    model_types = {
        "llama": {"max_position_embeddings": 2048},
        "mistral": _MISTRAL,
        "ministral": _MISTRAL,
        "mixtral": {"num_key_value_heads": 8, "rope_theta": 1e6},
    }
    rope_scalings = (*Family.rope_scalings, "llama3")

    def settings(self) -> Keys:
        sliding = self.layers_of_type("sliding_attention", 1)
        return super().settings() | {
            "vocab_size": self.config.integer("vocab_size"),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.sliding_window": self.optional("sliding_window"),
            "attention.sliding_window_pattern": sliding if "layer_types" in self.config else None,
            "rope.dimension_count": self.head_size,
            **(self.experts() if self.config["model_type"] == "mixtral" else {}),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name.startswith(("attn_q.", "attn_k.")):
            tensor = interleaved(tensor, self.head_size)
        return super().adapt(name, tensor)

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        super().finish(tensors)
        if self.rope.scaling == "llama3":
            tensors["rope_freqs.weight"] = LazyTensor.vector(self.rope.llama3_divisors(self.head_size))


class Idefics3(Llama):
    """The converter for the Llama inside Idefics3 and SmolVLM."""

    model_types = {"idefics3": {}, "smolvlm": {}}
    wraps = {
        "llama": {  # their files leave out what equals these
            **{"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32},
            **{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
        }
    }
    renames = {r"text_model\.": ""}


class Mistral3(Llama):
    """The converter for Mistral 3 and Ministral 3, which scales attention by position."""

    architecture = "mistral3"
    model_types = {"mistral3": {}, "ministral3": {"num_key_value_heads": 8, "head_dim": 128}}
    wraps = {"mistral": _MISTRAL}

    def settings(self) -> Keys:
        if self.config["model_type"] != "ministral3":
            return super().settings()
        rope = self.rope.given
        return super().settings() | {
            "attention.temperature_scale": rope.real("llama_4_scaling_beta"),
            "rope.scaling.original_context_length": self.rope.original_context,
            "rope.scaling.yarn_log_multiplier": rope.real("mscale_all_dim", 0) if rope.get("mscale") else None,
        }
