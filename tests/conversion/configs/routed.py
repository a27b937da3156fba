"""The MoE models with sigmoid routing."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.conversion.configs import PLAIN, STRETCHED, WIDE_HEADS, Case, edit_json, rope, wrapped


def _with_selection_biases(folder, model):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape) * 0.1)
    model.save_pretrained(folder)


def as_glm_publishes(folder, model):
    """Add GLM's end tokens, and its MTP layer, which transformers ignores."""
    _with_selection_biases(folder, model)
    weights, width = load_file(folder / "model.safetensors"), model.config.hidden_size
    head = {name.partition("layers.1.")[2]: x.clone() for name, x in weights.items() if "layers.1." in name}
    head |= {f"{name}.weight": torch.rand(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {
        f"{name}.weight": torch.randn(model.config.vocab_size, width) for name in ("embed_tokens", "shared_head.head")
    }
    head["eh_proj.weight"] = torch.randn(width, 2 * width)
    weights |= {f"model.layers.2.{name}": x for name, x in head.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|observation|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    edit_json(folder / "config.json", eos_token_id=ends, num_nextn_predict_layers=1)


def with_fp8_weights(folder, model):
    """Store the blocks' matrices in FP8, and leave the model with the values that they then have."""
    _with_selection_biases(folder, model)
    exact, stored = load_file(folder / "model.safetensors"), {}
    for name in (name for name in exact if re.search(r"(_proj|\.w[123])\.weight$", name)):
        stored[name], stored[f"{name}_scale_inv"], exact[name] = in_fp8(exact[name], (32, 64))
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    model.load_state_dict(type(model).from_pretrained(folder).state_dict())
    save_file(exact | stored, folder / "model.safetensors", {"format": "pt"})
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}
    edit_json(folder / "config.json", quantization_config=fp8, scoring_func="sigmoid")


def _as_minimax_publishes(folder, model):
    with_fp8_weights(folder, model)
    edit_json(folder / "config.json", rotary_dim=16, num_mtp_modules=3)


def in_fp8(matrix, block):
    """Return a matrix's FP8 codes, a scale for each block, and the values that they stand for."""
    scales = torch.nn.functional.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0] / 448
    factors = torch.kron(scales, torch.ones(block))[..., : matrix.shape[-2], : matrix.shape[-1]]
    codes = (matrix / factors).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * factors


_GLM = WIDE_HEADS | {
    **{"moe_intermediate_size": 32, "n_routed_experts": 12, "num_experts_per_tok": 3, "n_shared_experts": 2},
    **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "attention_bias": True, "use_qk_norm": True},
}
_MINIMAX = WIDE_HEADS | {"num_local_experts": 5, "num_experts_per_tok": 2, **rope("default", partial_rotary_factor=0.5)}
LLAMA4 = PLAIN | {
    **{"num_hidden_layers": 4, "head_dim": 16, "intermediate_size": 32, "intermediate_size_mlp": 64},
    **{"num_local_experts": 5, "num_experts_per_tok": 2, "interleave_moe_layer_step": 2},
    **rope("llama3", **STRETCHED, low_freq_factor=1.0, high_freq_factor=1.0),
}
_TOWER = {
    **{"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28},
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
}

DECODERS = {
    "glm4moe": Case("Glm4MoeForCausalLM", "glm4", _GLM, as_glm_publishes),
    "minimax-m2": Case("MiniMaxM2ForCausalLM", "gpt-4o", _MINIMAX, _as_minimax_publishes),
    "llama4": Case("Llama4ForConditionalGeneration", "gpt-4o", wrapped(LLAMA4, _TOWER)),
}
