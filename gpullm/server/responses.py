"""JSON responses: whole, as server-sent events, or a line at a time."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from fastapi import Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpullm.server.errors import ApiError, as_api_error

Json = dict[str, Any]


class Framing(NamedTuple):
    """The wire format of a stream of JSON objects."""

    media_type: str
    pattern: bytes  # around each object
    ending: bytes = b""  # after the last, unless that is an error

    def frame(self, content: Json) -> bytes:
        """Encode one object of the stream."""
        return self.pattern % _encoded(content)


EVENTS = Framing("text/event-stream", b"data: %b\n\n")
LINES = Framing("application/x-ndjson", b"%b\n")


def json_response(content: object, status: int = 200) -> Response:
    """Return `content` as one JSON response."""
    return Response(_encoded(content), status, media_type="application/json")


async def json_response_in_thread(content: Callable[[], object]) -> Response:
    """Build and encode a response in a thread, for content that is large enough to stall the streams."""
    return await asyncio.to_thread(lambda: json_response(content()))


class StreamResponse(Response):
    """A stream of JSON objects. It sends nothing before the first, so that an early failure still gets its status."""

    def __init__(
        self, objects: AsyncGenerator[Json, None], framing: Framing, error: Callable[[ApiError], Json]
    ) -> None:
        self._objects, self._framing, self._error = objects, framing, error
        self.media_type, self.status_code, self.background = framing.media_type, 200, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frame, ending = self._framing.frame, self._framing.ending
        async with aclosing(self._objects) as objects:
            item: Json | None = await anext(objects)
            scope["state"]["framing"] = self._framing  # for the gateway, should it have to end the stream
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                while item is not None:
                    await send({"type": "http.response.body", "body": frame(item), "more_body": True})
                    await asyncio.sleep(0)  # with a backlog nothing else here waits, not even once the client has left
                    item = await anext(objects, None)
            except ClientDisconnect:
                raise
            except Exception as error:
                ending = frame(self._error(as_api_error(error)))
        await send({"type": "http.response.body", "body": ending})


def _encoded(content: object) -> bytes:
    # Python's clients split a stream with `str.splitlines`, which also breaks at these.
    data = to_json(content, inf_nan_mode="null")
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
