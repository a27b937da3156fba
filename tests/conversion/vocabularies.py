"""Small trained vocabularies, each saved in the files and with the pipeline of a published family."""

import io
import json
from functools import cache, partial

import sentencepiece
import tokenizers
import transformers
from tokenizers import pre_tokenizers, processors

from tests.checkpoints import TEXT, VOCABULARY

_ENDING, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LINES = "\n".join(TEXT).splitlines()


def _cased(ending, digits):
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@cache
def _byte_pairs():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<|endoftext|>", "<|padding|>"]
    tokenizer.train_from_iterator([*TEXT, "yes\nno\n" * 99], 400, special_tokens=special, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def _byte_level(class_name, folder):
    tokenizer = getattr(transformers, class_name)(**_byte_pairs())
    tokenizer.add_tokens(["<think>", "<|fim_prefix|>"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)


def _tiktoken(pattern, folder, *, adds_bos=True):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**_byte_pairs(), ignore_merges=True))
    patterns = [pattern] if isinstance(pattern, str) else pattern
    words = [pre_tokenizers.Split(tokenizers.Regex(one), "isolated") for one in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    opening = [processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])] * adds_bos
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), *opening])
    wrapped = transformers.TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|endoftext|>")
    wrapped.save_pretrained(folder)


def _glm4(folder):
    _tiktoken(_LLAMA3, folder, adds_bos=False)
    tokenizer, opening = transformers.TokenizersBackend.from_pretrained(folder), ["[gMASK]", "<sop>"]
    tokenizer.add_tokens(["<|user|>", *opening], special_tokens=True)
    ids = list(zip(opening, tokenizer.convert_tokens_to_ids(opening), strict=True))
    template = processors.TemplateProcessing("[gMASK] <sop> $A", "[gMASK] <sop> $A $B", ids)
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(folder)


@cache
def _trained(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES), model_writer=model, num_threads=1, minloglevel=2, **settings
    )
    return model.getvalue()


def _sentence_piece(class_name, folder, **settings):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    model = _trained(model_type="bpe", vocab_size=VOCABULARY, byte_fallback=True, **plain, **settings)
    (folder / "tokenizer.model").write_bytes(model)
    getattr(transformers, class_name).from_pretrained(folder, add_bos_token=True).save_pretrained(folder)


def _unigram(folder):
    (folder / "spiece.model").write_bytes(_trained(vocab_size=300, pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0).save_pretrained(folder)


def _xlm_r(folder):
    (folder / "sentencepiece.bpe.model").write_bytes(_trained(vocab_size=300))
    transformers.XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


def _roberta(folder):
    roles = {**dict.fromkeys(("eos_token", "sep_token"), "<|endoftext|>"), "pad_token": "<|padding|>"}
    transformers.RobertaTokenizer(**_byte_pairs(), **roles).save_pretrained(folder)


def _modern_bert(folder):
    tokenizer = transformers.GPT2Tokenizer(**_byte_pairs()).backend_tokenizer
    tokenizer.add_special_tokens(["<s>", "<|padding|>"])
    forms = "<s> $A <|endoftext|>", "<s> $A <|endoftext|> $B <|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(*forms, [("<s>", 0), ("<|endoftext|>", 1)])
    roles = {"cls_token": "<s>", "sep_token": "<|endoftext|>", "pad_token": "<|padding|>"}
    transformers.TokenizersBackend(tokenizer_object=tokenizer, **roles).save_pretrained(folder)


def _word_piece(folder, *, lowercase, class_name="BertTokenizer", **training):
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    tokenizer.train_from_iterator([*TEXT, "naïve naïve"], vocab_size=400, show_progress=False, **training)
    getattr(transformers, class_name)(tokenizer.get_vocab(), do_lower_case=lowercase).save_pretrained(folder)


_LLAMA3 = rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_LLM = [  # with only the first of its letters
    "[\r\n]",
    r"\s?[A-Za-zµÀ-ÖØ-öø-ƺ" + "".join(map(chr, range(0x1BC, 0x230))) + "]+",
    "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
    *(r"\s+$", "[一-龥\u0800-一가-\ud7ff]+", r"\p{N}"),
]
_DEEPSEEK_V3 = [
    *(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+"),
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
_GEMMA = {
    **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"},
    **{"control_symbols": "<mask>", "add_dummy_prefix": False},
}

BYTE_LEVEL = {  # by their `tokenizer.ggml.pre`
    "gpt-2": partial(_byte_level, "GPT2Tokenizer"),
    "qwen2": partial(_byte_level, "Qwen2Tokenizer"),
    "qwen35": partial(_byte_level, "Qwen3_5Tokenizer"),
    "llama-bpe": partial(_tiktoken, _LLAMA3),
    "glm4": _glm4,
    "deepseek-llm": partial(_tiktoken, _DEEPSEEK_LLM),
    "deepseek-v3": partial(_tiktoken, _DEEPSEEK_V3),
    "tekken": partial(_tiktoken, _cased("", r"\p{N}")),
    "gpt-4o": partial(_tiktoken, _cased(f"{_ENDING}?", r"\p{N}{1,3}"), adds_bos=False),
}
VOCABULARIES = BYTE_LEVEL | {
    "llama": partial(_sentence_piece, "LlamaTokenizer"),
    "gemma": partial(_sentence_piece, "GemmaTokenizer", **_GEMMA),
    "t5": _unigram,
    "xlm-r": _xlm_r,
    "roberta": _roberta,
    "modern-bert": _modern_bert,
    "mpnet": partial(
        _word_piece, lowercase=True, class_name="MPNetTokenizer", special_tokens=["<s>", "<pad>", "</s>", "[UNK]"]
    ),
    "uncased": partial(_word_piece, lowercase=True),
    "cased": partial(_word_piece, lowercase=False),
}
