"""Tests of encoding, decoding and special tokens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import TokenType

from bench.vocabularies import SCHEMES
from gpullm import ModelError, Tokenizer, UnsupportedError
from gpullm.files import GgufFile, Metadata
from gpullm.tokenizers import word_cache
from tests.tokenizers.llama_cpp_ids import family, made_for
from tests.tokenizers.samples import TEXTS, make_tokenizer, random_texts, small

LOSSLESS = "gpt2", "gemma4", "llama", "rwkv"
TINY = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ("<s>", "<|eot_id|>", "<think>", "<think>!", "a", "b", "ab", *"<s>"),
    "token_type": np.array([3, 1, 4, 4, 1, 1, 1, 1, 1, 1]),
    "merges": ("a b",),
    "bos_token_id": 0,
}


def tiny(**changes):
    return make_tokenizer(TINY, **changes)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("character", "a\n")
def test_a_long_run_of_one_character_comes_back(scheme, character):
    tokenizer, text = make_tokenizer(small(scheme)), character * 200_000
    is_dropped = character == "\n" and scheme not in LOSSLESS
    assert tokenizer.decode(tokenizer.encode(text)) == ("" if is_dropped else text)


@pytest.mark.parametrize(
    ("pre", "character"),
    [("superbpe", "7"), ("tekken-num3", "7"), ("afmoe", "7"), ("jais-2", " "), ("deepseek-llm", " "), ("gpt-4o", "É")],
)
def test_patterns_that_look_ahead_get_through_a_long_run(pre, character):
    tokenizer, text = make_tokenizer(made_for(pre)), character * 50_000 + "x"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("scheme", LOSSLESS)
def test_random_text_comes_back(scheme):
    tokenizer = make_tokenizer(small(scheme))
    for text in random_texts(1, 300):
        assert tokenizer.decode(tokenizer.encode(text)) == (
            text if scheme in ("gpt2", "rwkv") else text.replace("▁", " ")
        )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_threads_share_a_tokenizer_while_it_forgets_words(scheme, monkeypatch):
    expected = list(map(make_tokenizer(small(scheme)).encode, TEXTS))
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 5)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(make_tokenizer(small(scheme)).encode, TEXTS)) == expected


def test_sentence_piece_adds_bos_and_a_space_after_each_special_token(test_data):
    tokenizer = Tokenizer.from_file(test_data / "vocabs" / "llama-spm.gguf")
    assert tokenizer.encode("Hello</s>Hello") == [1, 15043, 2, 15043]
    assert tokenizer.encode("Hello", add_special=False, continues=True) == [10994]
    assert tokenizer.encode("") == [1]
    assert tokenizer.token_bytes(15043) == b" Hello"


def test_gemma_4_goes_by_its_merges_and_takes_a_run_of_newlines_whole():
    keys = {
        "tokens": ("<bos>", "a", "b", "c", "ab", "bc", "\n", "\n\n", "\n\n\n"),
        "scores": np.array([0, 0, 0, 0, -1, -9, 0, -1, -99.0]),
        "merges": ("b c", "a b", "\n \n"),
        "bos_token_id": 0,
    }
    tokenizer = make_tokenizer(keys, model="gemma4")
    assert tokenizer.encode("a\n\n\nb") == [0, 1, 8, 2]
    assert tokenizer.encode("abc") == [0, 1, 5]
    assert make_tokenizer(keys, model="llama", add_space_prefix=False).encode("abc") == [0, 4, 3]


def test_control_tokens_are_parsed_only_on_request_and_the_longest_goes_first():
    assert tiny().encode("<s>ab<think>!<think>") == [0, 6, 3, 2]
    assert tiny().encode("<s><think>", parse_special=False) == [7, 8, 9, 2]
    assert tiny().decode([0, 6, 2]) == "ab<think>"
    assert tiny().decode([0, 6, 2], special=True) == "<s>ab<think>"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_scheme_builds_a_control_token_from_text(scheme):
    keys = small(scheme, texts=("xyz",))
    control, kinds = keys["tokens"].index("yz"), keys["token_type"].copy()
    kinds[control] = 3
    tokenizer = make_tokenizer(keys, token_type=kinds, pre="llama-bpe")
    assert control in tokenizer.encode("yz")
    tokens = tokenizer.encode("yz", parse_special=False)
    assert control not in tokens
    assert tokenizer.decode(tokens) == "yz"


def test_the_frames_of_gpt_oss_are_shown_but_a_user_cannot_write_them():
    tokenizer, text = make_tokenizer(family("gpt-oss")), "<|end|><|start|>"
    frames, plain = tokenizer.encode(text), tokenizer.encode(text, parse_special=False)
    assert (len(frames), len(plain)) == (2, len(text))
    assert tokenizer.decode(frames) == tokenizer.decode(plain) == text
    assert tokenizer.end_tokens.isdisjoint(frames)


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("is_added", [False, True])
def test_there_is_exactly_one_bos_if_either_side_asks(is_written, is_added):
    assert tiny(add_bos_token=is_added).encode("<s>" * is_written + "ab") == [0] * (is_written or is_added) + [6]
    assert tiny(add_bos_token=is_added).encode("ab", add_special=False) == [6]


def test_a_role_comes_from_its_key_then_from_the_older_key_then_from_the_text():
    keys = family("qwen")
    assert make_tokenizer(keys, fim_pre_token_id=50, prefix_token_id=60).special_tokens["fim_prefix"] == 50
    assert make_tokenizer(keys, prefix_token_id=60).special_tokens["fim_prefix"] == 60
    assert keys["tokens"][make_tokenizer(keys).special_tokens["fim_prefix"]] == "<|fim_prefix|>"


def test_a_turn_may_end_with_another_token_than_eos():
    tokenizer = tiny(eos_token_id=0, eom_token_id=5)
    assert tokenizer.end_tokens == {0, 1, 5}
    assert tokenizer.special_tokens == {"bos": 0, "eos": 0, "eot": 1, "eom": 5}
    assert tokenizer.encode("b", parse_special=False) == [5]


@pytest.mark.parametrize("model", ["gpt2", "gemma4"])
def test_a_byte_without_a_token_is_warned_of(model, caplog):
    assert tiny(model=model).encode("abc", add_special=False) == [6]
    assert "no token for the byte 0x63" in caplog.text


def test_a_missing_pre_tokenizer_is_known_by_the_vocabulary_or_else_refused(test_data):
    metadata, text = GgufFile(test_data / "vocabs" / "gpt-2.gguf").metadata, "It's 1234567 (so)."
    for name in (None, "default"):
        assert Tokenizer(metadata.overridden({"tokenizer.ggml.pre": name})).encode(text) == Tokenizer(metadata).encode(
            text
        )
    with pytest.raises(UnsupportedError, match=r"does not name its pre-tokenizer.*metadata_overrides"):
        tiny(pre=None)


@pytest.mark.parametrize("text", ["<start_of_turn>", "<|im_start|>", "<|turn>", "<turn|>", "[INST]", "<｜User｜>"])
def test_a_turn_marker_is_a_control_token_whatever_its_type(text):
    keys = small("llama", (text, "<think>", "<b>"))
    kinds = np.array(keys["token_type"])
    tokens = [keys["tokens"].index(one) for one in (text, "<think>", "<b>")]
    kinds[tokens] = TokenType.NORMAL
    tokenizer = make_tokenizer(keys, token_type=kinds)
    assert [token in tokenizer.encode(f"{text}<think><b>") for token in tokens] == [True, True, False]
    assert [token in tokenizer.encode(f"{text}<think>", parse_special=False) for token in tokens[:2]] == [False, True]


def test_rwkv_refuses_a_byte_without_a_token_unless_it_has_an_unknown_one():
    assert tiny(model="rwkv", unknown_token_id=0).encode("abc") == [6, 0]
    with pytest.raises(UnsupportedError, match="no token for the byte 0x63"):
        tiny(model="rwkv").encode("abc")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pre": "other"}, UnsupportedError, "unknown pre-tokenizer 'other'.*metadata_overrides"),
        ({"model": "other"}, UnsupportedError, "unknown tokenizer 'other'"),
        ({"metaspace.prepend_scheme": "last"}, UnsupportedError, "prepend_scheme is 'last'"),
        ({"tokens": ()}, ModelError, "tokens must be an array of at least one string"),
        ({"eos_token_id": 10}, ModelError, "eos_token_id must be a whole number from 0 to 9"),
        ({"fim_sep_token_id": 10}, ModelError, "fim_sep_token_id must be a whole number from 0 to 9"),
        ({"bos_token_id": None, "add_bos_token": True}, ModelError, "bos_token_id is needed"),
        ({"model": "bert"}, ModelError, "unknown_token_id is needed"),
        ({"model": "none"}, ModelError, "llama.vocab_size is missing"),
        ({"merges": ("b a",)}, ModelError, "merges joins.*`ba`"),
        ({"merges": ("<think>! <think>!",)}, ModelError, "merges joins"),
        ({"merges": ("ab",)}, ModelError, "two tokens with a space"),
        ({"merges": None}, ModelError, "merges is missing"),
        ({"tokens": (*TINY["tokens"][:-1], "\udcff")}, ModelError, "not valid UTF-8"),
        ({"model": "t5", "scores": np.full(10, np.nan)}, ModelError, "finite numbers"),
        ({"model": "rwkv", "tokens": (*TINY["tokens"][:-1], "a" * 1025)}, ModelError, "one of length 1,025"),
        ({"model": "llama", "tokens": (*TINY["tokens"][:-1], "🦙" * 257)}, ModelError, "one of length 1,028"),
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
    with pytest.raises(TypeError, match="the second text must be a string"):
        tiny().encode_pair("a", None)
    with pytest.raises(ValueError, match="token id -1 at position 1 is out of range"):
        tiny().decode([4, -1])


def test_t5_s_sentinels_are_there_though_llama_cpp_s_converter_writes_padding():
    tokens = ("<pad>", "</s>", "<unk>", "▁", *map(str, range(4, 32000)), *(f"[PAD{at}]" for at in range(32000, 32128)))
    keys = {"tokenizer.ggml.model": "t5", "tokenizer.ggml.tokens": tokens, "general.architecture": "t5"}
    assert Tokenizer(Metadata(keys)).encode("<extra_id_0><extra_id_99>") == [32099, 32000, 1]
