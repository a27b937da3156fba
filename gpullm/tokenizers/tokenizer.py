"""The `Tokenizer`, with what all tokenizer models share: special tokens and detokenization."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from operator import iadd
from types import MappingProxyType
from typing import Self

import numpy as np
from gguf import TokenType

from gpullm.arguments import checked_int, from_dlpack, require_text, scalar
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata, ModelFile
from gpullm.records import short_repr
from gpullm.storage import user_path
from gpullm.tokenizers.base import SPACE, NoTokenizer, TokenizerModel
from gpullm.tokenizers.bpe import gemma4, gpt2
from gpullm.tokenizers.infill import Infill, encode_infill
from gpullm.tokenizers.rwkv import Rwkv
from gpullm.tokenizers.sealing import HOLE, SEAL
from gpullm.tokenizers.sentence_piece import SentencePiece
from gpullm.tokenizers.special_tokens import SpecialTokenSplitter
from gpullm.tokenizers.truncation import leading_text, leading_tokens, longest_first
from gpullm.tokenizers.unigram import Unigram
from gpullm.tokenizers.vocabulary import MAX_TOKEN_BYTES, Vocabulary, check_token_length
from gpullm.tokenizers.word_piece import WordPiece

_MODELS: dict[str, Callable[[Metadata, Vocabulary], TokenizerModel]] = {
    "llama": SentencePiece,
    "gpt2": gpt2,
    "whitespace": gpt2,
    "gemma4": gemma4,
    "bert": WordPiece,
    "t5": Unigram,
    "rwkv": Rwkv,
    "none": lambda *_: NoTokenizer(),
    "no_vocab": lambda *_: NoTokenizer(),
}
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)
_RERANK_KEY = "tokenizer.chat_template.rerank"


class Tokenizer:
    """A model's tokenizer. Get one from `LLM.tokenizer` or `Tokenizer.from_file`. Thread-safe."""

    def __init__(self, metadata: Metadata) -> None:
        if not isinstance(metadata, Metadata):
            raise TypeError("get a tokenizer from Tokenizer.from_file(path), or from LLM.tokenizer")
        if (kind := metadata.text("tokenizer.ggml.model")) not in _MODELS:
            raise UnsupportedError(f"unknown tokenizer {kind!r}; the choices are {', '.join(_MODELS)}")
        self._model_name, vocabulary = kind, Vocabulary(metadata)
        self._model = model = _MODELS[kind](metadata, vocabulary)
        self._texts, self._kinds = vocabulary.texts, vocabulary.kinds
        self._splitter = SpecialTokenSplitter(metadata, vocabulary)
        self.special_tokens: Mapping[str, int] = MappingProxyType(vocabulary.roles)
        self.control_tokens: Mapping[str, int] = MappingProxyType(self._splitter.control)
        self.bos_token, self.eos_token = vocabulary.roles.get("bos"), vocabulary.roles.get("eos")
        self.end_tokens = vocabulary.end_tokens()
        self.has_text = not isinstance(model, NoTokenizer)
        for token, text in enumerate(self._texts):
            if len(text) > MAX_TOKEN_BYTES // 4:  # no character is more than four bytes
                check_token_length(len(self._piece(token, special=False)))

        def added(name: str, role: str) -> list[int]:
            is_added = metadata.flag(f"tokenizer.ggml.add_{name}_token", name in model.adds)
            return [vocabulary.required(role)] if is_added else []

        self._leading = [vocabulary.required(model.first_role)] if model.first_role else added("bos", "bos")
        self._trailing = [vocabulary.required(model.last_role)] if model.last_role else added("eos", "eos")
        self._between = self._trailing
        # Only our converter says whether WordPiece has a second separator between two texts, as MPNet's does.
        if (not model.last_role or "gpullm.converter_version" in metadata) and "separator" in vocabulary.roles:
            self._between = self._trailing + added("sep", "separator")
        self._rerank_template = metadata.text(_RERANK_KEY, "")
        self._composes = metadata.flag("tokenizer.ggml.normalizer.nfc", False)
        if opening := metadata.text("tokenizer.ggml.opening", ""):  # several tokens in the place of BOS
            self._leading = self._encode_text(opening, parse_special=True)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Load the tokenizer of a GGUF file, which need hold no weights."""
        return cls(ModelFile(user_path(path)).metadata)

    def __len__(self) -> int:
        return len(self._texts)

    def __repr__(self) -> str:
        return short_repr(
            self, model=self._model_name, tokens=len(self), bos_token=self.bos_token, eos_token=self.eos_token
        )

    def encode(
        self,
        text: str | Infill,
        *,
        add_special: bool = True,
        parse_special: bool = True,
        continues: bool = False,
        max_tokens: int | None = None,
    ) -> list[int]:
        """Return the token ids of a text or an infill prompt.

        `add_special` adds BOS and EOS as the model asks. Without `parse_special`, no text becomes a control token.

        A text that `continues` another does not get the space that some tokenizers put in front.
        `max_tokens` cuts the text's end, and keeps what `add_special` puts after it.
        """
        max_tokens = checked_int("max_tokens", max_tokens, 0)
        if isinstance(text, Infill):
            if max_tokens is not None:
                raise ValueError("an infill prompt cannot be cut to max_tokens")
            plain = partial(self.encode, add_special=False, parse_special=False)
            return (self._leading if add_special else []) + encode_infill(text, self.special_tokens, plain)
        require_text("the text", text)
        if max_tokens is None:
            tokens = self._encode_text(text, parse_special, continues)
        else:
            tokens = leading_tokens(lambda start: self._encode_text(start, parse_special, continues), text, max_tokens)
        if add_special:
            # A prompt from a chat template may bring its own BOS, and two of them harm the model's answers.
            if tokens[: len(self._leading)] != self._leading:
                tokens[:0] = self._leading
            tokens += self._trailing
        return tokens if max_tokens is None else truncated(self, tokens, max_tokens)

    def encode_pair(self, first: str, second: str, *, max_tokens: int | None = None) -> tuple[list[int], int]:
        """Return a query and a document as a cross-encoder takes them, and the index at which the document starts.

        Neither text becomes a control token. `max_tokens` cuts the end of the longer text, and then of both.
        """
        require_text("the first text", first)
        require_text("the second text", second)
        room = checked_int("max_tokens", max_tokens, 0)
        if room is not None and (room := room - len(self.encode_pair("", "")[0])) < 0:
            raise ValueError(f"max_tokens is {max_tokens}, but what frames a pair of texts is {-room} tokens longer")
        plain = partial(self._encode_text, parse_special=False)
        if not self._rerank_template:
            head, tail = (plain(first), plain(second)) if room is None else longest_first(plain, first, second, room)
            head = self._leading + head + self._between
            return head + tail + self._trailing, len(head)
        if room is None or max_tokens is None:
            return self._encode_templated_pair(first, second)
        while True:  # the texts are tokenized with the template's own, so together they may take a few more tokens
            head, tail = longest_first(plain, first, second, room)
            pair = self._encode_templated_pair(
                leading_text(plain, first, len(head)), leading_text(plain, second, len(tail))
            )
            if len(pair[0]) <= max_tokens or not room:
                return pair
            room = max(0, len(head) + len(tail) - (len(pair[0]) - max_tokens))

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Return the text of token ids.

        Control tokens appear only with `special`. Bytes that are not UTF-8 become U+FFFD.
        """
        if not self.has_text:
            raise UnsupportedError("this model has no tokenizer, so its tokens stand for no text")
        checked = token_array(tokens, len(self)).tolist()
        pieces = [self._piece(token, special) for token in checked]
        if self._model.leading_space != "never" and len(checked) > (first := int(checked[:1] == [self.bos_token])):
            pieces[first] = pieces[first].removeprefix(b" ")
        return b"".join(pieces).decode("utf-8", "replace")

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """Return the bytes that one token adds to a text. They may be only a part of a character."""
        is_plain = type(token) is int and 0 <= token < len(self)  # as for each generated token, which must be quick
        return self._piece(token if is_plain else int(token_array([token], len(self))[0]), special)

    def _piece(self, token: int, special: bool) -> bytes:
        text, kind = self._texts[token], self._kinds[token]
        if kind == TokenType.USER_DEFINED or (kind in _HIDDEN and special):
            return text.encode("utf-8", "surrogateescape")
        if kind == TokenType.BYTE and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(byte[1])
        return b"" if kind in (*_HIDDEN, TokenType.UNUSED) else self._model.piece_bytes(text)

    def _encode_text(self, text: str, parse_special: bool, continues: bool = False) -> list[int]:
        return self._encode_parts(self._splitter.split(text, parse_special), continues)

    def _encode_parts(self, parts: list[str | int], continues: bool = False) -> list[int]:
        tokens: list[int] = []
        leading_space = self._model.leading_space
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
                continue
            if leading_space == "always":
                part = " " + part if index or not continues else part
            elif leading_space != "never" and part[0] not in (" ", SPACE):
                part = " " + part if (leading_space == "each" if index else not continues) else part
            encoded = self._model.encode(unicodedata.normalize("NFC", part) if self._composes else part)
            tokens = iadd(tokens, encoded) if tokens else encoded  # most texts are one part, which need not be copied
        return tokens

    def _encode_templated_pair(self, first: str, second: str) -> tuple[list[int], int]:
        before, found, _ = self._rerank_template.partition("{document}")
        if not found or "{query}" not in self._rerank_template:
            raise ModelError(f"the metadata key {_RERANK_KEY} must hold {{query}} and {{document}}")
        tokens, head = (self._encode_template(template, first, second) for template in (self._rerank_template, before))
        shared = [ours == theirs for ours, theirs in zip(tokens, head, strict=False)]
        return tokens, [*shared, False].index(False)

    def _encode_template(self, template: str, query: str, document: str) -> list[int]:
        """Encode a rerank template.

        Its own control tokens are found before the texts go in, and the rest is encoded as one.
        """
        parts: list[str | int] = []
        for part in self._splitter.split(template, True):
            if isinstance(part, str):
                filled = re.sub("{query}|{document}", lambda name: query if name[0] == "{query}" else document, part)
                parts += self._splitter.split(filled, False)
            else:
                parts.append(part)
        return self._encode_parts(parts)


