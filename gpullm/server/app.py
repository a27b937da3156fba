"""The APIs as one application, and the web server that runs it."""

import os
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from gpullm.server import anthropic, limits, llama, ollama, openai
from gpullm.server.access import Access
from gpullm.server.errors import ApiError
from gpullm.server.gateway import IGNORED_FIELDS_HEADER, Gateway
from gpullm.server.models import ModelPool
from gpullm.server.wire import Json

APIS = anthropic, openai, ollama, llama  # the first shares /v1/models with the second


class _Cors(CORSMiddleware):
    """CORS middleware that asks `Access` which origins are allowed."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        super().__init__(
            app, allow_methods=("GET", "POST", "DELETE"), allow_headers=("*",), expose_headers=(IGNORED_FIELDS_HEADER,)
        )
        self._access = access

    def is_allowed_origin(self, origin: str) -> bool:
        return self._access.allows_origin(origin)


class _Server(uvicorn.Server):
    """uvicorn's server, which also tells the pool when there is an event loop."""

    def __init__(self, config: uvicorn.Config, pool: ModelPool) -> None:
        super().__init__(config)
        self._pool = pool

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._pool.start()
        await super().startup(sockets)


def listen(access: Access, port: int) -> socket.socket:
    """Open the listening socket.

    It is separate from the server, so that a taken port is found before the model loads.
    """
    family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
    try:
        listener = socket.create_server((access.host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise OSError(f"cannot listen on port {port} of {access.host}: {reason}") from None
    # Connections inherit this. asyncio sets it only on its own sockets, and without it a token can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a closed connection would keep its unread bytes for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * limits.WRITE_SECONDS)
    return listener


def web_server(pool: ModelPool, access: Access, *, drain_seconds: int = 30) -> uvicorn.Server:
    """Return a server whose `run([listener])` serves until SIGTERM or Ctrl-C, and then drains its requests.

    Args:
        pool: The models.
        access: Who may use them.
        drain_seconds: How long requests have to finish.
    """
    # The documentation pages are off, since they load their scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.state.pool, app.state.access, app.state.responses = pool, access, openai.ResponseStore()
    for api in APIS:
        app.include_router(api.router)
    app.add_middleware(Gateway, access, pool, _error)
    app.add_middleware(_Cors, access)
    settings: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False, "proxy_headers": False}
    # Longer than clients keep an idle connection, or one could be closed just as it is used again.
    settings |= {"timeout_keep_alive": 120, "timeout_graceful_shutdown": drain_seconds}
    return _Server(uvicorn.Config(app, lifespan="off", ws="none", **settings), pool)


async def _no_route(request: Request, error: HTTPException) -> Any:
    raise ApiError(error.status_code, f"there is no route {request.method} {request.scope['path']}")


def _error(path: str, failure: ApiError) -> Json:
    if path.startswith("/v1/messages"):
        return anthropic.error(failure)
    if path.startswith("/api/"):
        return ollama.error(failure)
    return openai.error(failure) if path.startswith("/v1/") else llama.error(failure)
