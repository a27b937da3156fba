"""llama.cpp's tokenizer, through the C interface that llama-cpp-python exposes."""

import ctypes
import logging
import weakref
from pathlib import Path
from typing import cast

from bench.peer import llama_cpp

_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "separator": "sep"} | {
    f"fim_{part}": f"fim_{part[:3]}" for part in ("prefix", "suffix", "middle", "pad", "repository", "separator")
}


class PeerTokenizer:
    """llama.cpp's tokenizer for a file, with the interface of gpullm's `Tokenizer`."""

    def __init__(self, path: Path) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        loading = llama_cpp.llama_model_default_params()
        loading.vocab_only = True
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), loading)):
            raise RuntimeError(f"llama.cpp cannot load {path}")
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)
        self._tokens = (llama_cpp.llama_token * (1 << 20))()

    def __len__(self) -> int:
        return int(llama_cpp.llama_vocab_n_tokens(self._vocabulary))

    @property
    def special_tokens(self) -> dict[str, int]:
        """The ids of the special tokens that the vocabulary has, by role."""
        found = {role: getattr(llama_cpp, f"llama_vocab_{name}")(self._vocabulary) for role, name in _ROLES.items()}
        return {role: token for role, token in found.items() if token >= 0}

    @property
    def end_tokens(self) -> set[int]:
        """The tokens that end generation."""
        return {token for token in range(len(self)) if llama_cpp.llama_vocab_is_eog(self._vocabulary, token)}

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """Return a text's token ids."""
        data, tokens = text.encode(), self._tokens
        count = llama_cpp.llama_tokenize(
            self._vocabulary, data, len(data), tokens, len(tokens), add_special, parse_special
        )
        if count < 0:
            raise RuntimeError(f"the text has {-count:,} tokens, and there is room for {len(tokens):,}")
        return cast(list[int], tokens[:count])

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """Return the bytes that a token decodes to."""
        piece = ctypes.create_string_buffer(1024)
        size = llama_cpp.llama_token_to_piece(self._vocabulary, token, piece, len(piece), 0, special)
        return piece.raw[:size]
