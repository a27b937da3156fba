"""FP8 checkpoints, in each layout of scales. The case `minimax-m2` takes one through both converters."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gpullm import ModelError
from gpullm.conversion.convert import lossless_type
from gpullm.conversion.families import family_of
from gpullm.conversion.fp8 import dequantized
from gpullm.files.checkpoint import Checkpoint
from tests.checkpoints import save_checkpoint
from tests.conversion.configs import edit_json
from tests.conversion.configs.routed import in_fp8


def checkpoint_of(folder, **tensors):
    edit_json(folder / "config.json")
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(folder)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("block", [(4, 8), (1, 10), (10, 1), (10, 10)], ids=["blocks", "rows", "columns", "whole"])
def test_each_value_meets_its_own_scale(tmp_path, block, stack, transposed):
    torch.manual_seed(0)
    codes, scales, values = in_fp8(torch.randn(*stack, 10, 10), block)
    checkpoint = checkpoint_of(tmp_path, w=codes, w_scale_inv=scales.squeeze() if block == (10, 10) else scales)
    tensor = dequantized(checkpoint, "w", {"weight_block_size": [4, 8]}, transposed=transposed)
    rows = np.random.default_rng(0).permutation(tensor.rows)
    assert np.array_equal(tensor.read(rows), (values.mT if transposed else values).reshape(-1, 10).numpy()[rows])


@pytest.mark.parametrize(
    ("scales", "message"),
    [({}, "there is no tensor w_scale_inv"), ({"w_scale": torch.ones(3, 2)}, r"\[3, 2\], which suits no blocks")],
)
def test_missing_and_misshapen_scales_are_named(tmp_path, scales, message):
    checkpoint = checkpoint_of(tmp_path, w=torch.zeros(10, 10, dtype=torch.float8_e4m3fn), **scales)
    with pytest.raises(ModelError, match=message):
        dequantized(checkpoint, "w", {}, transposed=False)


def test_any_family_may_come_in_compressed_tensors_with_scales_for_activations(tmp_path):
    save_checkpoint(tmp_path, dtype=torch.bfloat16)
    tensors, stem = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj"
    codes, scales, _ = in_fp8(tensors[f"{stem}.weight"].float(), (1, 96))
    tensors |= {
        f"{stem}.weight": codes,
        f"{stem}.weight_scale": scales.bfloat16(),
        f"{stem}.input_scale": torch.ones(1),
    }
    groups = {"group_0": {"weights": {"strategy": "channel", "block_structure": None}}}
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    edit_json(tmp_path / "config.json", quantization_config=quantization)
    checkpoint = checkpoint_of(tmp_path, **tensors)
    converted = family_of(checkpoint).tensors(checkpoint)["blk.1.ffn_up.weight"]
    assert np.array_equal(converted.read(np.arange(144)), (codes.float() * scales.bfloat16().float()).numpy())
    assert lossless_type(checkpoint) == "F32"
