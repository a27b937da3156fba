"""Tests of the WordPiece tokenizer."""

import pytest
import tokenizers

from tests.tokenizers.samples import TEXTS, make_tokenizer, random_texts, small

# BERT drops the first two where llama.cpp sees white space, and a GGUF file cannot tell the third from its own mark.
_AMBIGUOUS = dict.fromkeys(map(ord, "\x85\x0b▁"))


def both(lowercase, strip_accents):
    keys = small("bert", texts=(*TEXTS, "Uber Koln über köln uber koln 한"))
    ids = {text[1:] if text[0] == "▁" else f"##{text}": token for token, text in enumerate(keys["tokens"])}
    theirs = tokenizers.BertWordPieceTokenizer(
        ids, "##<unk>", "##<eos>", "##<bos>", lowercase=lowercase, strip_accents=strip_accents
    )
    changes = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
    return make_tokenizer(keys, **changes), theirs


@pytest.mark.parametrize(("lowercase", "strip_accents"), [(True, None), (False, None), (True, False), (False, True)])
def test_it_gives_the_ids_of_bert_s_own_tokenizer(lowercase, strip_accents):
    ours, theirs = both(lowercase, strip_accents)
    for text in (*TEXTS, *random_texts(2, 200)):
        text = text.translate(_AMBIGUOUS)
        assert ours.encode(text) == theirs.encode(text).ids, ascii(text)


@pytest.mark.parametrize(
    ("lowercase", "strip_accents", "expected"),
    [(True, None, "uber koln"), (False, None, "Über Köln"), (True, False, "über köln"), (False, True, "Uber Koln")],
)
def test_case_and_accents_follow_the_file_s_keys(lowercase, strip_accents, expected):
    tokenizer, _ = both(lowercase, strip_accents)
    assert tokenizer.decode(tokenizer.encode("Über Köln")) == expected


def test_a_pair_is_framed_and_parted_as_bert_does():
    ours, theirs = both(True, None)
    for first, second in zip(TEXTS[:7], TEXTS[6::-1], strict=True):
        expected = theirs.encode(first, second)
        assert ours.encode_pair(first, second) == (expected.ids, expected.type_ids.index(1))
