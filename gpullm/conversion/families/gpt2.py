"""The converter for GPT-2."""

from gpullm.conversion.family import Family, Keys


class Gpt2(Family):
    """The converter for a model whose Conv1D weights are stored transposed."""

    architecture = "gpt2"
    model_types = {"gpt2": {"tie_word_embeddings": True}}
    fixed = {
        "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    }
    aliases = {
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
    }
    renames = {r"^(?=h\.|w[tp]e\.|ln_f\.)": "transformer."}
    transposed = r"\.c_(attn|proj|fc)\.weight$"
    redundant = r"\.attn\.(masked_)?bias$"  # the causal mask

    @property
    def intermediate_size(self) -> int:
        return self.config.integer("n_inner", 4 * self.config.integer("hidden_size"))

    def settings(self) -> Keys:
        return self.sizes() | {"attention.layer_norm_epsilon": self.config.positive("layer_norm_epsilon")}
