"""A vocabulary whose words begin one another, and in which strings can span tokens."""

import functools

import numpy as np

from gpullm.files import Metadata
from gpullm.sampling import SamplerFactory, SamplingParams
from gpullm.tokenizers import Tokenizer

WORDS = [
    *("a", "ab", "abc", "abd", "b", "ba", "bc", "c", "ca", "cab", "d", "da", "▁", "▁a", "▁ab", "▁abc", "▁b", "▁c"),
    *("x", "xy", "xyz", "y", "z", "yz", ":", "a:", ":b", "*", "**", '"', "#", "##", "d#", "<|im_end|>"),
]
TEXTS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
IDS = {text: token for token, text in enumerate(TEXTS)}
SIZE, EOS, EOT = len(TEXTS), IDS["</s>"], IDS["<|im_end|>"]


def entries(size=SIZE):
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TEXTS + [f"w{token}" for token in range(SIZE, size)],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(WORDS) - 1) + [3] + [1] * (size - SIZE),
        "tokenizer.ggml.eot_token_id": EOT,
        "tokenizer.ggml.add_space_prefix": False,
    }


@functools.cache
def tokenizer(size=SIZE):
    values = entries(size)
    return Tokenizer(Metadata(values | {"tokenizer.ggml.token_type": np.array(values["tokenizer.ggml.token_type"])}))


def start(history=(), constraint=None, *, size=SIZE, metadata=None, **options):
    samplers = SamplerFactory(Metadata({"tokenizer.ggml.eot_token_id": EOT, **(metadata or {})}), tokenizer(size))
    return samplers.start(SamplingParams(**{"seed": 0, **options}), history, constraint)
