"""llama.cpp's tokenizer, through the C interface that llama-cpp-python exposes."""

import ctypes
import logging
import weakref
from collections.abc import Sequence
from pathlib import Path

from bench.peer import llama_cpp


class PeerTokenizer:
    """It has the `encode`, `decode` and `end_tokens` of gpullm's `Tokenizer`."""

    def __init__(self, path: Path) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        loading = llama_cpp.llama_model_default_params()
        loading.vocab_only = True
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), loading)):
            raise RuntimeError(f"llama.cpp cannot load {path}")
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        self.vocabulary = llama_cpp.llama_model_get_vocab(model)
        self._tokens = (llama_cpp.llama_token * (1 << 21))()

    @property
    def end_tokens(self) -> set[int]:
        tokens = range(llama_cpp.llama_vocab_n_tokens(self.vocabulary))
        return {token for token in tokens if llama_cpp.llama_vocab_is_eog(self.vocabulary, token)}

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        data, tokens = text.encode(), self._tokens
        count = llama_cpp.llama_tokenize(
            self.vocabulary, data, len(data), tokens, len(tokens), add_special, parse_special
        )
        if count < 0:
            raise RuntimeError(f"the text has {-count:,} tokens, and there is room for {len(tokens):,}")
        return list(tokens[:count])

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        listed, text = (llama_cpp.llama_token * len(tokens))(*tokens), ctypes.create_string_buffer(1024 * len(tokens))
        size = llama_cpp.llama_detokenize(self.vocabulary, listed, len(tokens), text, len(text), False, special)
        return text.raw[:size].decode(errors="replace")
