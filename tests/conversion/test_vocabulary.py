"""Tests of the conversion of tokenizer.json."""

import re
import shutil
from base64 import b64encode

import pytest
import tokenizers
import transformers

from gpullm import ModelError, Tokenizer, UnsupportedError
from gpullm.conversion.convert import convert
from gpullm.conversion.recoding import Options
from gpullm.conversion.vocabulary import TokenizerConverter
from gpullm.files import GgufFile, Metadata
from gpullm.files.checkpoint import Checkpoint, ModelFolder
from gpullm.progress import no_progress
from gpullm.tokenizers.bpe import spell_bytes
from tests.checkpoints import TEXT, VOCABULARY
from tests.conversion.cases import CASES
from tests.conversion.configs import edit_json
from tests.conversion.vocabularies import BYTE_LEVEL, VOCABULARIES

SAMPLES = [
    "Objects are 12345 things,  naïve nai\u0308ve 東京 🦙\n\tand so on. It's O'K/\n",
    "x<think>a<|im_end|>\n",
    TEXT[0],
]


@pytest.mark.parametrize("name", [*{case.vocabulary: name for name, case in CASES.items()}.values(), "gemma3"])
def test_a_converted_vocabulary_gives_transformers_ids(saved, ours, name):
    original, tokenizer = transformers.AutoTokenizer.from_pretrained(saved(name)[0]), Tokenizer.from_file(ours(name))
    assert [tokenizer.encode(text) for text in SAMPLES] == [original.encode(text) for text in SAMPLES]
    assert tokenizer.eos_token == (original.sep_token_id if original.eos_token is None else original.eos_token_id)


@pytest.mark.parametrize("name", ["bert", "roberta", "mpnet", "modern-bert", "xlm-r-reranker"])
def test_a_pair_of_texts_is_joined_as_in_transformers(saved, ours, name):
    original, pair = transformers.AutoTokenizer.from_pretrained(saved(name)[0]), ("A name", "Objects are data.")
    assert Tokenizer.from_file(ours(name)).encode_pair(*pair)[0] == original.encode(*pair)


@pytest.mark.parametrize("name", ["bert", "qwen2"])
def test_added_tokens_and_long_words_give_transformers_ids(saved, tmp_path, name):
    shutil.copytree(saved(name)[0], folder := tmp_path / "model")
    original = transformers.AutoTokenizer.from_pretrained(folder)
    sides = {"[E1]": {}, "covid-19": {"lstrip": True}, "<end>": {"rstrip": True}}
    original.add_tokens([transformers.AddedToken(text, normalized=False, **own) for text, own in sides.items()])
    original.save_pretrained(folder)
    convert(Checkpoint(folder), tmp_path / "model.gguf", "F32", Options(threads=1), no_progress)
    text = f"the [E1]  covid-19 <end> \n in {'a' * 100} {'a' * 101}"
    assert Tokenizer.from_file(tmp_path / "model.gguf").encode(text) == original.encode(text)


def test_kimi_s_vocabulary_is_read_from_tiktoken_s_ranks(saved, tmp_path):
    shutil.copytree(saved("deepseek-v3")[0], folder := tmp_path / "model")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (folder / "tokenizer.json").unlink()
    added = {index: {"content": token.content} for index, token in original.get_added_tokens_decoder().items()}
    bytes_of = {spell_bytes(bytes([byte])): byte for byte in range(256)}
    ranks = [(bytes(map(bytes_of.get, text)), rank) for text, rank in original.get_vocab(False).items()]
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\r\n" % (b64encode(data), rank) for data, rank in ranks))
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    edit_json(folder / "config.json", model_type="kimi_k2")
    convert(Checkpoint(folder), tmp_path / "model.gguf", "F32", Options(threads=1), no_progress)
    assert GgufFile(tmp_path / "model.gguf").metadata["tokenizer.ggml.pre"] == "kimi-k2"
    text = " ".join(re.findall("[a-z]+", TEXT[0])) + "<|endoftext|>"  # which both pre-tokenizers cut alike
    ids = Tokenizer.from_file(tmp_path / "model.gguf").encode(text)
    assert ids == original.encode(text, add_special_tokens=False).ids

    (folder / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"each line of tiktoken\.model must be"):
        convert(Checkpoint(folder), tmp_path / "other.gguf", "F32", Options(threads=1), no_progress)


def keys_of(folder):
    edit_json(folder / "config.json")
    return TokenizerConverter(ModelFolder(folder), Metadata({"vocab_size": VOCABULARY})).keys()


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_a_pre_tokenizer_gets_the_name_that_llama_cpp_gives_it(tmp_path, name):
    VOCABULARIES[name](tmp_path)
    assert keys_of(tmp_path)["ggml.pre"] == name


@pytest.mark.parametrize(
    ("name", "stage", "step", "message"),
    [
        ("qwen2", "normalizer", {"type": "Lowercase"}, "Lowercase"),
        ("qwen2", "pre_tokenizer", {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "x+"}}, r"x\+"),
        ("llama", "normalizer", {"type": "NFKC"}, "NFKC"),
        ("llama", "pre_tokenizer", {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "x+"}}, "Split"),
        ("llama", "normalizer", {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}, "Replace"),
        ("t5", "normalizer", {"type": "Replace", "pattern": {"String": "``"}, "content": '"'}, "Replace"),
        ("uncased", "pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
    ],
)
def test_a_step_that_gguf_cannot_express_is_refused(tmp_path, name, stage, step, message):
    VOCABULARIES[name](tmp_path)
    edit_json(tmp_path / "tokenizer.json", **{stage: step})
    with pytest.raises(UnsupportedError, match=message):
        keys_of(tmp_path)


def test_named_chat_templates_are_kept(tmp_path):
    VOCABULARIES["gpt-4o"](tmp_path)
    templates = [{"name": "default", "template": "plain"}, {"name": "tool-use", "template": "tools"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=templates)
    keys = {key: value for key, value in keys_of(tmp_path).items() if key.startswith("chat")}
    assert keys == {"chat_template": "plain", "chat_templates": ["tool_use"], "chat_template.tool_use": "tools"}
