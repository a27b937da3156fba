"""The converter for T5 and Flan-T5."""

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import UnsupportedError


class T5(Family):
    """The converter for the whole encoder-decoder model."""

    architecture = "t5"
    model_types = {"t5": {"max_position_embeddings": 512, "tie_word_embeddings": True}}
    fixed = {"feed_forward_proj": ["relu", "gated-gelu"], "relative_attention_max_distance": [128]}
    aliases = {
        "num_layers": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "d_model": "hidden_size",
        "d_ff": "intermediate_size",
        "num_heads": "num_attention_heads",
        "d_kv": "head_dim",
    }
    takes_embedding_lora = False  # the encoder and the decoder each have a module of their own
    redundant = r"coder\.embed_tokens\.|EncDecAttention\.relative_attention_bias"  # copies of `shared`, and never read

    def settings(self) -> Keys:
        if self.saved_class not in ("", "T5ForConditionalGeneration", "T5WithLMHeadModel"):
            raise UnsupportedError(f"cannot convert a {self.saved_class}; only T5ForConditionalGeneration")
        integer, epsilon = self.config.integer, self.config.positive("layer_norm_epsilon")
        return self.sizes() | {
            "attention.key_length": integer("d_kv"),
            "attention.layer_norm_epsilon": epsilon,
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.relative_buckets_count": integer("relative_attention_num_buckets"),
            "decoder_block_count": integer("num_decoder_layers", self.layers),
            "decoder_start_token_id": integer("decoder_start_token_id", 0, minimum=0),
        }

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        """Fold the original T5's output scale into the decoder's last norm, since GGUF has no key for it."""
        super().finish(tensors)
        if self.config.flag("scale_decoder_outputs", self.config.flag("tie_word_embeddings", True)):
            scale, name = self.config.integer("hidden_size") ** -0.5, "dec.output_norm.weight"
            tensors[name] = tensors[name].mapped(lambda weight: weight * scale)
