"""What a GGUF file could not express, and checkpoints that disagree with themselves."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from gpullm import ModelError, UnsupportedError
from gpullm.conversion.convert import convert, converted_metadata
from gpullm.conversion.recoding import Options
from gpullm.files.checkpoint import Checkpoint, ModelFolder
from gpullm.progress import no_progress
from tests.conversion.configs import edit_json
from tests.conversion.configs.routed import LLAMA4


@pytest.fixture
def folder(saved, name, tmp_path):
    return shutil.copytree(saved(name)[0], tmp_path / "model")


def assert_refused(folder, error, message):
    with pytest.raises(error, match=message) as caught:
        convert(Checkpoint(folder), folder.with_name("model.gguf"), "F32", Options(threads=1), no_progress)
    assert str(caught.value).count(str(folder)) == 1
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama3", {"model_type": "bloom"}, "model type 'bloom'; the choices are bert, "),
        ("llama3", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic"}}, "rope scaling 'dynamic'"),
        ("llama3", {"quantization_config": {"quant_method": "awq"}}, "quantized by awq"),
        ("llama3", {"quantization_config": {"bits": 4, "group_size": 64}}, "weights that are quantized"),
        ("mistral-small", {"text_config": {"model_type": "mistral4"}}, "a mistral3 around a mistral4"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen3-embedder", {"is_causal": False}, "is_causal is False"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3moe", {"mlp_only_layers": [0]}, r"mlp_only_layers is \[0\]"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type is 'per_head'"),
        ("llama4", {"text_config": LLAMA4 | {"use_qk_norm": False}}, "use_qk_norm is False, and not True"),
        ("llama4", {"text_config": LLAMA4 | {"no_rope_layers": [1, 0, 1, 0]}}, r"no_rope_layers is \[1, 0"),
        ("gemma2", {"query_pre_attn_scalar": 224}, "query_pre_attn_scalar of 224, where GGUF implies 32"),
        ("gemma4-experts", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4-experts", {"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ("mamba2", {"time_step_limit": [0.001, 0.1]}, r"time_step_limit is \[0.001, 0.1\]"),
        ("nemotron_h", {"hybrid_override_pattern": "M*-E"}, "feed-forwards differ from layer to layer"),
        ("lfm2moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor is 2.0"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
        ("gpt-oss", {"layer_types": ["full_attention"] * 2}, "layer_types do not alternate"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "head of a BertForTokenClassification"),
        ("nomic-bert", {"moe_every_n_layers": 2}, "moe_every_n_layers is 2"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "a T5EncoderModel"),
    ],
)
def test_what_gguf_cannot_express_is_refused_without_the_weights(folder, change, message):
    edit_json(folder / "config.json", **change)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedError, match=message):
        converted_metadata(ModelFolder(folder))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama3", {"hidden_size": None}, "hidden_size is missing"),
        ("llama3", {"num_hidden_layers": -1}, "num_hidden_layers must be a whole number"),
        ("llama3", {"num_hidden_layers": 3}, "2 layers, but config.json has 3"),
        ("llama3", {"num_hidden_layers": 1}, "2 layers, but config.json has 1"),
        ("llama3", {"vocab_size": 10}, "vocab_size is 10"),
        ("llama3", {"vocab_size": 500}, r"\[407, 96\], but config.json implies 500 rows"),
        ("llama3", {"head_dim": 20}, "implies heads of 20"),
        ("llama3", {"rope_parameters": 3}, "missing or wrong"),
        ("mixtral", {"num_local_experts": 4}, "exists for 5 experts"),
        ("qwen3", {"tie_word_embeddings": False}, "there is no lm_head"),
        ("qwen35moe", {"layer_types": ["linear_attention"]}, "for each of 4 layers"),
        ("nemotron_h", {"hybrid_override_pattern": "M*-X"}, "each layer must be one of"),
        ("granitehybrid", {"layer_types": ["mamba"]}, "mamba or attention for each of 2 layers"),
        ("mamba2", {"n_groups": 5}, "implies 192 values in 5 equal parts"),
        ("cross-encoder", {"architectures": ["BertModel"]}, "ForSequenceClassification in its architectures"),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(folder, change, message):
    edit_json(folder / "config.json", **change)
    assert_refused(folder, ModelError, message)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "error", "message"),
    [
        ("qwen3", "score.weight", torch.ones(1, 96), ModelError, "a qwen3 has no tensor like score.weight"),
        ("qwen3", "model.norm.weight", torch.ones(96).to(torch.float8_e4m3fn), UnsupportedError, "which is F8_E4M3"),
        ("qwen3", "model.norm.weight", torch.ones(()), ModelError, r"the shape \[\]"),
        ("qwen3", "norm.weight", torch.ones(96), ModelError, "are both output_norm.weight"),
        ("qwen3", "model.embed_tokens.weight", None, ModelError, "no token embeddings"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w1.weight", None, ModelError, "for 4 experts"),
        ("gpt-oss-mxfp4", "model.layers.0.mlp.experts.down_proj_scales", None, ModelError, "no tensor .*_scales"),
    ],
)
def test_a_tensor_that_does_not_belong_or_is_missing_is_named(folder, tensor, value, error, message):
    weights = safetensors.torch.load_file(folder / "model.safetensors") | {tensor: value}
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert_refused(folder, error, message)


@pytest.mark.parametrize("name", ["bert"])
def test_modules_of_sentence_transformers_that_would_be_lost_are_refused(folder):
    edit_json(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    assert_refused(folder, UnsupportedError, "pooling by 'max_tokens and cls_token'")
    (folder / "modules.json").write_text(json.dumps([{"path": "2_CNN", "type": "sentence_transformers.models.CNN"}]))
    assert_refused(folder, UnsupportedError, "the CNN module")


@pytest.mark.parametrize("name", ["mixtral"])
def test_a_tokenizer_in_only_its_older_files_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    assert_refused(folder, ModelError, "there is no tokenizer.json")
