"""GPT-2 and gpt-oss."""

import safetensors.torch
import torch

from tests.checkpoints import VOCABULARY
from tests.conversion.configs import (
    STRETCHED,
    WIDE_HEADS,
    Case,
    edit_json,
    rope,
)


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


_GPT_OSS = WIDE_HEADS | {
    **{"intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 8},
    **{"max_position_embeddings": 128},
    **rope("yarn", **STRETCHED, beta_fast=32.0, beta_slow=1.0, truncate=False),
}

DECODERS = {
    "gpt2": Case(
        "GPT2LMHeadModel",
        "gpt-2",
        {"n_embd": 96, "n_head": 6, "n_layer": 2, "n_ctx": 1024, "vocab_size": VOCABULARY}
        | {"bos_token_id": 1, "eos_token_id": 1},
    ),
    "gpt-oss": Case("GptOssForCausalLM", "gpt-4o", _GPT_OSS),
    "gpt-oss-mxfp4": Case("GptOssForCausalLM", "gpt-4o", _GPT_OSS, _with_mxfp4_experts),
}
