"""A tiny transformers model for each architecture, and for each way in which its published checkpoints differ."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.checkpoints import SIZES, VOCABULARY, seeded
from tests.conversion.vocabularies import VOCABULARIES


class Case(NamedTuple):
    class_name: str
    vocabulary: str
    settings: dict
    publish: Callable[[Path, transformers.PreTrainedModel], None] | None = None  # adds what transformers does not save

    def save(self, folder):
        folder.mkdir(parents=True)
        VOCABULARIES[self.vocabulary](folder)
        model = seeded(self.class_name, **json.loads(json.dumps(self.settings)))  # which transformers would change
        model.save_pretrained(folder)
        if self.publish:
            self.publish(folder, model)
        return model


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_pooling(folder, **settings):
    """Add a pooling module as sentence-transformers saves it."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling/config.json", include_prompt=True, pooling_mode_max_tokens=False, **settings)


def _pooled(mode):
    return lambda folder, model: add_pooling(folder, **{f"pooling_mode_{mode}": True})


def _with_sampling(folder, model):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20, repetition_penalty=1.05)


def _with_suppressed_tokens(folder, model):
    edit_json(folder / "generation_config.json", suppress_tokens=[7, 9])


def _as_reranker(folder, model):
    (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")


def _with_stacked_experts(folder, model):
    model.save_pretrained(folder, save_original_format=False)


def _with_next_token_layer(folder, model):
    """Add the multi-token prediction layer that Qwen 3.5 comes with, and that transformers ignores."""
    weights, hidden_size = safetensors.torch.load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    last = f"layers.{model.config.get_text_config().num_hidden_layers - 1}."
    draft = {f"mtp.layers.0.{name.partition(last)[2]}": weights[name].clone() for name in weights if last in name}
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    draft |= {f"mtp.{name}.weight": torch.ones(hidden_size) for name in norms}
    draft["mtp.fc.weight"] = torch.ones(hidden_size, 2 * hidden_size)
    safetensors.torch.save_file(weights | draft, folder / "model.safetensors")


def _with_unread_keys(folder, model):
    """Add the K and V weights that Gemma 4 comes with even for layers that share another's KV cache."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if re.search(r"language_model\.layers\.[01]\.self_attn\.[kv]_", name)]:
        weights[name.replace(".1.", ".3.").replace(".0.", ".2.")] = -weights[name]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def _with_mxfp4_experts(folder, model):
    """Put random MXFP4 codes into the file, and transformers' reading of them into the model."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, columns, rows = weights.pop(name).shape
        weights[f"{name}_blocks"] = blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def _as_nomic_saves_it(folder, model):
    """Use Nomic's config.json, which predates transformers' class. llama.cpp's converter reads only its names."""
    add_pooling(folder, pooling_mode="mean")
    config = {"n_embd": 96, "n_head": 6, "n_inner": 144, "n_layer": 2, "n_positions": 8192, "vocab_size": VOCABULARY}
    config |= {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "type_vocab_size": 2}
    config |= dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
    config |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
    edit_json(folder / "config.json", **config, rotary_emb_scale_base=None)


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def _wrapped(text, vision, **settings):
    return {"text_config": text, "vision_config": vision, **settings}


_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 16}
_PLAIN = SIZES | {"pad_token_id": None}
_LLAMA2_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_WIDE_HEADS = _PLAIN | {"head_dim": 32}
_LLAMA3_ROPE = _rope("llama3", **_STRETCHED, low_freq_factor=0.25, high_freq_factor=2.0)
_YARN = {"max_position_embeddings": 128, **_rope("yarn", **_STRETCHED)}
_MINISTRAL = _WIDE_HEADS | {
    "max_position_embeddings": 128,
    **_rope(
        "yarn", **_STRETCHED, max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
    ),
}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN35 = _WIDE_HEADS | {
    **{"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **_rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
_GEMMA = _WIDE_HEADS | {"sliding_window": 8, "pad_token_id": 0, "bos_token_id": 2}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}
_GEMMA4 = _GEMMA | {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0},
}
_GEMMA4_SMALL = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
_GPT_OSS = _WIDE_HEADS | {
    **{"intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 8},
    **{"max_position_embeddings": 128},
    **_rope("yarn", **_STRETCHED, beta_fast=32.0, beta_slow=1.0, truncate=False),
}
_PHI3_LONG = _PLAIN | {
    **{"max_position_embeddings": 256, "original_max_position_embeddings": 16, "partial_rotary_factor": 0.75},
    **_rope("longrope", short_factor=np.linspace(1, 2, 6).tolist(), long_factor=np.linspace(1, 9, 6).tolist()),
}
_BERT = {key: value for key, value in SIZES.items() if key != "num_key_value_heads" and "token" not in key}
_T5 = {
    **{"d_model": 96, "d_kv": 8, "d_ff": 144, "num_heads": 6, "num_layers": 3, "num_decoder_layers": 2},
    **{"vocab_size": VOCABULARY, "decoder_start_token_id": 0},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 96}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}

