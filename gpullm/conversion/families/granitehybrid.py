"""The converter for Granite 4."""

from gpullm.conversion.families import mamba2
from gpullm.conversion.families.granite import GraniteMoe
from gpullm.conversion.family import Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError
from gpullm.files.checkpoint import ModelFolder

_HAS_ATTENTION = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}


class GraniteHybrid(GraniteMoe):
    """The converter for Granite 4. As in llama.cpp, one with no Mamba-2 layer becomes a `granite` or a `granitemoe`.

    Without routed experts, the shared one is the dense feed-forward.
    """

    architecture = "granitehybrid"
    model_types = {
        "granitemoehybrid": {
            **{"max_position_embeddings": 2048, "num_local_experts": 8, "shared_intermediate_size": 1024},
            **{"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4},
        }
    }
    fixed = {
        **GraniteMoe.fixed,
        **mamba2.FIXED,
        **{"mamba_expand": [2], "mamba_conv_bias": [True], "mamba_proj_bias": [False]},
    }
    aliases = {"layers_block_type": "layer_types"}
    renames = {**GraniteMoe.renames, **mamba2.RENAMES}
    own_names = {"mlp.shared_expert.up_proj": "ffn_up_shexp", "shared_mlp.output_linear": "ffn_down_shexp"}

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        integer = self.config.integer
        types = self.config.texts("layer_types") if "layer_types" in self.config else ("mamba",) * self.layers
        if len(types) != self.layers or not set(types) <= set(_HAS_ATTENTION):
            raise ModelError(f"layer_types must say mamba or attention for each of {self.layers} layers")
        self.has_attention = [_HAS_ATTENTION[kind] for kind in types]
        self.has_experts = integer("num_local_experts", minimum=0) > 0
        heads, *others = map(integer, ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"))
        self.state_space = mamba2.StateSpace(heads, 2 * integer("hidden_size") // heads, *others)
        if all(self.has_attention):
            self.architecture = "granitemoe" if self.has_experts else "granite"

    @property
    def intermediate_size(self) -> int:
        return self.config.integer("intermediate_size" if self.has_experts else "shared_intermediate_size")

    def experts(self) -> Keys:
        return super().experts() if self.has_experts else {"expert_count": 0, "expert_used_count": 0}

    def settings(self) -> Keys:
        kv_heads = self.optional("num_key_value_heads") or self.config.integer("num_attention_heads")
        return super().settings() | {
            "attention.head_count_kv": [kv_heads * flag for flag in self.has_attention],
            "attention.sliding_window_pattern": None,
            "rope.scaling.finetuned": self.config.get("position_embedding_type") == "rope",  # whether it has RoPE
            **self.state_space.keys(),
        }

    def layers_of_type(self, kind: str, period: int) -> list[bool]:
        """Return False for each layer, since a Llama asks only which have a sliding window."""
        return [False] * self.layers

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        parts = super().adapt(name, self.state_space.adapt(name, tensor))
        return parts if self.has_experts else {key.replace("_shexp", ""): part for key, part in parts.items()}
