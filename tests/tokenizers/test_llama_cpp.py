"""Tests of token ids against llama.cpp's."""

import functools

import numpy as np
import pytest
from gguf import TokenType

from gpullm import Tokenizer
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS
from gpullm.tokenizers.bpe import spell_bytes
from tests.tokenizers import llama_cpp_ids as cases
from tests.tokenizers.llama_cpp_ids import digest, stored
from tests.tokenizers.samples import TEXTS, make_tokenizer


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "llama-spm", "bert-bge"])
def test_its_own_cases_pass(name, test_data):
    path = test_data / "vocabs" / f"{name}.gguf"
    tokenizer = Tokenizer.from_file(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special=False, parse_special=False) == list(map(int, line.split()))
        assert name == "bert-bge" or tokenizer.decode(map(int, line.split())) == text


@pytest.mark.parametrize("name", cases.VARIANTS)
def test_each_scheme_gives_its_ids_and_bytes(name):
    keys, texts = cases.variant(name)
    assert cases.variant_digests(make_tokenizer(keys), texts) == stored()[f"variants: {name}"]


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_special_tokens_are_found_and_end_generation_as_there(name):
    assert cases.family_facts(make_tokenizer(cases.family(name)), name) == stored()[f"families: {name}"]


def test_no_pre_tokenizer_is_missing():
    assert {key.removeprefix("pre: ") for key in stored() if key.startswith("pre: ")} == set(PRE_TOKENIZERS)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_on_a_vocabulary_that_shows_every_cut(name):
    tokenizer = make_tokenizer(cases.made_for(name))
    assert digest(list(map(tokenizer.encode, TEXTS))) == stored()[f"pre: {name}"]["made"]


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_on_a_real_vocabulary(name, test_data):
    keys, original_ids = within_reach(test_data, cases.real_file(name))
    tokenizer = make_tokenizer(cases.relabelled(keys, name))
    ids = [[original_ids[token] for token in tokenizer.encode(text)] for text in TEXTS]
    assert digest(ids) == stored()[f"pre: {name}"]["real"]


@functools.cache
def within_reach(folder, file):
    """Drop the tokens that no text holds, so that the vocabulary loads quickly. llama.cpp had the whole of it."""
    keys, text = cases.real(folder, file), " ".join(TEXTS)
    forms = (
        text,
        " ".join(text.replace("Σ", "σ").lower().split()),
        text.replace("\n", "\n "),
        text.replace("\u200c", ""),
    )
    spelled = "".join(spell_bytes(form.encode()) if file == "gpt-2" else form.replace(" ", "▁") for form in forms)
    parts = {spelled[at : at + size] for at in range(len(spelled)) for size in range(1, 33)} | {" "}
    kinds = keys["token_type"]
    kept = [at for at, token in enumerate(keys["tokens"]) if token in parts or kinds[at] != TokenType.NORMAL]
    smaller = {
        "tokens": [keys["tokens"][token] for token in kept],
        "token_type": np.take(kinds, kept),
        "merges": [merge for merge in keys["merges"] if merge.replace(" ", "") in parts],
    }
    return smaller | {key: kept.index(token) for key, token in keys.items() if type(token) is int}, kept