DECODERS = {
    "llama3": Case("LlamaForCausalLM", "llama-bpe", _PLAIN | _LLAMA3_ROPE, _with_sampling),
    "mixtral": Case("MixtralForCausalLM", "llama", _PLAIN | _LLAMA2_TOKENS | {"num_local_experts": 5}),
    "mistral-small": Case(
        "Mistral3ForConditionalGeneration",
        "tekken",
        _wrapped(_WIDE_HEADS | {"model_type": "mistral", "sliding_window": None}, _TOWER, tie_word_embeddings=False),
    ),
    "ministral": Case("Ministral3ForCausalLM", "tekken", _MINISTRAL),
    "qwen2": Case("Qwen2ForCausalLM", "qwen2", _PLAIN | _YARN),
    "qwen3": Case("Qwen3ForCausalLM", "qwen2", _WIDE_HEADS | {"tie_word_embeddings": True}),
    "qwen3moe": Case("Qwen3MoeForCausalLM", "qwen2", _WIDE_HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": Case("Qwen3_5ForConditionalGeneration", "qwen35", _wrapped(_QWEN35, _QWEN_TOWER), _with_next_token_layer),
    "qwen35moe": Case(
        "Qwen3_5MoeForCausalLM",
        "qwen35",
        _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
        _with_stacked_experts,
    ),
    "gemma2": Case(
        "Gemma2ForCausalLM",
        "gemma",
        _GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": Case(
        "Gemma3ForConditionalGeneration",
        "gemma",
        _wrapped(_GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 500.0}, _TOWER),
    ),
    "gemma4-small": Case(
        "Gemma4ForConditionalGeneration",
        "gemma",
        _wrapped(_GEMMA4 | _GEMMA4_SMALL | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}, _GEMMA4_TOWER),
        _with_unread_keys,
    ),
    "gemma4-experts": Case("Gemma4ForCausalLM", "gemma", _GEMMA4 | _GEMMA4_LARGE | _GEMMA4_EXPERTS),
    "gemma4-unified": Case(
        "Gemma4UnifiedForConditionalGeneration",
        "gemma",
        _wrapped(_GEMMA4 | _GEMMA4_LARGE, None),
        _with_suppressed_tokens,
    ),
    "phi3": Case("Phi3ForCausalLM", "llama", _PLAIN | _LLAMA2_TOKENS | {"sliding_window": 8}),
    "phi3-long": Case("Phi3ForCausalLM", "llama", _PHI3_LONG | _LLAMA2_TOKENS),
    "gpt2": Case(
        "GPT2LMHeadModel",
        "gpt-2",
        {"n_embd": 96, "n_head": 6, "n_layer": 2, "n_ctx": 1024, "vocab_size": VOCABULARY}
        | {"bos_token_id": 1, "eos_token_id": 1},
    ),
    "gpt-oss": Case("GptOssForCausalLM", "gpt-4o", _GPT_OSS),
    "gpt-oss-mxfp4": Case("GptOssForCausalLM", "gpt-4o", _GPT_OSS, _with_mxfp4_experts),
    "mamba": Case(
        "MambaForCausalLM",
        "gpt-2",
        {"hidden_size": 96, "num_hidden_layers": 2, "vocab_size": 408, "bos_token_id": 1, "eos_token_id": 1},
    ),
}
EMBEDDERS = {
    "bert": Case("BertModel", "cased", _BERT, _pooled("cls_token")),
    "nomic-bert": Case("NomicBertModel", "uncased", _BERT | {"max_position_embeddings": 2048}, _as_nomic_saves_it),
    "qwen3-embedder": Case("Qwen3Model", "qwen2", _WIDE_HEADS, _pooled("lasttoken")),
}
RERANKERS = {
    "cross-encoder": Case("BertForSequenceClassification", "uncased", _BERT | {"num_labels": 1}),
    "qwen3-reranker": Case("Qwen3ForCausalLM", "qwen2", _WIDE_HEADS, _as_reranker),
}
TRANSLATORS = {
    "t5": Case("T5ForConditionalGeneration", "t5", _T5),
    "flan-t5": Case(
        "T5ForConditionalGeneration", "t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    ),
}
CASES = DECODERS | EMBEDDERS | RERANKERS | TRANSLATORS
