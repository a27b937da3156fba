"""The converter for Nemotron-H and the later Nemotron hybrids."""

import re

from gpullm.conversion.families import mamba2
from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.rope import interleaved
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import ModelFolder

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


class NemotronH(Family):
    """The converter for `nemotron_h`, or for `nemotron_h_moe` if there are experts.

    `pattern` has a letter for each layer: M for Mamba-2, * for attention, - for a feed-forward and E for experts.
    """

    architecture = "nemotron_h"
    model_types = {
        "nemotron_h": {
            **{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5},
            **{"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4},
            **{"n_shared_experts": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
            **{"n_group": 1, "topk_group": 1, "num_hidden_layers": 1},  # the pattern decides the last
        }
    }
    fixed = {
        **{"mlp_hidden_act": ["relu2"], "mamba_hidden_act": ["silu"], "use_bias": [False], "use_conv_bias": [True]},
        **mamba2.FIXED,
    }
    aliases = {
        **{"attention_head_dim": "head_dim", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"},
        **{"mamba_dt_limit": "time_step_limit", "mamba_conv_bias": "use_conv_bias"},
    }
    renames = {
        **mamba2.RENAMES,
        r"^model\.(?=layers\.[0-9]+\.(mixer|norm)\.|embeddings|norm_f)": "backbone.",
    }
    own_names = {"0.norm": "attn_norm", "1.norm": "post_attention_norm", "1.final_layernorm": "nextn.shared_head_norm"}
    keeps_mtp = True

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        if "layers_block_type" in self.config:
            self.pattern = "".join(_LETTERS.get(kind, "?") for kind in self.config.texts("layers_block_type"))
        else:
            self.pattern = self.config.text("hybrid_override_pattern")
        if not self.pattern or not set(self.pattern) <= set(_LETTERS.values()):
            raise ModelError(f"each layer must be one of {', '.join(_LETTERS)}, or in a pattern one of M, *, - and E")
        if {"-", "E"} <= set(self.pattern) or "block_configs" in self.config:
            raise UnsupportedError("cannot convert a nemotron_h whose feed-forwards differ from layer to layer")
        self.layers, self.architecture = len(self.pattern), "nemotron_h_moe" if "E" in self.pattern else "nemotron_h"
        sizes = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
        self.state_space = mamba2.StateSpace(*map(self.config.integer, sizes))

    @property
    def intermediate_size(self) -> int:
        return self.config.integer("moe_intermediate_size" if "E" in self.pattern else "intermediate_size")

    def settings(self) -> Keys:
        kv_heads, epsilon = self.config.integer("num_key_value_heads"), self.config.positive("layer_norm_epsilon")
        mtp = [True] * self.mtp_layers
        has_ffn, has_attention = ([letter in kinds for letter in self.pattern] + mtp for kinds in ("-E", "*"))
        return self.sizes() | {
            "vocab_size": self.config.integer("vocab_size"),
            "feed_forward_length": [self.intermediate_size * flag for flag in has_ffn],
            "attention.head_count_kv": [kv_heads * flag for flag in has_attention],
            "attention.layer_norm_epsilon": epsilon,
            "attention.layer_norm_rms_epsilon": epsilon,
            **self.state_space.keys(),
            **(self.experts() if "E" in self.pattern else {}),
        }

    def experts(self) -> Keys:
        integer = self.config.integer
        return {
            "expert_count": integer("n_routed_experts"),
            "expert_used_count": integer("num_experts_per_tok"),
            "expert_feed_forward_length": self.intermediate_size,
            "expert_shared_count": integer("n_shared_experts"),
            "expert_shared_feed_forward_length": integer("moe_shared_expert_intermediate_size"),
            "expert_group_count": integer("n_group"),
            "expert_group_used_count": integer("topk_group"),
            "expert_weights_norm": self.config.flag("norm_topk_prob", True),
            "expert_weights_scale": self.config.positive("routed_scaling_factor"),
            "moe_latent_size": self.optional("moe_latent_size"),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        # Without RoPE the order of these rows makes no difference, except that llama.cpp's LoRAs expect a Llama's.
        if name.startswith(("attn_q.", "attn_k.")):
            tensor = interleaved(tensor, self.head_size)
        return {name: self.state_space.adapt(name, tensor)}

    def _as_layer(self, name: str) -> str:
        """Make one block of the MTP head's layers of attention (0) and experts (1). Their norms keep those numbers."""
        return re.sub(r"^mtp\.layers\.([01]\.(?=mixer|[eh]norm|eh_proj))?", f"model.layers.{self.layers}.", name)
