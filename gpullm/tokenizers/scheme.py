"""What each value of `tokenizer.ggml.model` has to provide."""

from abc import ABC, abstractmethod

from gpullm.errors import UnsupportedError

SPACE = "▁"  # how most vocabularies write one


class Scheme(ABC):
    """How one kind of tokenizer treats ordinary text. `Tokenizer` puts the leading space and the special tokens."""

    leading_space = "never"  # or before the "first" text only, or "always" after a special token too
    opening: str | None = None  # the role of a token that starts every prompt, whatever the file says
    closing: str | None = None
    adds: tuple[str, ...] = ()  # which of `tokenizer.ggml.add_*_token` are on where the file does not say

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def spell(self, text: str) -> bytes:
        """The bytes that a token stands for, given its text in the vocabulary."""
        return text.replace(SPACE, " ").encode("utf-8", "surrogateescape")


class NoText(Scheme):
    """For models of sound, images or the like, whose tokens are only numbers."""

    def encode(self, text: str) -> list[int]:
        raise UnsupportedError("this model has no tokenizer, so it takes token ids but no text")
