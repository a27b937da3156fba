"""What the values of `tokenizer.ggml.pre` stand for: how text is cut into words before byte-level BPE."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the last one left, and keeps both matches and gaps
    whole_words_first: bool = False  # a word that is a token is taken as it is, without merging
    adds_bos: bool = False  # where the file does not say


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"

# These two are spelled as in their models' tokenizer.json, since conversion recognises them by that.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

PRE_TOKENIZERS: dict[str, PreTokenizer] = {
    name: pre_tokenizer
    for names, pre_tokenizer in (
        ("default", PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"))),
        ("gpt-2", PreTokenizer((GPT2_WORDS,))),
        ("smollm starcoder refact", PreTokenizer((DIGIT, GPT2_WORDS))),
        ("llama-bpe llama3 llama-v3 falcon3", PreTokenizer((_LLAMA3_WORDS,), whole_words_first=True, adds_bos=True)),
        ("tekken", PreTokenizer((_TEKKEN_WORDS,), whole_words_first=True, adds_bos=True)),
    )
    for name in names.split()
}