def encode_sealed(tokenizer: Tokenizer, text: str, fillers: Sequence[int] = ()) -> list[int]:
    """Return the ids of a rendered chat, with one of the `fillers` in each of its holes.

    It gets one BOS if the template or the model asks for it, and no EOS.
    """
    first, *others = text.split(HOLE)
    parts = tokenizer._splitter.split_sealed(first)
    for filler, piece in zip(fillers, others, strict=True):
        parts += [filler, *tokenizer._splitter.split_sealed(piece)] if piece else [filler]
    tokens = tokenizer._encode_parts(parts)
    return tokens if tokens[: len(tokenizer._leading)] == tokenizer._leading else tokenizer._leading + tokens


def sealed(tokenizer: Tokenizer, text: str) -> str:
    """Return a text of gpullm's own with its control tokens sealed."""
    parts = (x if isinstance(x, str) else tokenizer._texts[x] for x in tokenizer._splitter.split(text, True))
    return "".join(SEAL * (part in tokenizer.control_tokens) + part for part in parts)


def truncated(tokenizer: Tokenizer, tokens: list[int], max_tokens: int) -> list[int]:
    """Return at most `max_tokens` of a text's ids. Any closing token stays, as the model may pool by it."""
    closing = tokenizer._trailing if tokens[-1:] == tokenizer._trailing and max_tokens else []
    return tokens if len(tokens) <= max_tokens else tokens[: max_tokens - len(closing)] + closing


