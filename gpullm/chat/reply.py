"""From the tokens that a chat model writes to its reasoning, its answer and its calls."""

import codecs
import functools
import logging
from collections.abc import Callable, Mapping

from gpullm.chat.chat import Chat
from gpullm.chat.dialects import DIALECTS, Dialect
from gpullm.chat.reasoning import TAGS, Tags
from gpullm.chat.tools import Offer
from gpullm.constraints import Constraint
from gpullm.errors import UnsupportedError
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


class Reply:
    """One request's. What it has sorted out so far is in `parts`."""

    def __init__(self, dialect: Dialect, tokens: Mapping[str, int]) -> None:
        self._dialect, self.parts = dialect, dialect.parts
        self._symbols = {token: dialect.scanner.symbols[marker] for marker, token in tokens.items()}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reading = dialect.read()

    def constraint(self, start: Callable[..., Constraint | None], *, has_answer: bool) -> Constraint | None:
        """`start` compiles a `frame`, around the request's own constraint if it `has_answer`."""
        dialect, offer = self._dialect, self._dialect.offer
        if not (offer.names or (has_answer and dialect.tags)):
            return start()
        if has_answer and offer.is_forced:
            raise ValueError("a tool_choice that forces a call leaves no answer for json_schema, grammar or regex")
        try:
            return start(frame=dialect.grammar(has_answer=has_answer, has_schemas=True))
        except (UnsupportedError, ValueError) as error:
            if offer.is_forced or not offer.schemas:
                raise
            # If it is the request's own constraint that is at fault, this raises too.
            constraint = start(frame=dialect.grammar(has_answer=has_answer, has_schemas=False))
            logger.warning("no tool's arguments are held to its schema: %s", error)
            return constraint

    def add(self, token: int, data: bytes, *, is_last: bool) -> None:
        symbol = self._symbols.get(token, "")
        text = self._decoder.decode(b"" if symbol else data, is_last or bool(symbol))
        self._dialect.scanner.add(text + symbol, is_last=is_last)
        next(self._reading, None)


class Replies:
    """How one model writes under one template. The template's source tells, and for reasoning also the vocabulary."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._dialect = next((one for one in DIALECTS if all(sign in source for sign in one.signs)), Dialect)
        self._source = source

    @property
    def has_calls(self) -> bool:
        return self._dialect is not Dialect

    @property
    def has_reasoning(self) -> bool:
        return self._dialect.has_channels or self._tags is not None

    def start(self, chat: Chat, prompt: str) -> Reply:
        """`prompt` is the chat as the template has rendered it."""
        offer = Offer.of(chat.tools or [], chat.tool_choice, chat.parallel_tool_calls)
        said = chat.messages[-1]["content"] if chat.continues else ""
        if self._dialect is Dialect:
            if offer.schemas:
                raise UnsupportedError(
                    "this chat template has no tool calls in a known dialect; give a chat_template that has "
                    "(Hermes or Qwen JSON, Qwen XML, Gemma 4, gpt-oss, Llama 3 or Mistral)"
                )
            offer = Offer.of([], "none", is_parallel=False)
        markers = [*self._dialect.markers] if offer.names or self._dialect.has_channels else []
        markers += [self._tags.opener, self._tags.closer] if self._tags else []
        tokens = {marker: self._tokens[marker] for marker in markers if marker in self._tokens}
        return Reply(self._dialect(offer, self._tags, tokens, prompt, said), tokens)

    @functools.cached_property
    def _tags(self) -> Tags | None:
        if self._dialect.has_channels:
            return None
        written = [tags for tags in TAGS if tags.opener in self._source or tags.closer in self._source]
        return next(iter(written or [tags for tags in TAGS if tags.closer in self._tokens]), None)

    @functools.cached_property
    def _tokens(self) -> dict[str, int]:
        """Of the markers that the vocabulary has whole."""
        tokenizer = self._tokenizer
        markers = [*self._dialect.markers, *(marker for tags in TAGS for marker in (tags.opener, tags.closer))]
        return {
            marker: token
            for marker in markers
            for token in tokenizer.encode(marker, add_special=False, continues=True)
            if tokenizer.token_bytes(token, special=True) == marker.encode() and token not in tokenizer.end_tokens
        }
