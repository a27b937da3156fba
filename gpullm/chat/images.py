"""Images on their way through a chat template. Each is a mark in its message's text, so that no rewrite can lose it.

A mark is the image's number between two lone surrogates, which no validated user text can hold.
"""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from gpullm.chat.chat import Chat, Message, unchecked

IMAGE_MARK = re.compile("\ud802([0-9]+)\ud803")
"""Matches a mark. Its group is the image's index in `Chat.images`."""


def with_image_marks(chat: Chat) -> Chat:
    """Return a chat in which every message's content is a string."""
    numbers = count()

    def marked(message: Message) -> Message:
        if isinstance(parts := message["content"], str):
            return message
        return message | {"content": "".join(x["text"] if "text" in x else image_mark(next(numbers)) for x in parts)}

    return unchecked(chat, messages=[marked(dict(message)) for message in chat.messages]) if chat.images else chat


def with_image_parts(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Turn the marks in the user's messages into parts, as templates take images. Return those marks too, in order."""
    marks: list[str] = []

    def split(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for at, piece in enumerate(IMAGE_MARK.split(part["text"])):
            if at % 2:
                marks.append(image_mark(int(piece)))
                yield {key: value for key, value in part.items() if key != "text"} | {"type": "image"}
            elif piece:
                yield part | {"text": piece}

    def as_parts(message: Message) -> Message:
        if message["role"] != "user":
            return message
        content = message["content"]
        (part,) = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return message | {"content": list(split(part))} if IMAGE_MARK.search(part["text"]) else message

    return list(map(as_parts, messages)), marks


def image_mark(number: int) -> str:
    """Return the mark of the image with this index."""
    return f"\ud802{number}\ud803"
