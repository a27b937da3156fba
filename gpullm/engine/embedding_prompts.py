"""An embedder's prompts, which sentence-transformers puts before a text to say what its vector is for."""

from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any, NamedTuple

from gpullm.arguments import require_text
from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.tokenizers import Tokenizer

STEM = "gpullm.embedding"


class PromptedTokens(list[int]):
    """The tokens of a prompt and a text, with how many of the first ones pooling leaves out."""

    def __init__(self, tokens: Iterable[int], unpooled: int) -> None:
        super().__init__(tokens)
        self.unpooled = unpooled


class EmbeddingPrompt(NamedTuple):
    """The prompt for one call's texts."""

    text: str
    unpooled: int
    is_default: bool

    def encode(self, given: object, encode: Callable[[Any], list[int]]) -> PromptedTokens:
        """Return the tokens of the prompt and a text. Token ids are complete, so they get no default prompt."""
        if isinstance(given, str):
            return PromptedTokens(encode(self.text + given), self.unpooled)
        if self.text and not self.is_default:
            raise ValueError("a prompt goes only before text, and not before token ids")
        return PromptedTokens(encode(given), given.unpooled if isinstance(given, PromptedTokens) else 0)


class EmbeddingPrompts:
    """The named prompts in a model's metadata."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        keys = f"{STEM}.prompt_names", f"{STEM}.prompts"
        names, texts = (metadata.texts(key) if key in metadata else () for key in keys)
        if len(names) != len(texts):
            raise ModelError(f"{keys[0]} has {len(names)} entries, but {keys[1]} has {len(texts)}")
        self.texts = MappingProxyType(dict(zip(names, texts, strict=True)))
        self._default = metadata.text(key := f"{STEM}.default_prompt_name", "")
        if self._default and self._default not in self.texts:
            raise ModelError(f"{key} is {self._default!r}, which is not in {keys[0]}")
        self._are_pooled, self._tokenizer = metadata.flag(f"{STEM}.include_prompt", True), tokenizer

    def choose(self, name: str | None, text: str | None = None) -> EmbeddingPrompt:
        """Return the prompt with this name or this text, or else the default. An empty name or text means none."""
        is_default = name is None and text is None
        if text is None:
            require_text("prompt_name", name := self._default if name is None else name)
            if name and name not in self.texts:
                choices = ", ".join(map(repr, self.texts)) or "none"
                raise ValueError(f"the model has no prompt named {name[:100]!r}; it has {choices}")
            text = self.texts[name] if name else ""
        elif name is not None:
            raise ValueError("give prompt or prompt_name, and not both")
        require_text("prompt", text)
        if self._are_pooled or not text:
            return EmbeddingPrompt(text, 0, is_default)
        tokens = self._tokenizer.encode(text)
        has_closing_token = not set(tokens[-1:]).isdisjoint(self._tokenizer.control_tokens.values())
        return EmbeddingPrompt(text, len(tokens) - has_closing_token, is_default)
