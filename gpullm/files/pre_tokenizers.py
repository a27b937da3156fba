"""The pre-tokenizers that `tokenizer.ggml.pre` names: how text is split into words before BPE.

The patterns are for the `regex` package. Those of the models that conversion knows are spelled as in tokenizer.json,
since it recognises them by that, and takes the first name that fits. For DeepSeek's, see `respelled_as`.
The others cut where llama.cpp cuts, and take linear time on long runs of digits or white space.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple


class PreTokenizer(NamedTuple):
    """One pre-tokenizer's split patterns, and the tokenizer settings that its name implies."""

    patterns: tuple[str, ...]  # each cuts the pieces that the last one left, and keeps both matches and gaps
    alphabet: Literal["bytes", "characters", "marked spaces"] = "bytes"  # the last is characters, with ▁ for a space
    ignore_merges: bool = False  # a word that is a token is taken as it is, without merging
    whole_newlines: bool = False  # the same, but only for a run of newlines
    rewrite: tuple[str, str] | None = None  # a pattern and its replacement, before any cut
    uses_unknown: bool = False  # for a character without a token, in place of its bytes
    drops_spaces: bool = False
    first_role: str | None = None  # "bos", if a prompt starts with it even where the file says not to
    # Defaults for the keys that a file lacks:
    adds: tuple[str, ...] = ()
    has_bos: bool = True
    lowercase: bool = False


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASE_FORMS = {
    _CONTRACTION: "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))",
    _UPPER: r"[\p{L}\p{M}--a-z]",
    _LOWER: r"[\p{L}\p{M}--A-Z]",
}


def as_llama_cpp_reads(pattern: str) -> str:
    """Return a pattern as llama.cpp interprets it, with case known only for ASCII letters."""
    for spelled, read in _ASCII_CASE_FORMS.items():
        pattern = pattern.replace(spelled, read)
    return pattern


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS, _MARKED_LETTERS = rf"{_LEAD}\p{{L}}+", rf"{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WITH_CONTRACTION = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
_DIGITS, _THREE_DIGITS = r"\p{N}+", r"\p{N}{1,3}"
_FIRST_THOUSANDS, _LATER_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))", r"(?<=\p{N})\p{N}{3}"
_PUNCTUATION, _PUNCTUATION_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_LINES = r"[^\n]+|\n+"


def _words(
    letters: str = f"{_CONTRACTION}|{_LETTERS}",
    digits: str = DIGIT,
    punctuation: str = _PUNCTUATION,
    whitespace: str = _WHITESPACE,
) -> str:
    """Return Qwen 2's pattern with some parts replaced, which is what most patterns are."""
    return "|".join((letters, digits, punctuation, whitespace))


_QWEN2, _LLAMA3 = _words(), _words(digits=_THREE_DIGITS)
_QWEN35 = _words(f"{_CONTRACTION}|{_MARKED_LETTERS}", punctuation=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN, _GPT4O = (
    _words(_CASED, DIGIT, _PUNCTUATION_AND_SLASHES),
    _words(_CASED_WITH_CONTRACTION, _THREE_DIGITS, _PUNCTUATION_AND_SLASHES),
)
_TEKKEN_THOUSANDS = _words(_CASED, f"{_LATER_THOUSANDS}|{_FIRST_THOUSANDS}", _PUNCTUATION_AND_SLASHES)
_UNCASED_WITH_CONTRACTION = f"{_MARKED_LETTERS}{_CONTRACTION}?"
_AFTER_THOUSANDS = rf"{_LATER_THOUSANDS}|\P{{N}}*+{_FIRST_THOUSANDS}|\P{{N}}+"
_BLOOM = r" ?[^()\s|.,!?…。，、।۔،]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff--\s]+"
_DEEPSEEK_LETTERS = (  # those with a case, but for some blocks
    r"\s?[\p{Lu}\p{Ll}\p{Lt}\u0295--[\u0557-\u0588\u10c6-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    r"\U00010500-\U000105ff\U00010d00-\U00010dff\U00016e40-\U0001dfff]]+"
)
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~！-／：-～‘-‟、。]+"
_AFMOE_ASIAN = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ufaff"
    r"\uff65-\uff9f]+"
)
_YOUTU_ASIAN = (
    rf"[\uac00-\ud7a3\u3131-\u318e]+|[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_HAN = r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f]"
_KIMI = _words(rf"{_HAN}+|{_LEAD}[\p{{L}}--{_HAN}]+{_CONTRACTION}?", _THREE_DIGITS)
_JAIS2_WHITESPACE = (
    r"(?<![^\S\r\n])\s*[\r\n]+|(?:\s{512}|\s{256}|\s{128}|\s{64}|\s{32}|\s{16}|\s{8}|\s{4}|\s\s?)(?!\S)|\s"
)
_EXAONE = _words(
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}(?:[\p{{L}}\p{{M}}]| \p{{L}})*", punctuation=r" ?[^\s\p{L}\p{N}]+[\r\n/]?"
)
_CHAMELEON = "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2_WORDS
_SUPERBPE_THOUSANDS = r"(?<=\G[0-9]{3})(?=[0-9]{3})|(?<![0-9]{3})(?=(?:[0-9]{3})++(?![0-9]))"

_BOS = ("bos",)

