"""Tests of the Unigram tokenizer against SentencePiece."""

import io
import random

import numpy as np
import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from gpullm import ModelError
from tests.tokenizers.samples import TEXTS, WRITTEN, make_tokenizer, random_texts

COMPATIBILITY = "ﬁne ① ㌔ ½ Ａ ｶﾞ e\u0301 \u1112\u1161\u11ab x\u00a8y \u200b a\u0323\u0307 …"


def trained(**options):
    """Return SentencePiece's own tokenizer, and the keys that llama.cpp's converter would write for it."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*WRITTEN[:6], COMPATIBILITY]),
        model_writer=file,
        vocab_size=400,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    model = ModelProto.FromString(file.getvalue())
    # The trainer gives rare pieces equal scores, and the rounding of sums would decide between them.
    for piece, noise in zip(model.pieces, np.random.default_rng(0).random(len(model.pieces)), strict=True):
        piece.score = round((piece.score - noise) * 1024) / 1024
    keys = {
        "model": "t5",
        "tokens": [piece.piece for piece in model.pieces],
        "scores": np.array([piece.score for piece in model.pieces]),
        "token_type": np.array([piece.type for piece in model.pieces]),
        "precompiled_charsmap": np.frombuffer(model.normalizer_spec.precompiled_charsmap, np.uint8),
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": model.normalizer_spec.remove_extra_whitespaces,
        "unknown_token_id": 0,
        "eos_token_id": 2,
    }
    return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString()), keys


@pytest.fixture(scope="module")
def usual():
    return trained()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"remove_extra_whitespaces": False},
        {"split_by_whitespace": False},
        {"normalization_rule_name": "nmt_nfkc_cf"},
    ],
    ids=lambda options: "".join(options) or "usual",
)
def test_it_gives_the_ids_of_sentence_piece(options, usual):
    theirs, keys = trained(**options) if options else usual
    ours = make_tokenizer(keys)
    for text in (*TEXTS, COMPATIBILITY, "ﷺ" * 9, *random_texts(3, 200)):
        assert ours.encode(text) == theirs.encode(text, add_eos=True), ascii(text)


@pytest.mark.parametrize("damage", [slice(3), slice(1000), slice(-1), slice(-5000)])
def test_a_character_map_that_is_cut_short_is_caught_at_load(usual, damage):
    with pytest.raises(ModelError, match="precompiled_charsmap is damaged"):
        make_tokenizer(usual[1], precompiled_charsmap=usual[1]["precompiled_charsmap"][damage])


def test_a_character_map_with_wrong_bytes_gives_ids_or_names_its_key(usual):
    draw = random.Random(0)
    for _ in range(20):
        data = usual[1]["precompiled_charsmap"].copy()
        data[draw.sample(range(4, 4000), 200)] = draw.choices(range(128), k=200)
        try:
            assert make_tokenizer(usual[1], precompiled_charsmap=data).encode(" ".join(TEXTS))
        except ModelError as error:
            assert "precompiled_charsmap is damaged" in str(error)
