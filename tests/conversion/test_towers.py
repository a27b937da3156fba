"""Tests of the conversion of vision towers. `tests/vision` compares what the files compute with transformers."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from gpullm import ModelError, UnsupportedError
from gpullm.conversion import cached, locate, sources
from gpullm.conversion.convert import convert_mmproj, mmproj_obstacle
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.recoding import Options
from gpullm.files import GgufFile
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.conversion.configs import edit_json
from tests.vision.checkpoints import CASES

PROCESSOR = "preprocessor_config.json"


@pytest.fixture
def folder(saved, name, tmp_path, monkeypatch):
    monkeypatch.setattr("gpullm.conversion.sources.cache_root", lambda: tmp_path / "cache")
    return shutil.copytree(saved(f"{name}+vision")[0], tmp_path / "model")


def edit(folder, place, changes):
    """Change a JSON file, or a section of config.json."""
    if not place.endswith(".json"):
        section = json.loads((folder / "config.json").read_text())[place]
        place, changes = "config.json", {place: section | changes}
    edit_json(folder / place, **changes)


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(path)), path)


def converted(folder):
    convert_mmproj(Checkpoint(folder), path := folder.with_name("mmproj.gguf"), "F32", Options(threads=1), no_progress)
    return GgufFile(path)


def tensors_of(file):
    return {name: (entry.shape, file.data(name).tobytes()) for name, entry in file.tensors.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_language_model_keeps_the_tokens_around_an_image(ours, name):
    metadata, family = GgufFile(ours(f"{name}+vision")).metadata, CASES[name].family
    types = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True))
    assert {types[token] for token in (*family.tokens, *family.named_tokens.values())} == {gguf.TokenType.CONTROL}


@pytest.mark.parametrize(
    ("name", "place", "changes", "key", "value"),
    [
        ("idefics3", PROCESSOR, {"resample": 3}, "vision.image_resize_algo", "bicubic"),
        ("idefics3", PROCESSOR, {"do_image_splitting": False}, "vision.image_splitting", False),
        ("idefics3", PROCESSOR, {"do_normalize": False}, "vision.image_std", [1, 1, 1]),
        ("idefics3", PROCESSOR, {"image_mean": 0.25}, "vision.image_mean", [0.25] * 3),
        ("qwen35", PROCESSOR, {}, "vision.image_min_pixels", 256),
        ("qwen35", PROCESSOR, {"max_pixels": 999}, "vision.image_max_pixels", 999),
        ("qwen35", "text_config", {"rms_norm_eps": 0.5}, "vision.attention.layer_norm_epsilon", np.float32(1e-6)),
        ("gemma4-small", "processor_config.json", {"image_processor": {"max_soft_tokens": 560}},
         "vision.max_soft_tokens", 560),
        ("gemma4-small", "vision_config", {"rms_norm_eps": 0.5}, "vision.attention.layer_norm_epsilon", 0.5),
        ("gemma4-small", "vision_config", {"rope_parameters": {"rope_theta": 50}}, "rope.freq_base", 50),
        ("mistral3", "vision_config", {"rope_parameters": None, "rope_theta": 50}, "rope.freq_base", 50),
        ("mistral3", "vision_config", {"hidden_act": "gelu"}, "vision.activation", "gelu"),
        ("mistral3", "config.json", {"projector_hidden_act": "silu"}, "vision.projector.activation", "silu"),
        ("mistral3", "text_config", {"rms_norm_eps": 0.5}, "vision.projector.layer_norm_epsilon", 0.5),
        ("mistral3", PROCESSOR, {"size": {"longest_edge": 24}}, "vision.preproc_image_size", 24),
    ],
)  # fmt: skip
def test_a_setting_that_changes_results_gets_a_key(folder, place, changes, key, value):
    edit(folder, place, changes)
    np.testing.assert_array_equal(converted(folder).metadata[f"clip.{key}"], value)


@pytest.mark.parametrize(
    ("name", "place", "changes", "message"),
    [
        ("idefics3", PROCESSOR, {"resample": 0}, "resample is 0 and not 1 or 2 or 3"),
        ("idefics3", PROCESSOR, {"rescale_factor": 1}, "rescale_factor is 1"),
        ("idefics3", PROCESSOR, {"max_image_size": {"longest_edge": 8}}, "max_image_size"),
        ("idefics3", "vision_config", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("qwen35", PROCESSOR, {"patch_size": 14}, "patch_size is 14 and not 4"),
        ("qwen3vl", "vision_config", {"deepstack_visual_indexes": [2, 0]}, "must be ascending layers"),
        ("gemma3", PROCESSOR, {"do_pan_and_scan": True}, "do_pan_and_scan is True"),
        ("gemma4-small", "text_config", {"use_bidirectional_attention": "vision"}, "with per-layer embeddings"),
        ("gemma4-large", "text_config", {"use_bidirectional_attention": None}, "without per-layer embeddings"),
        ("gemma4-unified", "text_config", {"use_bidirectional_attention": None}, "without per-layer embeddings"),
        ("gemma4-large", "vision_config", {"num_key_value_heads": 1}, "num_key_value_heads is 1"),
        ("mistral3", "config.json", {"vision_feature_layer": -2}, "vision_feature_layer is -2"),
        ("mistral3", "vision_config", {"model_type": "clip_vision_model"}, "model_type is 'clip_vision_model'"),
    ],
)
def test_a_setting_that_an_mmproj_cannot_express_is_refused(folder, place, changes, message):
    edit(folder, place, changes)
    with pytest.raises(UnsupportedError, match=message):
        converted(folder)


@pytest.mark.parametrize(
    ("name", "place", "changes", "message"),
    [
        ("idefics3", "vision_config", {"num_hidden_layers": 3}, "no tensor gives v.blk.2.ln1"),
        ("idefics3", "vision_config", {"num_hidden_layers": 1}, "no tensor like model.vision_model.encoder.layers.1"),
        ("idefics3", PROCESSOR, {"image_mean": [0.5, 0.5]}, "missing or wrong"),
        ("idefics3", "config.json", {"vision_config": None}, "describes no vision tower"),
        ("qwen3vl", "vision_config", {"deepstack_visual_indexes": [0]}, "no tensor like model.visual.deepstack"),
        ("gemma3", "config.json", {"mm_tokens_per_image": 16}, "16 tokens"),
        ("gemma4-small", "vision_config", {"standardize": True}, "no tensor gives v.std_bias"),
    ],
)
def test_a_tower_that_does_not_fit_its_configuration_is_named(folder, place, changes, message):
    edit(folder, place, changes)
    obstacle = mmproj_obstacle(Checkpoint(folder))
    assert isinstance(obstacle, ModelError) and message in str(obstacle)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-unified", "mistral3", "qwen3vlmoe"])
def test_the_names_and_layouts_of_transformers_5_give_the_same_tensors(saved, ours, folder, name):
    saved(f"{name}+vision")[1].save_pretrained(folder, save_original_format=False)
    assert Checkpoint(folder).shapes != Checkpoint(saved(f"{name}+vision")[0]).shapes
    assert tensors_of(converted(folder)) == tensors_of(GgufFile(ours(f"{name}+vision", mmproj=True)))
    assert tensors_of(GgufFile(locate(f"{folder}:F32", no_progress))) == tensors_of(GgufFile(ours(f"{name}+vision")))


@pytest.mark.parametrize("name", ["gemma4-small"])
def test_an_infinite_bound_becomes_the_largest_number(folder):
    name = "model.vision_tower.encoder.layers.0.mlp.up_proj.input_min"
    edit_weights(folder, lambda weights: weights | {name: torch.tensor(-torch.inf, dtype=torch.bfloat16)})
    assert converted(folder).data("v.blk.0.ffn_up.input_min").view("f4") == np.finfo("f4").min


@pytest.mark.parametrize("name", ["qwen35", "gemma4-small", "gemma4-unified", "mistral3"])
def test_a_tower_is_read_a_few_rows_at_a_time(monkeypatch, ours, folder, name):
    expected, sizes, stored = tensors_of(GgufFile(ours(f"{name}+vision", mmproj=True))), [], LazyTensor.stored

    def watched(*arguments):
        whole = stored(*arguments)
        return replace(whole, read=lambda rows: sizes.append(len(rows) * whole.shape[-1]) or whole.read(rows))

    monkeypatch.setattr(LazyTensor, "stored", watched)
    monkeypatch.setattr("gpullm.conversion.rounding._VALUES_AT_A_TIME", 700)
    assert tensors_of(converted(folder)) == expected
    assert max(sizes) < 800  # a piece may begin and end inside a stored row


@pytest.mark.parametrize(("mix", "dtype"), [("BF16", "BF16"), ("F16", "F16"), ("Q4_K_M", "Q8_0")])
def test_only_what_a_matmul_reads_is_rounded(ours, mix, dtype):
    tensors = GgufFile(ours("gemma3+vision", mix, mmproj=True)).tensors
    rounded = {name: entry.dtype for name, entry in tensors.items() if entry.dtype != "F32"}
    matrices = "attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"
    assert rounded == {f"v.blk.{layer}.{matrix}.weight": dtype for layer in (0, 1) for matrix in matrices}


@pytest.mark.parametrize("name", ["idefics3"])
def test_a_conversion_of_version_1_gains_an_mmproj_when_it_is_asked_for(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpullm.conversion.convert.FORMAT_VERSION", 1)
        (model := locate(folder, no_progress)).with_suffix(".json").unlink()
    assert cached.has_vision_tower(folder) and list(model.parent.iterdir()) == [model]

    sound = (path := cached.fetch_mmproj(model, lambda: folder, no_progress)).read_bytes()
    assert cached.fetch_mmproj(model, lambda: pytest.fail("converted again"), no_progress) == path
    path.write_bytes(sound[:-99] + bytes(99))
    assert cached.fetch_mmproj(model, lambda: folder, no_progress).read_bytes() == sound

    assert GgufFile(locate(folder, no_progress)).metadata["gpullm.converter_version"] == 1
    assert list(sources.folder_conversions().values()) == [model]
    assert sources.remove_conversion(model) > len(sound) and not model.parent.exists()


@pytest.mark.parametrize("name", ["idefics3"])
def test_a_change_of_the_processor_deletes_the_cached_mmproj(folder):
    path = cached.fetch_mmproj(locate(folder, no_progress), lambda: folder, no_progress)
    (folder / PROCESSOR).unlink()
    locate(folder, no_progress)
    assert not path.exists()
    assert f"there is no {PROCESSOR}" in str(mmproj_obstacle(Checkpoint(folder)))
