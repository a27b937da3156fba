"""Mamba-2, and the hybrids of attention with it or with short convolutions."""

import json
import re

from tests.conversion.configs import LLAMA2_TOKENS, PLAIN, WIDE_HEADS, Case, rope

_OF_EXPERTS = "expert|moe_|routed|topk|n_group$|mtp_"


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


LFM2 = PLAIN | rope("default") | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}

DECODERS = {
    "mamba2": Case(
        "Mamba2ForCausalLM",
        "llama",
        {"hidden_size": 96, "num_hidden_layers": 2, "vocab_size": 416, "pad_token_id": None, **LLAMA2_TOKENS}
        | {"num_heads": 6, "head_dim": 32, "n_groups": 2, "state_size": 16},
    ),
    "nemotron_h": Case("NemotronHForCausalLM", "tekken", nemotron("M*-M"), as_nvidia_publishes),
    "lfm2": Case("Lfm2ForCausalLM", "llama-bpe", LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.1}),
}
