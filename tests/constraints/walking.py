"""A small vocabulary with the awkward kinds of token, and ways through a constraint on it."""

import functools

import numpy as np
from gguf import TokenType

from gpullm.constraints import Constraints
from gpullm.files import Metadata
from gpullm.tokenizers import Tokenizer

WORDS = ["a", "b", "ab", "ba", "abc", "▁", "▁a", "é", "aé", '{"', '":', '",', '"}', "],", "true", "null", "10", "▁▁"]
TOKENS = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
    **dict.fromkeys(WORDS, TokenType.NORMAL),
    "<think>": TokenType.USER_DEFINED,
    "</think>": TokenType.USER_DEFINED,
    "<|tool|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.CONTROL,
}
IDS = {text: index for index, text in enumerate(TOKENS)}
END, FIRST_BYTE = IDS["</s>"], IDS["<0x00>"]


def make_tokenizer(tokens, **others):
    keys = {"model": "llama", "tokens": list(tokens), "token_type": np.array(list(tokens.values())), **others}
    return Tokenizer(Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()}))


@functools.cache
def _constraints():
    return Constraints(make_tokenizer(TOKENS))


def start(constraints=None, **source):
    return (constraints or _constraints()).start(**{"json_schema": None, "grammar": None, "regex": None, **source})


def is_valid(text, schema):
    """Return whether a schema's grammar accepts a text, and any final check passes it."""
    check = start(json_schema=schema).check
    return accepts(text, json_schema=schema) and not (check and check.violation(text))


def accepts(text, **source):
    """Return whether a constraint accepts a text.

    `text` is a string, which is fed byte by byte, or a list of tokens by their texts in the vocabulary.
    """
    constraint = start(**source)
    tokens = [FIRST_BYTE + byte for byte in text.encode()] if isinstance(text, str) else [IDS[name] for name in text]
    for token in tokens:
        if not constraint.allowed()[token]:
            return False
        constraint.accept(token)
    return bool(constraint.allowed()[END])


_PIECES = list(map(make_tokenizer(TOKENS).token_bytes, range(len(TOKENS))))
# What closes a string, a list or the text is likely, so that walks end.
_WEIGHTS = np.array([25.0 if piece in (b'"', b"}", b"]", b",", b"") else 1.0 for piece in _PIECES])


def random_texts(count, **source):
    random = np.random.default_rng(0)
    for _ in range(count):
        constraint, text = start(**source), b""
        while not constraint.is_finished:
            sums = (constraint.allowed() * _WEIGHTS).cumsum()
            token = int(np.searchsorted(sums, random.random() * sums[-1]))
            constraint.accept(token)
            text += _PIECES[token]
            assert len(text) < 5000
        yield text.decode()
