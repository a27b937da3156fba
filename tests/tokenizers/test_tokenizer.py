import numpy as np
import pytest

from gpullm import ModelError, Tokenizer, UnsupportedError
from gpullm.files import GgufFile, Metadata

VOCABULARIES = ["gpt-2", "starcoder", "llama-spm"]
TINY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ("<s>", "<|eot_id|>", "<think>", "<think>!", "a", "b", "ab", *"<s>"),
    "tokenizer.ggml.token_type": np.array([3, 1, 4, 4, 1, 1, 1, 1, 1, 1]),
    "tokenizer.ggml.merges": ("a b",),
    "tokenizer.ggml.bos_token_id": 0,
}


def tiny(**changes):
    entries = TINY | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(Metadata({key: value for key, value in entries.items() if value is not None}))


@pytest.fixture(scope="module", params=VOCABULARIES)
def vocabulary(request, test_data):
    path = test_data / "vocabs" / f"{request.param}.gguf"
    return path, Tokenizer.from_file(path)


def test_llama_cpp_s_own_cases_pass(vocabulary):
    path, tokenizer = vocabulary
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special=False, parse_special=False) == list(map(int, line.split()))
        assert tokenizer.decode(map(int, line.split())) == text


@pytest.mark.parametrize("character", "a\n 7東")
def test_a_long_run_of_one_character_comes_back(vocabulary, character):
    assert vocabulary[1].decode(vocabulary[1].encode(character * 200_000)) == character * 200_000


def test_random_text_comes_back(vocabulary):
    random, tokenizer = np.random.default_rng(0), vocabulary[1]
    for _ in range(300):
        text = "".join(
            random.choice([*"ab '0.\n\r\téß東🦙\u0301\u200d\ufeff", "  ", "'s", " the"], random.integers(30))
        )
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentence_piece_adds_bos_and_a_space_after_each_special_token(test_data):
    tokenizer = Tokenizer.from_file(test_data / "vocabs" / "llama-spm.gguf")
    assert tokenizer.encode("Hello</s>Hello") == [1, 15043, 2, 15043]
    assert tokenizer.encode("") == [1]
    assert tokenizer.token_bytes(15043) == b" Hello"
    metadata = GgufFile(test_data / "vocabs" / "llama-spm.gguf").metadata
    assert Tokenizer(Metadata({**metadata, "tokenizer.ggml.add_space_prefix": False})).encode("Hello") == [1, 10994]


def test_control_tokens_are_parsed_only_on_request_and_the_longest_goes_first():
    assert tiny().encode("<s>ab<think>!<think>") == [0, 6, 3, 2]
    assert tiny().encode("<s><think>", parse_special=False) == [7, 8, 9, 2]
    assert tiny().decode([0, 6, 2]) == "ab<think>"
    assert tiny().decode([0, 6, 2], special=True) == "<s>ab<think>"


def test_there_is_exactly_one_bos_if_either_side_asks():
    assert (
        tiny(add_bos_token=True).encode("ab")
        == tiny(add_bos_token=True).encode("<s>ab")
        == tiny().encode("<s>ab")
        == [0, 6]
    )
    assert tiny(add_bos_token=True).encode("ab", add_special=False) == [6]


def test_a_turn_may_end_with_another_token_than_eos():
    assert tiny(eos_token_id=0, eom_token_id=5).end_tokens == {0, 1, 5}


def test_what_may_change_the_ids_is_warned_of(caplog):
    assert tiny(pre=None).encode("abc") == [6]
    assert "no tokenizer.ggml.pre" in caplog.text
    assert "no token for a byte of 'abc'" in caplog.text


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pre": "other"}, UnsupportedError, "unknown pre-tokenizer 'other'.*metadata_overrides"),
        ({"model": "other"}, UnsupportedError, "unknown tokenizer 'other'"),
        ({"eos_token_id": 10}, ModelError, "eos_token_id must be a whole number from 0 to 9"),
        ({"bos_token_id": None, "add_bos_token": True}, ModelError, "bos_token_id is needed"),
        ({"merges": ("b a",)}, ModelError, "merges joins"),
        ({"token_type": np.ones(3)}, ModelError, "token_type must be an array of 10 numbers"),
    ],
)
def test_a_faulty_vocabulary_is_caught_at_load(changes, error, message):
    with pytest.raises(error, match=message):
        tiny(**changes)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="not valid Unicode"):
        tiny().encode("a\ud800")
    with pytest.raises(TypeError, match="must be a string"):
        tiny().encode(b"ab")
    with pytest.raises(ValueError, match="token id -1 at position 1 is out of range"):
        tiny().decode([4, -1])
