"""The middleware that every request passes through: access and size checks, admission, and cancellation."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from urllib.parse import quote

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpullm.server import limits
from gpullm.server.access import Access
from gpullm.server.errors import ApiError, as_api_error
from gpullm.server.limits import AdmissionLimit
from gpullm.server.models import ModelPool
from gpullm.server.wire import Json, json_response

logger = logging.getLogger(__name__)

IGNORED_FIELDS_HEADER = "x-gpullm-ignored-fields"

_MAX_NAME_LENGTH = 64
_MAX_LOGGED_NAMES = 1024  # a client could make up any number
_WITHOUT_KEY = ("/health", "/v1/health")
_CLIENT_LEFT = 499  # as nginx logs it
_SECONDS_FOR_LAST_EVENT = 1  # a client that has stopped reading must not keep the server from exiting
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class _TrackedSend:
    """A `Send` that remembers how far the response has got, and gives up on a client that does not read it."""

    def __init__(self, send: Send) -> None:
        self._send, self._started = send, time.perf_counter()
        self.ignored_fields: list[str] = []
        self._status, self.is_complete = 0, False
        self.latency: float | None = None
        self._is_stalled = False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def status(self) -> int:
        """The status that was sent, or 499 if the response is incomplete."""
        return self._status if self.is_complete else _CLIENT_LEFT

    async def __call__(self, message: Message) -> None:
        if self._is_stalled:
            raise ClientDisconnect
        if message["type"] == "http.response.start":
            self._status, self.latency = message["status"], self.elapsed
            if self.ignored_fields:
                header = IGNORED_FIELDS_HEADER.encode(), ", ".join(_shown(self.ignored_fields)).encode()
                message = {**message, "headers": [*message["headers"], header]}
        try:
            async with asyncio.timeout(limits.WRITE_SECONDS):
                await self._send(message)
        except TimeoutError:
            self._is_stalled = True
            raise ClientDisconnect from None
        self.is_complete = message["type"] == "http.response.body" and not message.get("more_body")


class Gateway:
    """The ASGI middleware. `error` formats an `ApiError` for the API that a path belongs to."""

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        pool: ModelPool,
        error: Callable[[str, ApiError], Json],
    ) -> None:
        self._app, self._access, self._metrics, self._error = app, access, pool.metrics, error
        self._admission, self._large_bodies = pool.admission, pool.large_bodies
        self._logged_names: set[tuple[str, str]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tracked, failure = _TrackedSend(send), None
        try:
            with suppress(ClientDisconnect), ExitStack() as leases:
                scope["state"] |= {"leases": leases, "ignored_fields": tracked.ignored_fields}
                await self._serve(Request(scope, receive), tracked)
        except asyncio.CancelledError:  # by uvicorn, which would log a traceback for each
            await self._refuse(failure := ApiError(503, "the server is shutting down"), scope, receive, tracked)
        except Exception as error:
            await self._refuse(failure := as_api_error(error), scope, receive, tracked)
        finally:
            # Not the path itself, of which a client could make up any number.
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.add_response(route, tracked.status, tracked.latency, tracked.elapsed)
            self._log_ignored(route, tracked.ignored_fields)
            outcome = f"{tracked.status} in {tracked.elapsed:.3f} s" + (f": {failure.message!a}" if failure else "")
            logger.info("%s %a: %s", scope["method"], scope["path"], outcome)

    def _log_ignored(self, route: str, fields: Sequence[str]) -> None:
        new = [name for name in _shown(fields) if (route, name) not in self._logged_names]
        if new and len(self._logged_names) < _MAX_LOGGED_NAMES:
            self._logged_names.update((route, name) for name in new)
            logger.info("%s ignores %s", route, ", ".join(new))

    async def _serve(self, request: Request, tracked: _TrackedSend) -> None:
        self._access.check_source(request.headers)
        if request.scope["path"] not in _WITHOUT_KEY:
            self._access.check_key(request.headers)
        if request.method not in ("POST", "DELETE"):
            return await self._app(request.scope, request.receive, tracked)
        with self._admission.admit(1):
            request.state.body = await _body(request, self._large_bodies)
            await _while_connected(self._app(request.scope, request.receive, tracked), request.receive)

    async def _refuse(self, failure: ApiError, scope: Scope, receive: Receive, tracked: _TrackedSend) -> None:
        if tracked.latency is None:
            response = json_response(self._error(scope["path"], failure), failure.status)
            response.headers.update(_HEADERS.get(failure.status, {}))
            await response(scope, receive, tracked)
        elif (last_event := scope["state"].get("last_event")) and not tracked.is_complete:
            with suppress(TimeoutError, ClientDisconnect):
                async with asyncio.timeout(_SECONDS_FOR_LAST_EVENT if failure.status == 503 else None):
                    await tracked({"type": "http.response.body", "body": last_event(failure)})


def _shown(fields: Sequence[str]) -> list[str]:
    """Return a client's names of fields in a form that is safe in a header or a log."""
    return [quote(name[:_MAX_NAME_LENGTH]) for name in fields[: limits.MAX_IGNORED_NAMES]]


async def _body(request: Request, large_bodies: AdmissionLimit) -> bytearray:
    """Read a body. A large one counts toward `large_bodies`, at the limit if it does not state its length."""
    body, stated, is_counted = bytearray(), int(request.headers.get("content-length", 0)), False
    deadline = asyncio.get_running_loop().time() + limits.BODY_SECONDS

    def admit(size: int) -> None:
        nonlocal is_counted
        if size > limits.MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes")
        if size > limits.MAX_TEXT_BYTES and not is_counted:
            is_counted = True
            request.state.leases.enter_context(large_bodies.admit(stated or limits.MAX_BODY_BYTES))

    admit(stated)
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for part in request.stream():
                admit(len(body) + len(part))
                body += part
                timeout.reschedule(deadline + len(body) // limits.BODY_BYTES_PER_SECOND)
    except TimeoutError:
        allowed = limits.BODY_SECONDS + len(body) // limits.BODY_BYTES_PER_SECOND
        raise ApiError(408, f"the body did not arrive within {allowed} seconds") from None
    return body


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """Await `work`, and cancel it if the client disconnects, which is the only message that can follow the body."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait((working,))
    if not working.cancelled():
        working.result()
