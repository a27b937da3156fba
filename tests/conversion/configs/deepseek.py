"""The models with multi-head latent attention."""

from tests.conversion.configs import PLAIN, STRETCHED, Case, edit_json, rope
from tests.conversion.configs.routed import as_glm_publishes, with_fp8_weights


def _as_lite(folder, model):
    """Say outright that the queries have no latent. Otherwise llama.cpp allows that only with V2-Lite's 27 layers."""
    edit_json(folder / "config.json", q_lora_rank=0, scoring_func="softmax")


def _as_flash_publishes(folder, model):
    as_glm_publishes(folder, model)
    edit_json(folder / "config.json", scoring_func="sigmoid")  # which llama.cpp infers only at the real size


def _yarn(mscale):
    return {"max_position_embeddings": 128, **rope("yarn", **STRETCHED, mscale=mscale, mscale_all_dim=mscale)}


MLA = PLAIN | {
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 32},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64, "first_k_dense_replace": 1},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2},
}
_V2 = {"q_lora_rank": None, "topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}
_FLASH = {"n_group": 1, "topk_group": 1}

DECODERS = {
    "deepseek-v2": Case("DeepseekV2ForCausalLM", "deepseek-llm", MLA | _V2 | _yarn(0.707), _as_lite),
    "deepseek-v3": Case("DeepseekV3ForCausalLM", "deepseek-v3", MLA | _yarn(1.0), with_fp8_weights),
    "glm-flash": Case("Glm4MoeLiteForCausalLM", "glm4", MLA | _FLASH, _as_flash_publishes),
}
