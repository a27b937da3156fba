"""The recurrent models with no attention."""

from tests.conversion.configs import (
    Case,
)

DECODERS = {
    "mamba": Case(
        "MambaForCausalLM",
        "gpt-2",
        {"hidden_size": 96, "num_hidden_layers": 2, "vocab_size": 408, "bos_token_id": 1, "eos_token_id": 1},
    ),
}
