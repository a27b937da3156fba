"""Most published checkpoints were saved by older releases of transformers, with other spellings and fewer entries."""

import json

import pytest
import transformers

from gpullm.conversion.families import family_of
from gpullm.files.checkpoint import ModelFolder

_SIZES = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 12}
_PLAIN = _SIZES | {"vocab_size": 1000, "num_attention_heads": 32, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
_GROUPED = _PLAIN | {"num_key_value_heads": 8}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
_LONG = {"type": "longrope", "long_factor": [2.0] * 40, "short_factor": [1.0] * 40}
_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = {
    **{"sliding_window": 512, "global_head_dim": 128, "num_global_key_value_heads": 2, "attention_k_eq_v": True},
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
OLDER = [
    _GROUPED | {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    _GROUPED | {"model_type": "llama", "rope_scaling": None, "pretraining_tp": 1},
    _PLAIN | {"model_type": "mistral"},
    _PLAIN | {"model_type": "mistral", "sliding_window": None},
    _PLAIN | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    _GROUPED | {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": _YARN, "sliding_window": 4096},
    _PLAIN | {"model_type": "gemma2", "num_attention_heads": 8},
    {"model_type": "gemma3", "text_config": _SIZES | _GEMMA3},
    _SIZES | _GEMMA3 | {"rope_local_base_freq": 500, "rope_theta": 7e5, "sliding_window_pattern": 4},
    _GROUPED | _GEMMA4 | {"model_type": "gemma4_text"},
    _GROUPED | {"model_type": "phi3", "original_max_position_embeddings": 2048, "rope_scaling": _LONG},
]


@pytest.mark.parametrize("config", OLDER, ids=lambda config: config["model_type"])
def test_an_older_configuration_means_what_transformers_makes_of_it(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    older = family_of(ModelFolder(tmp_path)).settings()
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert older == family_of(ModelFolder(tmp_path)).settings()
