"""Mamba-2, and the hybrids of attention with it or with short convolutions."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.conversion.configs import LLAMA2_TOKENS, PLAIN, WIDE_HEADS, Case, edit_json, rope

_OF_EXPERTS = "expert|moe_|routed|topk|n_group$|mtp_"


def with_selection_biases(folder, model):
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.copy_(torch.randn(buffer.shape) * 0.1)
    model.save_pretrained(folder)


def as_ibm_publishes(folder, model):
    names = {"full_attention": "attention", "linear_attention": "mamba"}
    edit_json(folder / "config.json", layer_types=[names[kind] for kind in model.config.layer_types])


def with_mtp_head(folder, model):
    """Add a head, made of the last two layers, which transformers neither runs nor saves."""
    with_selection_biases(folder, model)
    as_nvidia_publishes(folder, model)
    weights, size = load_file(folder / "model.safetensors"), model.config.hidden_size
    head = {
        f"mtp.layers.{int(found[1]) - 1}.{found[2]}": weights[name] + 0.01
        for name in weights
        if (found := re.search(r"layers\.([12])\.(.*)", name))
    }
    head |= {f"mtp.layers.{name}.weight": torch.rand(size) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    head["mtp.layers.0.eh_proj.weight"] = torch.randn(size, 2 * size)
    save_file(weights | head, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)


def as_nvidia_publishes(folder, model):
    """Give the layers as a pattern, and leave out what a dense model does not use."""
    config, pattern = json.loads((folder / "config.json").read_text()), model.config.hybrid_override_pattern
    unused = "layers_block_type" + f"|{_OF_EXPERTS}" * ("E" not in pattern)
    config = {key: value for key, value in config.items() if not re.search(unused, key)}
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    (folder / "config.json").write_text(json.dumps(config))


def nemotron(pattern, **settings):
    sizes = {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 16, "vocab_size": 408}
    return WIDE_HEADS | sizes | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), **settings}


_LFM2 = PLAIN | rope("default") | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_NEMOTRON_EXPERTS = {
    **{"n_routed_experts": 6, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 32},
    **{"moe_latent_size": 32, "routed_scaling_factor": 2.5},
}
_GRANITE = PLAIN | {
    **{"embedding_multiplier": 3.0, "attention_multiplier": 0.125, "residual_multiplier": 0.6, "logits_scaling": 4.0},
    **{"mamba_n_heads": 3, "mamba_d_state": 16, "shared_intermediate_size": 144, "vocab_size": 408},
    **{"layer_types": ["linear_attention", "full_attention"], "position_embedding_type": "nope"},
    "tie_word_embeddings": True,
}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
_ONLY_ATTENTION = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}

DECODERS = {
    "mamba2": Case(
        "Mamba2ForCausalLM",
        "llama",
        {"hidden_size": 96, "num_hidden_layers": 2, "vocab_size": 416, "pad_token_id": None, **LLAMA2_TOKENS}
        | {"num_heads": 6, "head_dim": 32, "n_groups": 2, "state_size": 16},
    ),
    "nemotron_h": Case("NemotronHForCausalLM", "tekken", nemotron("M*-M"), as_nvidia_publishes),
    "nemotron_h_moe": Case("NemotronHForCausalLM", "tekken", nemotron("M*E", **_NEMOTRON_EXPERTS), with_mtp_head),
    **{
        name: Case("GraniteMoeHybridForCausalLM", "gpt-2", _GRANITE | settings, as_ibm_publishes)
        for name, settings in {
            "granitehybrid": {"num_local_experts": 5, "shared_intermediate_size": 64},
            "granitehybrid-dense": _DENSE,
            "granite4": _DENSE | _ONLY_ATTENTION,
        }.items()
    },
    "lfm2moe": Case(
        "Lfm2MoeForCausalLM",
        "llama-bpe",
        _LFM2 | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        with_selection_biases,
    ),
    "lfm2": Case("Lfm2ForCausalLM", "llama-bpe", _LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.1}),
}
