"""Digests of what llama.cpp makes of the sample texts. With llama-cpp-python installed, and GPULLM_TEST_DATA set:

python -m tests.tokenizers.llama_cpp_ids             stores them again
python -m tests.tokenizers.llama_cpp_ids SEED COUNT  compares on so many further texts, and shrinks those that differ
"""

import functools
import hashlib
import json
import os
import sys
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
from gguf import TokenType

from bench.vocabularies import SCHEMES, write_vocabulary
from gpullm.files import GgufFile
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS
from tests.tokenizers.samples import TEXTS, make_tokenizer, random_texts, small

STORED = Path(__file__).with_suffix(".json")

# For each case: the scheme, and the keys that it changes.
VARIANTS = {scheme: (scheme, {}) for scheme in SCHEMES} | {
    "gpt2 with both ends": ("gpt2", {"add_bos_token": True, "add_eos_token": True}),
    "gpt2 without pre": ("gpt2", {"pre": "default"}),
    "gemma4 that says no BOS": ("gemma4", {"add_bos_token": False}),
    "gemma4 with a first space": ("gemma4", {"metaspace.prepend_scheme": "first"}),
    "llama without a first space": ("llama", {"add_space_prefix": False}),
    "llama with equal scores": ("llama", {"scores": None}),
    "bert cased": ("bert", {"normalizer.lowercase": False}),
    "bert with accents": ("bert", {"normalizer.strip_accents": False}),
    "t5 with all its spaces": ("t5", {"remove_extra_whitespaces": False, "add_space_prefix": False}),
    "t5 composed": ("t5", {"normalizer.nfc": True}),
}

# For each case: the special tokens, which the file calls ordinary ones, and the keys that it changes.
FAMILIES = {
    "qwen": (
        "<|im_end|> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>",
        {},
    ),
    "llama 3": ("<|eot_id|> <|eom_id|> <|end_of_text|>", {"eot_token_id": 3}),
    "deepseek": ("<｜end▁of▁sentence｜> <｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>", {}),
    "granite": ("<|endoftext|> <fim_prefix> <fim_middle> <fim_suffix> <fim_pad> <reponame>", {}),
    "code llama": ("<PRE> <SUF> <MID> <EOT> </s>", {}),
    "kimi": ("[EOT] [EOS] [PAD]", {}),
    "gemma 4": ("<turn|> <|tool_response> </s>", {}),
    "gpt-oss": ("<|return|> <|call|> <|end|> <|start|> <|channel|> <|message|>", {"eot_token_id": 3}),
    "solar": ("<|flush|> <|calls|> <|end|>", {"eot_token_id": 3}),
    "flint": ("<|user|> <|observation|>", {"pre": "flint"}),
    "phi 3": ("<|end|> <s> </s> <|endoftext|>", {"eot_token_id": 3, "general.name": "Phi-3 Mini"}),
    "jina": ("<mask>", {"pre": "jina-v2-de", "token_type": TokenType.CONTROL}),
    "current keys": (
        "",
        {f"{name}_token_id": 100 + at for at, name in enumerate(("eot", "eom", "fim_pre", "fim_suf", "fim_mid"))}
        | {"fim_pad_token_id": 110, "fim_rep_token_id": 111, "fim_sep_token_id": 112},
    ),
    "older keys": ("", {"prefix_token_id": 100, "suffix_token_id": 101, "middle_token_id": 102}),
}


@functools.cache
def stored():
    return json.loads(STORED.read_text())


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def variant(name, texts=TEXTS):
    """Return the keys, and the texts on which gpullm means to follow llama.cpp."""
    scheme, changes = VARIANTS[name]
    keys = small(scheme, texts=texts) | changes
    return keys, ["".join(filter(_is_read_as_bert_does, text)) for text in texts] if scheme == "bert" else texts


def _is_read_as_bert_does(character):
    """Return whether llama.cpp normalizes a character as BERT does.

    llama.cpp also strips vowel signs, all but the start of a Korean syllable, and the dot of a Turkish İ.
    """
    return unicodedata.category(character) not in ("Mc", "Me") and not "가" <= character <= "힣" and character != "İ"


def variant_digests(tokenizer, texts):
    pieces = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]
    return {"ids": digest([tokenizer.encode(text) for text in texts]), "bytes": digest(pieces)}


