"""Llama, and the models with nearly its block."""

import numpy as np

from tests.conversion.configs import (
    LLAMA2_TOKENS,
    PLAIN,
    STRETCHED,
    TOWER,
    WIDE_HEADS,
    Case,
    edit_json,
    rope,
    wrapped,
)


def _with_sampling(folder, model):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20, repetition_penalty=1.05)


_LLAMA3_ROPE = rope("llama3", **STRETCHED, low_freq_factor=0.25, high_freq_factor=2.0)
_MINISTRAL = WIDE_HEADS | {
    "max_position_embeddings": 128,
    **rope("yarn", **STRETCHED, max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
}
_PHI3_LONG = PLAIN | {
    **{"max_position_embeddings": 256, "original_max_position_embeddings": 16, "partial_rotary_factor": 0.75},
    **rope("longrope", short_factor=np.linspace(1, 2, 6).tolist(), long_factor=np.linspace(1, 9, 6).tolist()),
}

_GRANITE = PLAIN | {
    **{"embedding_multiplier": 3.0, "attention_multiplier": 0.125, "residual_multiplier": 0.6, "logits_scaling": 4.0},
    "tie_word_embeddings": True,
}
_OLMO3 = PLAIN | {
    **{"max_position_embeddings": 128, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "rope_parameters": {
        "sliding_attention": rope("default")["rope_parameters"],
        "full_attention": rope("yarn", **STRETCHED, attention_factor=1.3)["rope_parameters"],
    },
}

DECODERS = {
    "granite": Case("GraniteForCausalLM", "gpt-2", _GRANITE),
    "granitemoe": Case(
        "GraniteMoeSharedForCausalLM", "gpt-2", _GRANITE | {"num_local_experts": 5, "shared_intermediate_size": 64}
    ),
    "smollm3": Case("SmolLM3ForCausalLM", "llama-bpe", PLAIN | {"no_rope_layers": [0, 1]}),
    "olmo2": Case("Olmo2ForCausalLM", "gpt-2", PLAIN),
    "olmo3": Case("Olmo3ForCausalLM", "gpt-2", _OLMO3),
    "glm4": Case("Glm4ForCausalLM", "glm4", WIDE_HEADS | {"eos_token_id": [1, 400]}),
    "llama3": Case("LlamaForCausalLM", "llama-bpe", PLAIN | _LLAMA3_ROPE, _with_sampling),
    "mixtral": Case("MixtralForCausalLM", "llama", PLAIN | LLAMA2_TOKENS | {"num_local_experts": 5}),
    "mistral-small": Case(
        "Mistral3ForConditionalGeneration",
        "tekken",
        wrapped(WIDE_HEADS | {"model_type": "mistral", "sliding_window": None}, TOWER, tie_word_embeddings=False),
    ),
    "ministral": Case("Ministral3ForCausalLM", "tekken", _MINISTRAL),
    "phi3": Case("Phi3ForCausalLM", "llama", PLAIN | LLAMA2_TOKENS | {"sliding_window": 8}),
    "phi3-long": Case("Phi3ForCausalLM", "llama", _PHI3_LONG | LLAMA2_TOKENS),
}
