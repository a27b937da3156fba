"""A conversation in Anthropic's content blocks, and its translation to the messages of a `Chat`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from gpullm.chat.normalization import new_message
from gpullm.server.bodies import FailFastList, NeutralValues, RequestBody
from gpullm.server.errors import field_error
from gpullm.server.images import ImageField, InlineImage, message_content
from gpullm.server.opaque import decode_reasoning
from gpullm.server.wire import Json

_SEPARATOR = "\n\n"
# Claude Code starts its system prompt with this, and its values change, so no request would find another's prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")
# What only Anthropic's servers write and read, as in a conversation that began there.
_SERVER_SIDE = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result")


class Block(RequestBody):
    """A content block of a type that no subclass has."""

    type: str

    def as_text(self) -> str:
        """Return the text that the model reads for it."""
        if _SERVER_SIDE.fullmatch(self.type):
            return ""
        raise field_error("messages", f"a content block of the type {self.type!r} is not supported here")

    def pieces(self) -> list[str | InlineImage]:
        """Return what the model reads for it, where images may be: in a user's message, or in a tool's result."""
        return [self.as_text()]

    def ignored_fields(self) -> Iterator[str]:
        return iter([self.type]) if _SERVER_SIDE.fullmatch(self.type) else super().ignored_fields()


class Text(Block):
    """A `text` block."""

    text: str

    def as_text(self) -> str:
        return self.text


def _base64_data(source: object) -> object:
    return source.get("data") if isinstance(source, dict) and source.get("type") == "base64" else None


class Image(Block):
    """An `image` block. A source of any type but `base64` fails as it is decoded."""

    unsupported: ClassVar[NeutralValues] = {"transformations": ({}, {"oversized_image": "downsize"})}

    source: Annotated[ImageField, BeforeValidator(_base64_data)]

    def pieces(self) -> list[str | InlineImage]:
        return [self.source]


class Source(RequestBody):
    """The `source` of a document."""

    type: str
    media_type: str = "text/plain"
    data: str = ""
    content: "Content" = []


class Document(Block):
    """A `document` block."""

    source: Source
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        return _joined([*self._own_texts(), _text(self.source.content)])

    def pieces(self) -> list[str | InlineImage]:
        return [*self._own_texts(), *_pieces(self.source.content)]

    def _own_texts(self) -> list[str]:
        if self.source.type not in ("text", "content") or self.source.media_type != "text/plain":
            raise field_error(
                "messages", "a document's source must be plain text; PDFs, URLs and files are not supported"
            )
        return [self.title, self.context, self.source.data]


class SearchResult(Block):
    """A `search_result` block."""

    source: str
    title: str
    content: "Content"

    def as_text(self) -> str:
        return _joined([f"{self.title} ({self.source})", _text(self.content)])


class Thinking(Block):
    """A `thinking` block. If its text was omitted, its signature has it."""

    thinking: str = ""
    signature: str = ""


class ToolUse(Block):
    """A `tool_use` block."""

    id: str
    name: str
    input: Json = {}


class ToolReference(Block):
    """A `tool_reference` block, with which a tool's result loads a deferred tool."""

    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


class ToolResult(Block):
    """A `tool_result` block."""

    tool_use_id: str
    content: "Content" = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Json:
        """Return the tool's message. Templates have no flag for a failure, so its text says so."""
        label = "Error: " if self.is_error or self.status == "failed" else ""
        first, *rest = list(filter(None, _pieces(self.content))) or [""]
        pieces: list[str | InlineImage] = [label + first, *rest] if isinstance(first, str) else [label, first, *rest]
        return {"role": "tool", "content": message_content(pieces, _SEPARATOR), "tool_call_id": self.tool_use_id}


def _tag(block: object) -> str:
    known = "text", "image", "document", "search_result", "thinking", "tool_use", "tool_reference", "tool_result"
    return block["type"] if isinstance(block, dict) and block.get("type") in known else "block"


_AnyBlock = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Image, Tag("image")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[Block, Tag("block")],
    Discriminator(_tag),
]
Content = Annotated[
    FailFastList[_AnyBlock],
    BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]
"""A list of blocks, for which a string may stand."""


class Message(RequestBody):
    """An entry of `messages`. A system message with `clear_at` may last only until the next user message."""

    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: Literal["never", "next_user_message"] = "never"


def chat_messages(system: Sequence[Block], messages: Sequence[Message]) -> list[Json]:
    """Return the messages of a `Chat`. As at Anthropic, consecutive messages of one role are one turn."""
    last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    shown = (message for at, message in enumerate(messages) if message.clear_at == "never" or at >= last_user)
    translated = _system_turn(system)
    for role, run in itertools.groupby(shown, lambda message: message.role):
        turn = {"system": _system_turn, "user": _user_turn, "assistant": _assistant_turn}[role]
        translated += turn([block for message in run for block in message.content])
    return translated


def referenced_tools(messages: Sequence[Message]) -> set[str]:
    """Return the names of the tools that the conversation has loaded or called."""
    blocks = [block for message in messages for block in message.content]
    inner = (one for block in blocks if isinstance(block, ToolResult) for one in block.content)
    called = {block.name for block in blocks if isinstance(block, ToolUse)}
    return called | {one.tool_name for one in inner if isinstance(one, ToolReference)}


def _system_turn(blocks: Sequence[Block]) -> list[Json]:
    text = _joined(_BILLING_HEADER.sub("", block.as_text()) for block in blocks)
    return [new_message("system", text)] if text else []


def _user_turn(blocks: Sequence[Block]) -> list[Json]:
    """Return a message for each tool result, which templates want right after the calls, and then one for the rest."""
    results = [block.message() for block in blocks if isinstance(block, ToolResult)]
    content = message_content(_pieces(block for block in blocks if not isinstance(block, ToolResult)), _SEPARATOR)
    return [*results, {"role": "user", "content": content}] if content or not results else results


def _assistant_turn(blocks: Sequence[Block]) -> list[Json]:
    """Return one message. Its text blocks are parts of one text, such as a prefill and its continuation."""
    thoughts = (block.thinking or decode_reasoning(block.signature) for block in blocks if isinstance(block, Thinking))
    calls = [{"id": one.id, "name": one.name, "arguments": one.input} for one in blocks if isinstance(one, ToolUse)]
    text = "".join(block.as_text() for block in blocks if not isinstance(block, Thinking | ToolUse))
    return [new_message("assistant", text) | {"reasoning_content": _joined(thoughts), "tool_calls": calls}]


def _pieces(blocks: Iterable[Block]) -> list[str | InlineImage]:
    return [piece for block in blocks for piece in block.pieces()]


def _text(blocks: Iterable[Block]) -> str:
    return _joined(block.as_text() for block in blocks)


def _joined(texts: Iterable[str]) -> str:
    return _SEPARATOR.join(filter(None, texts))