def family(name):
    specials, changes = FAMILIES[name]
    keys = small("gpt2", tuple(specials.split()), ("a b",))
    kinds = keys["token_type"].copy()
    kinds[3 : 3 + len(specials.split())] = changes.get("token_type", TokenType.NORMAL)
    return keys | changes | {"token_type": kinds}


def family_facts(tokenizer, name):
    specials = FAMILIES[name][0].split()
    roles = {role: token for role, token in tokenizer.special_tokens.items() if role not in ("eom", "unknown")}
    return {
        "roles": roles,
        "ends": sorted(tokenizer.end_tokens),
        "shown": b"".join(map(tokenizer.token_bytes, range(3 + len(specials)))).decode(),
        "ids": digest(tokenizer.encode("".join(f"a \n{text} \nb{text}" for text in specials))),
    }


def relabelled(keys, name):
    return keys | {"model": "whitespace" if name == "whitespace" else "gpt2", "pre": name}


def made_for(name, texts=TEXTS):
    """Return a vocabulary with two tokens that no merge makes, which only pre-tokenizers that ignore merges reach."""
    keys = small("gpt2" if PRE_TOKENIZERS[name].alphabet == "bytes" else "gemma4", texts=texts)
    tokens, kinds = [*keys["tokens"], "Ġsure", "\n" * 5], np.append(keys["token_type"], [TokenType.NORMAL] * 2)
    return relabelled(keys, name) | {"tokens": tokens, "token_type": kinds, "scores": None}


def real_file(name):
    return "gpt-2" if PRE_TOKENIZERS[name].alphabet == "bytes" else "llama-spm"


@functools.cache
def real(folder, file):
    """Return the keys of GPT-2's vocabulary, or of Llama 2's with the merges that its scores imply."""
    metadata = GgufFile(folder / "vocabs" / f"{file}.gguf").metadata
    names = "tokens", "token_type", "merges", "bos_token_id", "eos_token_id", "unknown_token_id"
    keys = {name: metadata.get(f"tokenizer.ggml.{name}") for name in names}
    if not keys["merges"]:
        known, order = set(keys["tokens"]), np.argsort(-metadata["tokenizer.ggml.scores"], kind="stable")
        cuts = [(text[:at], text[at:]) for text in map(keys["tokens"].__getitem__, order) for at in range(len(text))]
        keys["merges"] = [" ".join(cut) for cut in cuts if known.issuperset(cut)]
    return keys


def _store(peer):
    folder = Path(os.environ["GPULLM_TEST_DATA"])

    def ids(keys):
        return digest(list(map(peer(keys).encode, TEXTS)))

    sections = {
        "variants": {name: variant_digests(peer(variant(name)[0]), variant(name)[1]) for name in VARIANTS},
        "families": {name: family_facts(peer(family(name)), name) for name in FAMILIES},
        "pre": {
            name: {"made": ids(made_for(name)), "real": ids(relabelled(real(folder, real_file(name)), name))}
            for name in sorted(PRE_TOKENIZERS)
        },
    }
    rows = [
        f" {json.dumps(f'{part}: {name}')}: {json.dumps(row)}"
        for part in sections
        for name, row in sections[part].items()
    ]
    STORED.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def _compare(peer, texts):
    cases = {name: variant(name, texts) for name in VARIANTS}
    cases |= {name: (made_for(name, texts), texts) for name in PRE_TOKENIZERS}
    for name, (keys, chosen) in cases.items():
        ours, theirs = make_tokenizer(keys), peer(keys)
        differing = [text for text in chosen if ours.encode(text) != theirs.encode(text)]
        print(f"{name}: {len(differing)} of {len(chosen)} differ", *{_shrunk(t, ours, theirs) for t in differing[:5]})


def _shrunk(text, ours, theirs):
    for shorter in (text[:at] + text[at + 1 :] for at in range(len(text))):
        if ours.encode(shorter) != theirs.encode(shorter):
            return _shrunk(shorter, ours, theirs)
    return ascii(text)


def main():
    from bench.peer_tokenizer import PeerTokenizer

    with tempfile.TemporaryDirectory() as folder:

        def peer(keys):
            return PeerTokenizer(write_vocabulary(Path(folder, "vocabulary.gguf"), keys))

        if sys.argv[1:]:
            _compare(peer, (*TEXTS, *random_texts(*map(int, sys.argv[1:]))))
        else:
            _store(peer)


if __name__ == "__main__":
    main()
