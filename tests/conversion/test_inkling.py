"""Inkling 2's published checkpoints, whose experts are quantized."""

import shutil

import safetensors.torch
import torch

from gpullm import LLM
from tests.checkpoints import logits_of
from tests.comparing import relative_error
from tests.conversion.test_families import TOKENS
from tests.conversion.test_rotation import converted


def test_experts_in_nvfp4_and_mxfp8_give_transformers_logits(saved, tmp_path):
    source, model = saved("inkling2_loop")
    folder, random = shutil.copytree(source, tmp_path / "model"), torch.Generator().manual_seed(0)
    weights = safetensors.torch.load_file(folder / "model.safetensors")

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=random, dtype=torch.uint8)

    for name in [name for name in weights if name.endswith(("w13_weight", "w2_weight"))]:
        experts, rows, columns = weights[name].shape
        if ".1." in name:
            weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
            weights[f"{name}_scale"] = integers(120, 123, experts, rows, columns // 32)
        else:
            weights[name] = integers(0, 256, experts, rows, columns // 2)
            weights[f"{name}_scale"] = integers(50, 60, experts, rows, columns // 16).view(torch.float8_e4m3fn)
            weights[f"{name}_amax"] = 1 + torch.arange(experts) / 4
            weights[f"{name}_outer_scale_denominator"] = torch.tensor([30.0])
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    expected = logits_of(type(model).from_pretrained(folder, dtype=torch.float32), TOKENS[:9])
    with LLM(converted(folder), device="reference", kv_cache_type="f32") as llm:
        assert relative_error(llm.sequence().append(TOKENS[:9], all_logits=True), expected) < 1e-4
