"""The Gemma models."""

import re

import safetensors.torch

from tests.checkpoints import VOCABULARY
from tests.conversion.configs import (
    TOWER,
    WIDE_HEADS,
    Case,
    edit_json,
    wrapped,
)


def _with_suppressed_tokens(folder, model):
    edit_json(folder / "generation_config.json", suppress_tokens=[7, 9])


def _with_unread_keys(folder, model):
    """Add the K and V weights that Gemma 4 comes with even for layers that share another's KV cache."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if re.search(r"language_model\.layers\.[01]\.self_attn\.[kv]_", name)]:
        weights[name.replace(".1.", ".3.").replace(".0.", ".2.")] = -weights[name]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


_GEMMA = WIDE_HEADS | {"sliding_window": 8, "pad_token_id": 0, "bos_token_id": 2}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}
_GEMMA4 = _GEMMA | {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0},
}
_GEMMA4_SMALL = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA4_TOWER = TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}

DECODERS = {
    "gemma2": Case(
        "Gemma2ForCausalLM",
        "gemma",
        _GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": Case(
        "Gemma3ForConditionalGeneration",
        "gemma",
        wrapped(_GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 500.0}, TOWER),
    ),
    "gemma4-small": Case(
        "Gemma4ForConditionalGeneration",
        "gemma",
        wrapped(_GEMMA4 | _GEMMA4_SMALL | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}, _GEMMA4_TOWER),
        _with_unread_keys,
    ),
    "gemma4-experts": Case("Gemma4ForCausalLM", "gemma", _GEMMA4 | _GEMMA4_LARGE | _GEMMA4_EXPERTS),
    "gemma4-unified": Case(
        "Gemma4UnifiedForConditionalGeneration",
        "gemma",
        wrapped(_GEMMA4 | _GEMMA4_LARGE, None),
        _with_suppressed_tokens,
    ),
}
_ASSISTANT = _GEMMA4 | _GEMMA4_LARGE | {"hidden_size": 32, "vocab_size_per_layer_input": 0}
HEADS = {
    "gemma4-assistant": Case(
        "Gemma4AssistantForCausalLM", "gemma", {"text_config": _ASSISTANT, "backbone_hidden_size": 96}
    ),
}
