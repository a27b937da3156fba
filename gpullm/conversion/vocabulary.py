"""The conversion of a checkpoint's tokenizer.json to GGUF's `tokenizer.*` keys."""

import base64
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import ModelFolder
from gpullm.files.pre_tokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS, respelled_as
from gpullm.tokenizers.base import SPACE

logger = logging.getLogger(__name__)

_SPACES = {"Regex": " {2,}"}
_TOKEN_FLAGS = "lstrip", "rstrip", "single_word"
_MAX_TOKENS = 1 << 22
_LITERAL = TokenType.CONTROL, TokenType.USER_DEFINED  # which are found in a text as they are written
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# Many tokenizers leave such markers, those for fill-in-the-middle among them, unmarked as special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<(pad|mask|2mass)>|\[@BOS@\]")
# Of the names that share a pattern, those that llama.cpp's converter gives to these families.
_USUAL = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "gpt-4o", "tekken")
_ROLES = {
    **{role: role for role in ("bos", "eos", "eot", "mask")},
    **{"unk": "unknown", "pad": "padding", "sep": "seperator"},  # GGUF's spelling
    **{"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"},
}


class TokenizerConverter:
    """A reader of a checkpoint's tokenizer files that gives their GGUF keys."""

    def __init__(self, folder: ModelFolder, config: Metadata, definition: dict[str, Any] | None = None) -> None:
        """Read the tokenizer's files. A `definition` takes the place of tokenizer.json."""
        if not definition and not (folder.path / "tokenizer.json").exists():
            raise ModelError("there is no tokenizer.json; transformers writes one when it saves the tokenizer")
        self._folder, self._config = folder, config
        self._definition = definition = definition or folder.json("tokenizer.json")
        self._settings = folder.json("tokenizer_config.json", required=False)
        self._model, size = definition["model"], config.integer("vocab_size", maximum=_MAX_TOKENS)
        self._steps = list(_steps(definition["normalizer"], definition["pre_tokenizer"]))
        listed = self._model["vocab"]
        self.ids: dict[str, int] = (
            {text: index for index, (text, _) in enumerate(listed)} if isinstance(listed, list) else dict(listed)
        )
        if (last := max(self.ids.values())) >= size:
            raise ModelError(f"tokenizer.json has the id {last}, but vocab_size is {size}")
        # Gemma 3's smallest models have no row for the token of an image.
        added = [token for token in definition["added_tokens"] if token["id"] < size]
        if beyond := [token["content"] for token in definition["added_tokens"] if token["id"] >= size]:
            logger.warning("%s: leaving out %s, beyond the model's %d tokens", folder.name, beyond, size)
        self.ids |= {token["content"]: token["id"] for token in added}
        if min(self.ids.values()) < 0:
            raise ModelError("tokenizer.json has a negative id")

        self._flagged = {flag: [token["id"] for token in added if token.get(flag)] for flag in _TOKEN_FLAGS}

        self.tokens, self.types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
        for text, index in self.ids.items():
            is_byte = self._model.get("byte_fallback") and _BYTE.fullmatch(text)
            self.tokens[index], self.types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
        for token in added:
            is_control = token["special"] or _LOOKS_SPECIAL.fullmatch(token["content"])
            self.types[token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    def keys(self, own: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the keys, without `tokenizer.`.

        `own` describes a kind of tokenizer that tokenizer.json cannot tell from another.
        """
        keys = {
            "tokens": self.tokens,
            "token_type": self.types,
            "clean_spaces": _flag(self._settings.get("clean_up_tokenization_spaces")),
            "normalizer.nfc": bool(self._step("NFC")) or None,
            **{f"{flag}_token_ids": ids or None for flag, ids in self._flagged.items()},
            **(own or self._model_keys()),
            **self._special_tokens(),
        }
        return {f"ggml.{key}": value for key, value in keys.items()} | self._chat_templates()

    def merges(self) -> list[list[str]]:
        """Return the BPE merges as pairs, in rank order."""
        return [merge.split(" ") if isinstance(merge, str) else merge for merge in self._model["merges"]]

    def allow_steps(self, *kinds: str) -> None:
        """Reject normalizer and pre-tokenizer steps of other kinds.

        Of the steps that have a pattern, GGUF can express only those for spaces.
        """
        if others := [
            f"{step['type']} {step.get('pattern', '')}".strip()
            for step in self._steps
            if step["type"] not in kinds or step.get("pattern") not in (None, {"String": " "}, _SPACES)
        ]:
            raise UnsupportedError(f"cannot convert a tokenizer that prepares text by {others}")

    def _model_keys(self) -> dict[str, Any]:
        model = self._model
        # Old files leave the type to be told from the fields.
        kind = model.get("type") or ("BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece")
        if kind == "BPE":
            return self._sentence_piece() if model.get("byte_fallback") else self._byte_level()
        if kind not in ("Unigram", "WordPiece"):
            raise UnsupportedError(f"cannot convert a {kind} tokenizer")
        return self._unigram() if kind == "Unigram" else self._word_piece()

    def _sentence_piece(self) -> dict[str, Any]:
        self.allow_steps("Prepend", "Replace", "Metaspace", "Split")
        # SentencePiece joins the pair whose result scores highest, and the merges were listed in that order.
        merges = self.merges()
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        return {
            "model": "llama",
            "pre": "default",
            "tokens": [  # a user's own tokens are found in a text before its spaces are replaced
                text.replace(SPACE, " ") if kind == TokenType.USER_DEFINED else text
                for text, kind in zip(self.tokens, self.types, strict=True)
            ],
            "scores": [-float(ranks.get(text, len(merges))) for text in self.tokens],
            "add_space_prefix": self._adds_space(),
            "metaspace.prepend_scheme": self._prepend_scheme(),
        }

    def _byte_level(self) -> dict[str, Any]:
        patterns = []
        for step in self._steps:
            if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
                patterns += [GPT2_WORDS] * step.get("use_regex", True)
            elif step["type"] == "Digits" and step["individual_digits"]:
                patterns.append(DIGIT)
            elif step["type"] == "Split" and step["behavior"] == ("Removed" if step.get("invert") else "Isolated"):
                patterns.append(step["pattern"].get("Regex", ""))
            elif step["type"] != "NFC":
                patterns.append(json.dumps(step))
        names = [name for name, known in PRE_TOKENIZERS.items() if known.patterns == tuple(patterns)]
        names = names or respelled_as(patterns)
        if not names or not self._step("ByteLevel"):
            raise UnsupportedError(f"cannot convert a tokenizer that prepares text by {patterns}")
        whole_words = self._model.get("ignore_merges", False)
        name = min(names, key=lambda name: (name not in _USUAL, PRE_TOKENIZERS[name].ignore_merges != whole_words))
        name = "glm4" if name == "llama-bpe" and "[gMASK]" in self.ids else name
        return {"model": "gpt2", "pre": name, "merges": [" ".join(merge) for merge in self.merges()]}

    def _unigram(self) -> dict[str, Any]:
        self.allow_steps("Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace")
        scores, types = [float(score) for _, score in self._model["vocab"]], list(self.types)
        types[unknown := self._model["unk_id"]] = TokenType.UNKNOWN
        return {
            "model": "t5",
            "pre": "default",
            "scores": scores + [-10000.0] * (len(self.tokens) - len(scores)),
            "token_type": types,
            "unknown_token_id": unknown,
            "add_space_prefix": self._adds_space(),
            "metaspace.prepend_scheme": "first" if self._prepend_scheme() == "first" else None,
            "remove_extra_whitespaces": bool(self._step("WhitespaceSplit"))
            or any(step.get("pattern") == _SPACES for step in self._steps),
            "precompiled_charsmap": base64.b64decode(self._step("Precompiled").get("precompiled_charsmap", "")) or None,
        }

    def _word_piece(self) -> dict[str, Any]:
        """Return the keys of a WordPiece tokenizer.

        GGUF marks the pieces that begin a word, and not those that continue one.
        """
        self.allow_steps("BertNormalizer", "BertPreTokenizer", "Lowercase", "NFD", "StripAccents")
        normalizer, mark = self._step("BertNormalizer"), self._model["continuing_subword_prefix"]
        if not normalizer.get("handle_chinese_chars", True):
            raise UnsupportedError("cannot convert a WordPiece tokenizer that keeps Chinese characters together")
        lowers, strips = bool(normalizer.get("lowercase")), normalizer.get("strip_accents")
        return {
            "model": "bert",
            "pre": "default",
            "tokens": [
                text if kind in _LITERAL else text[len(mark) :] if text.startswith(mark) else SPACE + text
                for text, kind in zip(self.tokens, self.types, strict=True)
            ],
            "unknown_token_id": self.ids[self._model["unk_token"]],
            "max_word_length": self._model.get("max_input_chars_per_word"),
            "normalizer.lowercase": lowers or bool(self._step("Lowercase")),
            "normalizer.strip_accents": bool(lowers if strips is None else strips) or bool(self._step("StripAccents")),
        }

    def _special_tokens(self) -> dict[str, Any]:
        """Return the special-token keys.

        The tokens that the tokenizer adds to a text take precedence, then those that it names, then the model's.
        """
        first, between, last = self._added_around()
        # GGUF's own keys hold only one token before a text. GLM has two.
        first, opening = ([], "".join(self.tokens[token] for token in first)) if len(first) > 1 else (first, None)
        named = {role: list[int]() for role in _ROLES} | {"bos": first[:], "sep": between[:], "eos": last[:]}
        generation = self._folder.json("generation_config.json", required=False)
        for role, indexes in named.items():
            text = self._settings.get(f"{role}_token")
            text = text["content"] if isinstance(text, dict) else text
            indexes += [self.ids[text]] if text in self.ids else []
            for config in (self._folder.config, self._config, generation):
                listed = config.get(f"{role}_token_id")
                listed = listed if isinstance(listed, list) else [listed]
                indexes += [index for index in listed if type(index) is int and 0 <= index < len(self.tokens)]
        # A chat model may end with any of several tokens, and llama.cpp reads three. Ollama's key has them all.
        ends = list(dict.fromkeys(named["eos"][:1] + named.pop("eot") + named.pop("eos")))
        found = {_ROLES[role]: indexes[0] for role, indexes in named.items() if indexes}
        found |= zip(("eos", "eot", "eom"), ends, strict=False)
        return {f"{role}_token_id": index for role, index in found.items()} | {
            "opening": opening,
            "eos_token_ids": ends if len(ends) > 3 else None,
            "add_bos_token": bool(first or self._settings.get("add_bos_token")),
            "add_eos_token": bool(last or self._settings.get("add_eos_token")),
            # Between two texts, an EOS comes first, so a separator is one token more than that.
            "add_sep_token": len(between) > len(last) if between else None,
        }

    def _added_around(self) -> tuple[list[int], list[int], list[int]]:
        """Return the tokens before a text, between two texts, and after one."""
        for step in _steps(self._definition["post_processor"]):
            if step["type"] in ("BertProcessing", "RobertaProcessing"):
                return [step["cls"][1]], [step["sep"][1]] * (1 + (step["type"] != "BertProcessing")), [step["sep"][1]]
            if step["type"] == "TemplateProcessing":
                (first, last), (_, between, _) = (self._runs(step[form]) for form in ("single", "pair"))
                if len(last) > 1:
                    raise UnsupportedError("cannot convert a tokenizer that adds several tokens after a text")
                return first, [] if between[-1:] == first else between, last
        return [], [], []

    def _runs(self, template: list[dict[str, Any]]) -> list[list[int]]:
        """Return a post-processor template's tokens, split where a text goes."""
        runs: list[list[int]] = [[]]
        for item in template:
            if "SpecialToken" in item:
                runs[-1].append(self.ids[item["SpecialToken"]["id"]])
            else:
                runs.append([])
        return runs

    def _chat_templates(self) -> dict[str, Any]:
        given: Any = self._folder.text("chat_template.jinja")
        given = given or self._folder.json("chat_template.json", required=False).get("chat_template")
        given = given or self._settings.get("chat_template") or []
        if isinstance(given, str):
            return {"chat_template": given}
        named = {re.sub(r"[^A-Za-z0-9]", "_", entry["name"]): str(entry["template"]) for entry in given}
        keys = {"chat_template": named.pop("default", None), "chat_templates": list(named) or None}
        return keys | {f"chat_template.{name}": template for name, template in named.items()}

    def _adds_space(self) -> bool:
        metaspace = self._step("Metaspace")
        is_on = metaspace and metaspace.get("add_prefix_space", True) and metaspace.get("prepend_scheme") != "never"
        return bool(is_on or self._step("Prepend"))

    def _prepend_scheme(self) -> str | None:
        """Return where Metaspace adds a space. Without it, or after a Prepend, every text gets one."""
        if self._step("Prepend") or not self._adds_space():
            return None
        return str(self._step("Metaspace").get("prepend_scheme", "always"))

    def _step(self, kind: str) -> dict[str, Any]:
        return next((step for step in self._steps if step["type"] == kind), {})


def _flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def _steps(*stages: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the stages of a tokenizer's pipeline, with sequences flattened."""
    for stage in filter(None, stages):
        if stage["type"] == "Sequence":
            yield from _steps(
                *(stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or ())
            )
        else:
            yield stage
