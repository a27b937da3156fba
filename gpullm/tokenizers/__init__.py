"""Tokenizers, from text to token ids and back, built from a GGUF file's metadata alone."""

from gpullm.tokenizers.infill import Infill
from gpullm.tokenizers.tokenizer import Tokenizer, token_array

__all__ = ["Infill", "Tokenizer", "token_array"]
