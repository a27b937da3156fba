"""Builds vocabularies of every tokenizer type from one list of merges, in files that llama.cpp also loads."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import TokenType

from gpullm.files import Metadata, writer
from gpullm.tokenizers.bpe import spell_bytes

SCHEMES = "gpt2", "gemma4", "llama", "bert", "t5", "rwkv"

Merges = Sequence[tuple[str, str]]


def vocabulary(scheme: str, merges: Merges, specials: Iterable[str] = ()) -> dict[str, Any]:
    """Return the keys under `tokenizer.ggml`. The merges are of plain text, and earlier ones make likelier tokens."""
    characters = sorted({part for pair in merges for part in pair if len(part) == 1} | {" ", "\n"})
    pieces = characters + [left + right for left, right in merges]
    keys: dict[str, Any] = {"model": scheme, "unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    kinds = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(("<bos>", "<eos>", *specials), TokenType.CONTROL)
    if scheme in ("gemma4", "llama"):
        kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    every_byte = [bytes([byte]) for byte in range(256)]
    if scheme == "gpt2":
        encoded = [character.encode() for character in characters]
        pairs = [(data[:end], data[end : end + 1]) for data in encoded for end in range(1, len(data))]
        pairs = list(dict.fromkeys(pairs)) + [(left.encode(), right.encode()) for left, right in merges]
        pieces = list(map(spell_bytes, every_byte + [left + right for left, right in pairs]))
        keys |= {"pre": "qwen2", "merges": [" ".join(map(spell_bytes, pair)) for pair in pairs]}
    elif scheme == "rwkv":
        pieces = [repr(data)[2:-1] for data in every_byte + [piece.encode() for piece in pieces]]
    else:
        if scheme == "bert":
            pieces = [f" {character}" for character in characters] + [piece.lower() for piece in pieces]
            keys["seperator_token_id"] = 2
        if scheme in ("bert", "t5"):  # whose trainers see words only
            pieces = [" "] * (scheme == "t5") + [piece for piece in pieces if re.fullmatch(r" ?\S+", piece)]
        pieces = [piece.replace(" ", "▁") for piece in pieces]
    if scheme == "gemma4":
        keys["merges"] = [" ".join(part.replace(" ", "▁") for part in pair) for pair in merges]
    if scheme == "t5":
        keys |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    tokens = list(dict.fromkeys([*kinds, *pieces]))
    return keys | {
        "tokens": tokens,
        "token_type": np.array([kinds.get(token, TokenType.NORMAL) for token in tokens], np.int32),
        "scores": -np.log(np.arange(len(tokens), dtype=np.float32) + 100),
    }


def as_metadata(keys: Mapping[str, Any]) -> Metadata:
    """Return keys as `Metadata`. One with no known prefix goes under `tokenizer.ggml`, and None leaves a key out."""
    return Metadata(
        {
            key if key.startswith(("general.", "tokenizer.", "llama.")) else f"tokenizer.ggml.{key}": value
            for key, value in ({"general.architecture": "llama"} | dict(keys)).items()
            if value is not None
        }
    )


def write_vocabulary(path: Path, keys: Mapping[str, Any]) -> Path:
    """Write a GGUF file that has these keys and no tensors, and return its path."""
    entries = {key: writer.encoded(_plain(value)) for key, value in as_metadata(keys).items()}
    writer.write(path, entries, [], gguf.GGUF_DEFAULT_ALIGNMENT)
    return path


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.itemsize == 1 else value.tolist()
    return list(value) if isinstance(value, tuple) else value
