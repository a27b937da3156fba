"""The interface that each value of `tokenizer.ggml.model` implements."""

from abc import ABC, abstractmethod

from gpullm.errors import UnsupportedError
from gpullm.files import Metadata

SPACE = "▁"  # how most vocabularies write a space


class TokenizerModel(ABC):
    """One algorithm for tokenizing ordinary text. `Tokenizer` adds the leading space and the special tokens."""

    # Where a space is prepended: "never", to the "first" text if it has none, to "each" that has none, or "always".
    leading_space = "never"
    first_role: str | None = None  # the role of a token that starts every prompt, whatever the file says
    last_role: str | None = None
    adds: tuple[str, ...] = ()  # which of `tokenizer.ggml.add_*_token` are on where the file does not say

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return the ids of a text that holds no special tokens."""

    def piece_bytes(self, text: str) -> bytes:
        """Return the bytes that a token stands for, given its text in the vocabulary."""
        return text.replace(SPACE, " ").encode("utf-8", "surrogateescape")


def leading_space(metadata: Metadata, default: str) -> str:
    """Return a model's `leading_space`, from the checkpoint's `prepend_scheme` if the file has that."""
    if (key := "tokenizer.ggml.metaspace.prepend_scheme") not in metadata:
        return default
    if (scheme := metadata.text(key)) not in ("never", "first", "always"):
        raise UnsupportedError(f"{key} is {scheme!r}, and the choices are never, first and always")
    return "each" if scheme == "always" else scheme


class NoTokenizer(TokenizerModel):
    """The model for files of audio, images or the like, whose tokens are only numbers."""

    def encode(self, text: str) -> list[int]:
        raise UnsupportedError("this model has no tokenizer, so it takes token ids but no text")
