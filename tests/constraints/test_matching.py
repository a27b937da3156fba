"""Tests of token masks, end tokens and llguidance's limits."""

import json
import string
import sys
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
import pytest
from gguf import TokenType

from gpullm import Tokenizer, UnsupportedError
from gpullm.constraints import Constraints
from gpullm.tokenizers.vocabulary import MAX_TOKEN_BYTES
from tests.constraints.schemas import SCHEMAS
from tests.constraints.walking import END, FIRST_BYTE, IDS, TOKENS, make_tokenizer, random_texts, start


def allowed_texts(constraint, tokens=TOKENS):
    mask = constraint.allowed()
    assert mask.dtype == bool
    return {text for text, is_allowed in zip(tokens, mask, strict=True) if is_allowed}


@pytest.fixture
def constraints():
    return Constraints(make_tokenizer(TOKENS))


def test_every_spelling_is_allowed_and_every_end_token_once_the_text_may_end():
    constraint = start(regex="ab?")
    assert allowed_texts(constraint) == {"a", "<0x61>", "ab"}
    constraint.accept(IDS["a"])
    assert allowed_texts(constraint) == {"b", "<0x62>", "</s>", "<|im_end|>"}
    assert not constraint.is_finished
    constraint.accept(IDS["<|im_end|>"])
    assert constraint.is_finished
    assert allowed_texts(constraint) == {"</s>", "<|im_end|>"}


@pytest.mark.parametrize("source", [{"regex": "(?s).+"}, {"grammar": "root ::= !<[3]> | ."}])
def test_control_tokens_are_not_text_and_user_defined_ones_are(source):
    allowed = allowed_texts(start(**source))
    assert "<think>" in allowed
    assert not allowed & {"<unk>", "<s>", "</s>", "<|tool|>", "<|im_end|>"}


def test_a_character_may_come_byte_by_byte():
    constraint = start(regex="é?")
    constraint.accept(IDS["<0xC3>"])
    assert allowed_texts(constraint) == {"<0xA9>"}
    constraint.accept(IDS["<0xA9>"])
    assert constraint.is_finished


def test_a_wrong_token_or_a_changed_mask_changes_nothing():
    constraint = start(regex="a")
    constraint.allowed()[:] = True
    for token in (IDS["b"], END, -1, len(TOKENS)):
        with pytest.raises(ValueError, match="does not allow"):
            constraint.accept(token)
    constraint.accept(np.int32(IDS["a"]))
    assert constraint.is_finished


def test_a_vocabulary_without_an_end_token_or_most_bytes():
    tokens = dict.fromkeys("ab", TokenType.NORMAL)
    constraints = Constraints(make_tokenizer(tokens))
    finishing, stuck = start(constraints, regex="ac?"), start(constraints, regex="ac")
    for constraint in (finishing, stuck):
        constraint.accept(0)
    assert finishing.is_finished and not stuck.is_finished
    with pytest.raises(UnsupportedError, match="after 1 tokens: no token"):
        stuck.allowed()


def test_llguidance_takes_the_longest_token_that_a_file_may_have():
    """Its trie panics at a longer one."""
    tokens = dict.fromkeys(["a", "b" * MAX_TOKEN_BYTES], TokenType.NORMAL)
    assert start(Constraints(make_tokenizer(tokens)), regex=".*").allowed().tolist() == [True, True]


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_real_vocabularies(name, test_data):
    tokenizer = Tokenizer.from_file(test_data / "vocabs" / f"{name}.gguf")
    constraints, text = Constraints(tokenizer), ' the "Köln" 🙂'
    constraint = start(constraints, regex=text)
    beginnings = [
        bool(piece) and text.encode().startswith(piece) for piece in map(tokenizer.token_bytes, range(len(tokenizer)))
    ]
    assert constraint.allowed().tolist() == beginnings
    for token in tokenizer.encode(text.lstrip() if name == "llama-spm" else text, add_special=False):
        constraint.accept(token)
    assert constraint.is_finished


def test_arguments():
    assert start() is None
    with pytest.raises(ValueError, match="only one of grammar and regex"):
        start(grammar="", regex="")
    for source in ({"json_schema": "{}"}, {"json_schema": int}, {"grammar": b""}, {"regex": 1}):
        with pytest.raises(TypeError, match=f"{next(iter(source))} must be"):
            start(**source)


def test_only_a_constraint_needs_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    constraints = Constraints(make_tokenizer(TOKENS))
    assert start(constraints) is None
    with pytest.raises(UnsupportedError, match="llguidance"):
        start(constraints, regex="a")


def test_threads_share_one_compilation_and_no_state(constraints, monkeypatch):
    compiled, compile_ = [], llguidance.LLMatcher
    monkeypatch.setattr(
        llguidance, "LLMatcher", lambda *given, **named: compiled.append(1) or compile_(*given, **named)
    )
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(
            lambda _: list(random_texts(2, constraints=constraints, json_schema=SCHEMAS["person"])), range(8)
        )
        assert len({json.dumps(texts) for texts in runs}) == 1
    assert len(compiled) == 1


def test_a_changed_schema_is_compiled_anew():
    schema = {"const": 1}
    start(json_schema=schema)
    schema["const"] = 2
    assert allowed_texts(start(json_schema=schema)) == {"<0x32>"}


def limit(monkeypatch, **limits):
    chosen = llguidance.LLParserLimits(**limits)
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **_: chosen)


def test_requests_do_not_use_up_each_other_s_lexer_states(constraints, monkeypatch):
    limit(monkeypatch, max_lexer_states=150)
    assert len(list(random_texts(30, constraints=constraints, regex="[ab]{0,10}a[ab]{10}"))) == 30


def test_another_request_may_use_up_the_lexer_between_a_mask_and_its_token(constraints, monkeypatch):
    limit(monkeypatch, max_lexer_states=110)
    grammar = f'root ::= "{string.ascii_letters}" | "bbc" !<think>'
    waiting, greedy = (start(constraints, grammar=grammar) for _ in range(2))
    waiting.accept(IDS["b"])
    waiting.allowed()
    with pytest.raises(UnsupportedError, match="too large"):
        for byte in string.ascii_letters.encode():
            greedy.accept(FIRST_BYTE + byte)
    waiting.accept(IDS["b"])
    assert allowed_texts(waiting) == {"<0x63>"}


def test_a_limit_fails_one_request_in_silence(constraints, monkeypatch, capfd):
    limit(monkeypatch, max_lexer_states=50)
    constraint, other = (start(constraints, regex="a{0,500}") for _ in range(2))
    with pytest.raises(UnsupportedError, match=r"regex cannot be enforced after .* too large"):
        while not constraint.is_finished:
            constraint.accept(IDS["a"])
    other.accept(IDS["a"])
    assert other.allowed()[END] and start(constraints, regex="a{0,500}").allowed()[END]
    assert capfd.readouterr() == ("", "")
