"""The Inkling models."""

from tests.checkpoints import VOCABULARY
from tests.conversion.configs import TOWER, WIDE_HEADS, Case, wrapped

_TEXT = {key: value for key, value in WIDE_HEADS.items() if key != "intermediate_size"} | {
    **{"vocab_size": VOCABULARY + 9, "unpadded_vocab_size": VOCABULARY, "final_logit_softcapping": 5.0},
    **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 32, "sliding_window_size": 8},
    **{"d_rel": 5, "rel_extent": 11, "log_scaling_n_floor": 6, "qk_l2_clip_threshold": 5.5},
    **{"rel_l2_clip_threshold": 3.0, "mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5, "route_scale": 2.0},
    **{"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
_SLIDING, _FULL = "hybrid_sliding", "hybrid"
_PLAIN = _TEXT | {"num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, _SLIDING], "n_layers_per_attn_res_block": 2}
_LOOPED = _TEXT | {
    **{"num_hidden_layers": 4, "layer_types": [_FULL, _SLIDING, _FULL, _SLIDING], "n_layers_per_attn_res_block": 1},
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 16, "is_varloop": False},
}
_TOWER = TOWER | {"text_hidden_size": 96, "projection_hidden_dim": 16, "posemb_grid_size": 2}


def _with_a_routing_bias(folder, model):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    model.save_pretrained(folder)


DECODERS = {
    "inkling2": Case("Inkling2ForConditionalGeneration", "gpt-4o", wrapped(_PLAIN, _TOWER), _with_a_routing_bias),
    "inkling2_loop": Case(
        "Inkling2LoopForConditionalGeneration", "gpt-4o", wrapped(_LOOPED, _TOWER | {"model_type": "inkling2_vision"})
    ),
}
