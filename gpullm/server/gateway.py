"""What every request passes through: the checks of access and size, its place in the queue, and its cancellation."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpullm.server import limits
from gpullm.server.access import Access
from gpullm.server.failures import Failure, as_failure
from gpullm.server.metrics import Metrics
from gpullm.server.places import Places
from gpullm.server.responses import Json, whole

logger = logging.getLogger(__name__)

_WITHOUT_KEY = ("/health", "/v1/health")
_CLIENT_LEFT = 499  # as nginx logs it
_SECONDS_FOR_LAST_EVENT = 1  # a client that has stopped reading must not keep the server from exiting
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class _Reply:
    """A `Send` that remembers how far the response has got, and gives up on a client that does not read it."""

    def __init__(self, send: Send) -> None:
        self._send, self._started = send, time.perf_counter()
        self._status, self.is_complete = 0, False
        self.latency: float | None = None
        self._is_stalled = False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def status(self) -> int:
        return self._status if self.is_complete else _CLIENT_LEFT

    async def __call__(self, message: Message) -> None:
        if self._is_stalled:
            raise ClientDisconnect
        if message["type"] == "http.response.start":
            self._status, self.latency = message["status"], self.elapsed
        try:
            async with asyncio.timeout(limits.WRITE_SECONDS):
                await self._send(message)
        except TimeoutError:
            self._is_stalled = True
            raise ClientDisconnect from None
        self.is_complete = message["type"] == "http.response.body" and not message.get("more_body")


class Gateway:
    """ASGI middleware. `error` gives a failure in the form of the API that a path belongs to."""

    def __init__(
        self, app: ASGIApp, access: Access, places: Places, metrics: Metrics, error: Callable[[str, Failure], Json]
    ) -> None:
        self._app, self._access, self._metrics, self._error = app, access, metrics, error
        self._places = places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _Reply(send)
        try:
            with suppress(ClientDisconnect):
                await self._serve(Request(scope, receive), reply)
        except asyncio.CancelledError:  # by uvicorn, which would log a traceback for each
            await self._refuse(Failure(503, "the server is shutting down"), scope, receive, reply)
        except Exception as error:
            await self._refuse(as_failure(error), scope, receive, reply)
        finally:
            # Not the path itself, of which a client could make up any number.
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.add_response(route, reply.status, reply.latency, reply.elapsed)
            logger.info("%s %a: %d in %.3f s", scope["method"], scope["path"], reply.status, reply.elapsed)

    async def _serve(self, request: Request, reply: _Reply) -> None:
        self._access.check_source(request.headers)
        if request.scope["path"] not in _WITHOUT_KEY:
            self._access.check_key(request.headers)
        if request.method != "POST":
            return await self._app(request.scope, request.receive, reply)
        with self._places.holding(1):
            request.state.body = await _body(request)
            await _while_connected(self._app(request.scope, request.receive, reply), request.receive)

    async def _refuse(self, failure: Failure, scope: Scope, receive: Receive, reply: _Reply) -> None:
        if reply.latency is None:
            response = whole(self._error(scope["path"], failure), failure.status)
            response.headers.update(_HEADERS.get(failure.status, {}))
            await response(scope, receive, reply)
        elif (framing := scope["state"].get("framing")) and not reply.is_complete:
            last = framing.around(self._error(scope["path"], failure))
            with suppress(TimeoutError, ClientDisconnect):
                async with asyncio.timeout(_SECONDS_FOR_LAST_EVENT):
                    await reply({"type": "http.response.body", "body": last})


async def _body(request: Request) -> bytes:
    too_large = Failure(413, f"the body is larger than the limit of {limits.BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for part in request.stream():
                if len(body) + len(part) > limits.BODY_BYTES:
                    raise too_large
                body += part
    except TimeoutError:
        raise Failure(408, f"the body did not arrive within {limits.BODY_SECONDS} seconds") from None
    return bytes(body)


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """After the body, the only message that can come is that the client has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait((working,))
    if not working.cancelled():
        working.result()
