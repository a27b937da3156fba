"""The Qwen models."""

import safetensors.torch
import torch

from tests.checkpoints import SIZES
from tests.conversion.configs import (
    PLAIN,
    WIDE_HEADS,
    YARN,
    Case,
    pooled,
    rope,
    with_stacked_experts,
    wrapped,
)


def _as_reranker(folder, model):
    (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")


def _with_next_token_layer(folder, model):
    """Add the multi-token prediction layer that Qwen 3.5 comes with, and that transformers ignores."""
    weights, hidden_size = safetensors.torch.load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    last = f"layers.{model.config.get_text_config().num_hidden_layers - 1}."
    draft = {f"mtp.layers.0.{name.partition(last)[2]}": weights[name].clone() for name in weights if last in name}
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    draft |= {f"mtp.{name}.weight": torch.ones(hidden_size) for name in norms}
    draft["mtp.fc.weight"] = torch.ones(hidden_size, 2 * hidden_size)
    safetensors.torch.save_file(weights | draft, folder / "model.safetensors")


def _as_flash_next(folder, model):
    """Name the layers as the published checkpoint does, and add its multi-token prediction head."""
    config = folder / "config.json"
    config.write_text(config.read_text().replace("indexed_attention", "full_attention"))
    _with_next_token_layer(folder, model)
    weights, size = safetensors.torch.load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    mixer = "hyper_connection_mixer."
    weights |= {f"mtp.{mixer}{name.partition(mixer)[2]}": weights[name].clone() for name in weights if mixer in name}
    weights |= {f"mtp.fc_{name}.weight": torch.randn(size, size) for name in ("embedding", "hidden")}
    weights["mtp.pre_fc_norm_hidden.weight"] = torch.randn(4 * size)
    del weights["mtp.fc.weight"], weights["mtp.norm.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN35 = WIDE_HEADS | {
    **{"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
_QWEN4 = (
    _QWEN35
    | _QWEN_EXPERTS
    | {
        **{"shared_expert_intermediate_size": 32, "output_gate_type": "sigmoid", "hc_lowrank": 32},
        **{"indexer_n_heads": 6, "indexer_kv_heads": 1, "indexer_head_dim": 32},
        **{"indexer_budget": 12, "indexer_compress_ratio": 4},
        **{"ple_layer_ids": [2], "heads_per_ngram": 3, "ngram_vocab_size_base": 200, "split_ngram_parts": 16},
    }
)
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 96}

DECODERS = {
    "qwen2": Case("Qwen2ForCausalLM", "qwen2", PLAIN | YARN),
    "qwen3": Case("Qwen3ForCausalLM", "qwen2", WIDE_HEADS | {"tie_word_embeddings": True}),
    "qwen3moe": Case("Qwen3MoeForCausalLM", "qwen2", WIDE_HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": Case("Qwen3_5ForConditionalGeneration", "qwen35", wrapped(_QWEN35, _QWEN_TOWER), _with_next_token_layer),
    "qwen35moe": Case(
        "Qwen3_5MoeForCausalLM",
        "qwen35",
        _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
        with_stacked_experts,
    ),
    "qwen4exp": Case("Qwen4ExpForConditionalGeneration", "qwen35", wrapped(_QWEN4, _QWEN_TOWER), _as_flash_next),
    "qwen3next": Case(
        "Qwen3NextForCausalLM",
        "qwen2",
        _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32} | rope("default", partial_rotary_factor=0.5),
        _with_next_token_layer,
    ),
}
EMBEDDERS = {
    "qwen3-embedder": Case("Qwen3Model", "qwen2", WIDE_HEADS, pooled("lasttoken")),
}
RERANKERS = {
    "qwen3-reranker": Case("Qwen3ForCausalLM", "qwen2", WIDE_HEADS, _as_reranker),
}