def token_array(tokens: Iterable[int], vocabulary: int) -> np.ndarray:
    """Validate a user's token ids, and return them as int32.

    Kernels check no bounds, so every id comes through here.
    """
    _refuse_message(tokens)
    tokens = scalar(from_dlpack(tokens))
    if isinstance(tokens, str | bytes | bytearray | Set | Mapping) or not isinstance(tokens, Iterable):
        raise TypeError(f"tokens must be a list of ids, not {type(tokens).__name__}")
    if isinstance(tokens, np.ndarray) and tokens.ndim > 1:
        raise TypeError(f"token ids must have one axis, not the shape {list(tokens.shape)}")
    listed = tokens.tolist() if isinstance(tokens, np.ndarray) else [x if type(x) is int else scalar(x) for x in tokens]
    for position, token in enumerate(listed):
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            _refuse_message(token)
            raise TypeError(f"token ids must be integers, but position {position} holds a {type(token).__name__}")
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"the token id {token} at position {position} is out of range: the ids are 0 to {vocabulary - 1}"
            )
    return np.array(listed, np.int32)


def _refuse_message(value: object) -> None:
    """Raise for a chat message, as a dict or an SDK's object, or for a whole request, in the place of token ids."""
    if ("role" in value or "messages" in value) if isinstance(value, Mapping) else hasattr(value, "role"):
        raise TypeError("a list of messages is not a prompt by itself; pass gpullm.Chat(messages)")
