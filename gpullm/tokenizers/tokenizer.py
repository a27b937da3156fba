"""What all tokenizers share: special tokens, BOS and EOS, and the way back from ids to text."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from gguf import TokenType

from gpullm.arguments import require_unicode
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, Metadata
from gpullm.tokenizers.byte_level import ByteLevel
from gpullm.tokenizers.sentence_piece import SentencePiece


class Scheme(Protocol):
    """How one kind of tokenizer treats ordinary text."""

    default_bos: int
    default_eos: int
    adds_bos: bool
    adds_space: bool

    def encode(self, text: str, continues: bool) -> list[int]: ...

    def spell(self, text: str) -> bytes:
        """The bytes that a token stands for, given its text in the vocabulary."""


_SCHEMES: dict[str, Callable[[Metadata, Sequence[str]], Scheme]] = {"gpt2": ByteLevel, "llama": SentencePiece}

# Many files name only one of the tokens that end a turn, so these are known by their text.
_END_TEXTS = {
    *("</s>", "<eos>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
    *("<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"),
}
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)


class Tokenizer:
    """A model's vocabulary. Get one from `LLM.tokenizer` or `Tokenizer.from_file`. Any thread may use it."""

    def __init__(self, metadata: Metadata) -> None:
        if not isinstance(metadata, Metadata):
            raise TypeError("get a tokenizer from Tokenizer.from_file(path), or from LLM.tokenizer")
        if (kind := metadata.text("tokenizer.ggml.model")) not in _SCHEMES:
            raise UnsupportedError(f"unknown tokenizer {kind!r}; the choices are {', '.join(_SCHEMES)}")
        self._texts = metadata.texts("tokenizer.ggml.tokens")
        if not self._texts:
            raise ModelError("the metadata key tokenizer.ggml.tokens is empty")
        self._scheme = _SCHEMES[kind](metadata, self._texts)
        self._kinds = metadata.numbers("tokenizer.ggml.token_type", len(self), TokenType.NORMAL)

        def special(role: str, default: int | None = None) -> int | None:
            key = f"tokenizer.ggml.{role}_token_id"
            if key in metadata:
                return metadata.integer(key, minimum=0, maximum=len(self) - 1)
            return default if default is not None and default < len(self) else None

        def added(role: str, token: int | None, by_default: bool) -> list[int]:
            if not metadata.flag(f"tokenizer.ggml.add_{role}_token", by_default):
                return []
            if token is None:
                raise ModelError(f"tokenizer.ggml.{role}_token_id is needed but missing, and its default is no token")
            return [token]

        self.bos_token, self.eos_token = (
            special("bos", self._scheme.default_bos),
            special("eos", self._scheme.default_eos),
        )
        self._opening = added("bos", self.bos_token, self._scheme.adds_bos)
        self._closing = added("eos", self.eos_token, False)
        by_text = [token for token, text in enumerate(self._texts) if text in _END_TEXTS]
        for token in by_text:
            self._kinds[token] = TokenType.CONTROL
        by_key = self.eos_token, special("eot"), special("eom")
        self.end_tokens = frozenset([*by_text, *(token for token in by_key if token is not None)])
        literal = (*_HIDDEN, TokenType.USER_DEFINED)
        specials = [token for token, kind in enumerate(self._kinds) if kind in literal and self._texts[token]]
        self._specials = sorted(specials, key=lambda token: -len(self._texts[token]))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The vocabulary of a GGUF file, which need hold no weights."""
        return cls(GgufFile(Path(path).expanduser()).metadata)

    def __len__(self) -> int:
        return len(self._texts)

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = True, continues: bool = False
    ) -> list[int]:
        """`add_special` adds BOS and EOS as the model asks. Without `parse_special`, text is no control token.

        A text that `continues` another does not get the space that SentencePiece puts in front.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        require_unicode("the text", text)
        tokens: list[int] = []
        for part in self._split_at_specials(text, parse_special):
            tokens += self._scheme.encode(part, continues and not tokens) if isinstance(part, str) else [part]
        if not add_special:
            return tokens
        # A prompt from a chat template may bring its own BOS, and two of them harm the model's answers.
        return ([] if tokens[:1] == self._opening else self._opening) + tokens + self._closing

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Control tokens appear only with `special`. Bytes that are not UTF-8 become U+FFFD."""
        checked = token_array(tokens, len(self)).tolist()
        pieces = [self._piece(token, special) for token in checked]
        if self._scheme.adds_space and len(checked) > (first := int(checked[:1] == [self.bos_token])):
            pieces[first] = pieces[first].removeprefix(b" ")
        return b"".join(pieces).decode("utf-8", "replace")

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """What one token adds to a text. It may be only a part of a character."""
        is_plain = type(token) is int and 0 <= token < len(self)  # as for each generated token, which must be quick
        return self._piece(token if is_plain else int(token_array([token], len(self))[0]), special)

    def _piece(self, token: int, special: bool) -> bytes:
        text, kind = self._texts[token], self._kinds[token]
        if kind == TokenType.USER_DEFINED or (kind in _HIDDEN and special):
            return text.encode("utf-8", "surrogateescape")
        if kind == TokenType.BYTE and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(byte[1])
        return b"" if kind in (*_HIDDEN, TokenType.UNUSED) else self._scheme.spell(text)

    def _split_at_specials(self, text: str, parse_special: bool) -> list[str | int]:
        """Longer special tokens are found first, wherever they are in the text."""
        parts: list[str | int] = [text] if text else []
        characters = set(text)
        for token in self._specials:
            marker = self._texts[token]
            if marker[0] in characters and marker in text and (parse_special or self._kinds[token] not in _HIDDEN):
                parts = [piece for part in parts for piece in _split(part, marker, token)]
        return parts


def _split(part: str | int, marker: str, token: int) -> Sequence[str | int]:
    if isinstance(part, int):
        return [part]
    pieces: list[str | int] = [piece for text in part.split(marker) for piece in (token, text)]
    return [piece for piece in pieces[1:] if piece != ""]


def token_array(tokens: Iterable[int], vocabulary: int) -> np.ndarray:
    """A user's token ids as int32, checked. Kernels check no bounds, so every id comes through here."""
    if isinstance(tokens, str | bytes | bytearray | Set | Mapping) or not isinstance(tokens, Iterable):
        raise TypeError(f"tokens must be a list of ids, not {type(tokens).__name__}")
    listed = tokens.tolist() if isinstance(tokens, np.ndarray) and tokens.ndim else list(tokens)
    for position, token in enumerate(listed):
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise TypeError(f"token ids must be integers, but position {position} holds a {type(token).__name__}")
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"the token id {token} at position {position} is out of range: the ids are 0 to {vocabulary - 1}"
            )
    return np.array(listed, np.int32)