PRE_TOKENIZERS: dict[str, PreTokenizer] = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, _DIGITS, "[0-9]{3}")),
        "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum modern-bert jina-es jina-de jina-v2-es jina-v2-de "
        "exaone4 trillion granite-docling": PreTokenizer((GPT2_WORDS,)),
        "roberta-bpe jina-v1-en jina-v2-code": PreTokenizer((GPT2_WORDS,), adds=("sep",)),
        "smollm command-r mellum2 starcoder refact codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2_WORDS)),
        "chameleon": PreTokenizer(_CHAMELEON, adds=_BOS),
        # Like Llama 3
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": (
            PreTokenizer((_LLAMA3,), ignore_merges=True, adds=_BOS)
        ),
        "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True, has_bos=False),
        "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
        "chatglm-bpe": PreTokenizer((_LLAMA3,), has_bos=False),
        "jais-2": PreTokenizer((_words(digits=_THREE_DIGITS, whitespace=_JAIS2_WHITESPACE),)),
        "k2-horizon": PreTokenizer((_words(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+", _THREE_DIGITS),)),
        "minicpm5": PreTokenizer((_THREE_DIGITS, _words(digits=_DIGITS)), ignore_merges=True),
        "kimi-k2": PreTokenizer((_KIMI,)),
        # Like Qwen 2
        "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe "
        "stablelm2 megrez": PreTokenizer((_QWEN2,)),
        "qwen35": PreTokenizer((_QWEN35,)),
        "laguna": PreTokenizer((_LINES, _QWEN2)),
        "seed-coder": PreTokenizer((_words(punctuation=r" ?[^\s\p{L}\p{N}]+"),)),
        "ufakzeka": PreTokenizer((_words(_LETTERS),)),
        "exaone-moe": PreTokenizer((_EXAONE,)),
        # Like GPT-4o
        "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
        "granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignore_merges=True),
        "inkling2": PreTokenizer((_GPT4O,), ignore_merges=True, has_bos=False),
        "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, adds=_BOS),
        "tekken-num3": PreTokenizer((_TEKKEN_THOUSANDS,), ignore_merges=True, adds=_BOS),
        "nemotron-3.5-embed": PreTokenizer(
            (_TEKKEN,), ignore_merges=True, rewrite=(r"([\[<])\u200c", r"\1"), adds=_BOS
        ),
        "tiny_aya cohere2moe": PreTokenizer(
            (_AFTER_THOUSANDS, _words(_UNCASED_WITH_CONTRACTION, _THREE_DIGITS, _PUNCTUATION_AND_SLASHES))
        ),
        "youtu": PreTokenizer(
            (_YOUTU_ASIAN, _words(_UNCASED_WITH_CONTRACTION, DIGIT, _PUNCTUATION_AND_SLASHES)), ignore_merges=True
        ),
        "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, f"{_UNCASED_WITH_CONTRACTION}|{_SYMBOLS}|{_WHITESPACE}")),
        # Like DeepSeek
        "deepseek-llm": PreTokenizer(
            (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"(?<!\s)\s++\Z", _DEEPSEEK_ASIAN, _DIGITS)
        ),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, DIGIT)),
        "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": (
            PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, f"{_DEEPSEEK_WORDS}|{_SYMBOLS}|{_WHITESPACE}"))
        ),
        "spark2_5": PreTokenizer(
            (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS + r"| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+", DIGIT)
        ),
        "afmoe": PreTokenizer((_AFTER_THOUSANDS, _AFMOE_ASIAN, f"{_DEEPSEEK_WORDS}|{_SYMBOLS}|{_WHITESPACE}")),
        # With few splits
        "bloom gpt3-finnish poro-chat": PreTokenizer((_BLOOM,)),
        "viking": PreTokenizer((_BLOOM, DIGIT)),
        "superbpe": PreTokenizer((_DIGITS, _SUPERBPE_THOUSANDS)),
        "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
        # Character-level
        "gemma4 granite-embed-multi-311m": PreTokenizer(
            (_LINES,), "marked spaces", whole_newlines=True, first_role="bos"
        ),
        "sarvam-moe domyn-small": PreTokenizer((_LINES,), "marked spaces"),
        "mmbert": PreTokenizer(
            (r"\n+|▁[^▁\n]*",),
            "marked spaces",
            whole_newlines=True,
            rewrite=(r"(?m)^(?=[^\n ])", " "),
        ),
        "soprano": PreTokenizer(
            (DIGIT, r"\s+|[\p{L}\p{N}_]+"),
            "characters",
            rewrite=(r"\s+", " "),
            uses_unknown=True,
            lowercase=True,
        ),
        "whitespace": PreTokenizer((" ",), "characters", rewrite=(r"\s+", " "), drops_spaces=True),
    }.items()
    for name in names.split()
}

_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[A-Za-z…]+",
    "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
    r"\s+$",
    "[一-龥\u0800-一가-\ud7ff]+",
)
_DEEPSEEK_V3 = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_PUBLISHED = {
    (*_DEEPSEEK_LLM, DIGIT): "deepseek-llm",
    (*_DEEPSEEK_LLM, _DIGITS): "deepseek-llm",
    (_THREE_DIGITS, "[一-龥\u3040-ゟ゠-ヿ]+", f"{_DEEPSEEK_V3}|{_SYMBOLS}|{_WHITESPACE}"): "deepseek-v3",
}


def respelled_as(patterns: Sequence[str]) -> list[str]:
    """Return the name for patterns of tokenizer.json that `PRE_TOKENIZERS` spells in another way, if there is one.

    Line breaks may be escaped or not. DeepSeek's long list of letters is known by its start.
    """
    escaped = (pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
    abridged = tuple(re.sub(r"µÀ-ÖØ-öø-ƺ[^\]]{100,}", "…", pattern) for pattern in escaped)
    return [_PUBLISHED[abridged]] if abridged in _PUBLISHED else []
