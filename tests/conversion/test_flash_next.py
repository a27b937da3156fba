"""What is particular to converting Qwen3.8-Flash-Next: its images, and the shards of its n-gram table."""

import re
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

from gpullm import LLM, Chat, ModelError
from gpullm.conversion.convert import convert, convert_mmproj
from gpullm.conversion.recoding import Options
from gpullm.files import GgufFile
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.comparing import relative_error
from tests.conversion.cases import DECODERS
from tests.vision.checkpoints import CASES
from tests.vision.test_projectors import MESSAGES, REPLY, expected_logits, logits


def converted(folder, mix="F32", how=convert):
    how(Checkpoint(folder), path := folder.with_name(f"{how.__name__}.gguf"), mix, Options(threads=1), no_progress)
    return path


def with_shards(saved, tmp_path, change, **added):
    """Return a copy of the tiny checkpoint, in which `change` has had the number and the values of each shard."""
    folder = shutil.copytree(saved("qwen4exp")[0], tmp_path / "model")
    weights = safetensors.torch.load_file(path := folder / "model.safetensors")
    for name in [name for name in weights if ".shard_" in name]:
        stem, number, _ = re.split(r"shard_|\.weight", name)
        weights |= {name: change(int(number), weights[name])} | {stem + key: x for key, x in added.items()}
    safetensors.torch.save_file({name: x for name, x in weights.items() if x is not None}, path)
    return folder


def table_of(path):
    return GgufFile(path).data("per_layer_token_embd.weight").view(np.float32)


def test_images_take_part_in_ngrams_and_blocks_as_in_transformers(tmp_path):
    """Steps of 7 tokens end inside blocks, whose first tokens then have their M-RoPE from an earlier step."""
    text = DECODERS["qwen4exp"].settings["text_config"] | {"eos_token_id": REPLY[4]}  # which cuts the n-grams
    case, folder = (
        CASES["qwen35"]._replace(class_name="Qwen4ExpForConditionalGeneration", text=text),
        tmp_path / "model",
    )
    expected = expected_logits(case.save(folder), case.inputs(folder, MESSAGES))
    files = {"model": converted(folder), "mmproj": converted(folder, how=convert_mmproj)}
    with LLM(**files, device="reference", kv_cache_type="f32", context_length=512, batch_tokens=7) as llm:
        assert relative_error(logits(llm, llm.tokenize(Chat(MESSAGES))), expected) < 1e-4


def test_the_table_is_never_whole_in_memory(saved, tmp_path):
    folder = with_shards(saved, tmp_path, lambda number, _: torch.full((1 << 16, 16), float(number)))
    tracemalloc.start()
    try:
        path, (_, peak) = converted(folder), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    table = table_of(path).reshape(16, -1)
    assert (table == np.arange(16)[:, None]).all() and peak < table.nbytes / 2


def test_the_shards_of_an_fp8_table_share_one_scale(saved, ours, tmp_path):
    folder = with_shards(
        saved, tmp_path, lambda _, x: (64 * x).to(torch.float8_e4m3fn), weight_scale=torch.tensor(1 / 64)
    )
    np.testing.assert_allclose(table_of(converted(folder)), table_of(ours("qwen4exp")), rtol=1 / 16, atol=1e-4)


def test_a_missing_shard_is_named(saved, tmp_path):
    with pytest.raises(ModelError, match="shard 3 of the n-gram table is missing"):
        converted(with_shards(saved, tmp_path, lambda number, x: None if number == 3 else x))
