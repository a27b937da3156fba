"""The routes of Anthropic's API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from gpullm.errors import ContextOverflowError
from gpullm.server.anthropic.bodies import MessagesBody, PromptBody
from gpullm.server.anthropic.responses import OVERLOADED, Reply, error
from gpullm.server.bodies import parsed_body
from gpullm.server.errors import ApiError, as_api_error, field_error
from gpullm.server.models import Models, ModelsDependency, ServedModel
from gpullm.server.service import Service, Task
from gpullm.server.wire import EVENTS, Json, StreamResponse, json_response

router = APIRouter(prefix="/v1")

_NAMED_EVENTS = EVENTS._replace(is_named=True)
_EVENTS = _NAMED_EVENTS._replace(keep_alive=_NAMED_EVENTS.frame({"type": "ping"}))
_PAGE_SIZE, _MAX_PAGE_SIZE = 20, 1000


class _SharedPath(APIRoute):
    """A route whose path OpenAI's API has too. It takes only the requests with the header that Anthropic requires."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if "anthropic-version" in Headers(scope=scope) else (Match.NONE, {})


@router.post("/messages")
async def messages(models: ModelsDependency, request: Annotated[MessagesBody, parsed_body(MessagesBody)]) -> Response:
    """Generate the assistant's next message."""

    async def events() -> AsyncGenerator[Json, None]:
        async with _prepared(models, request) as (service, tasks), aclosing(service.stream(tasks)) as chunks:
            reply = Reply(service, request)
            async for _, chunk in chunks:
                for event in reply.events(chunk):
                    yield event

    await models.read_images(request.model, request.inline_images)
    if request.stream:
        return StreamResponse(events(), _EVENTS, error)
    async with _prepared(models, request) as (service, tasks):
        (completion,) = await service.generate(tasks)
    return json_response(Reply(service, request).whole(completion))


@router.post("/messages/count_tokens")
async def count_tokens(models: ModelsDependency, request: Annotated[PromptBody, parsed_body(PromptBody)]) -> Response:
    """Count the tokens of a prompt, which may be longer than the context."""
    await models.read_images(request.model, request.inline_images)
    with _overload_as_529():
        service = await models.use(request.model)
    return json_response({"input_tokens": await service.count_tokens(request.chat)})


async def list_models(models: ModelsDependency, request: Request) -> Response:
    """List a page of the models, each under each of its names."""
    entries = [_model(model, name) for model in await models.pool.models() for name in model.names]
    query, names = request.query_params, [entry["id"] for entry in entries]
    if (limit := query.get("limit", str(_PAGE_SIZE))) not in map(str, range(1, _MAX_PAGE_SIZE + 1)):
        raise field_error("limit", f"limit must be from 1 to {_MAX_PAGE_SIZE}, not {limit!r}")
    if unknown := next((key for key in ("after_id", "before_id") if key in query and query[key] not in names), None):
        raise field_error(unknown, f"{unknown} names no model of this server")
    start = names.index(query["after_id"]) + 1 if "after_id" in query else 0
    rest = entries[start : names.index(query["before_id"]) if "before_id" in query else None]
    page = rest[-int(limit) :] if "before_id" in query else rest[: int(limit)]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": None, "last_id": None}
    return json_response({"data": page, "has_more": len(page) < len(rest), **ends})


async def retrieve_model(models: ModelsDependency, name: str) -> Response:
    """Describe a model under one of its names."""
    model = await models.pool.find(name)
    return json_response(_model(model, name or model.name))


router.add_api_route("/models", list_models, route_class_override=_SharedPath)
router.add_api_route("/models/{name:path}", retrieve_model, route_class_override=_SharedPath)


@asynccontextmanager
async def _prepared(models: Models, request: MessagesBody) -> AsyncIterator[tuple[Service, list[Task]]]:
    """Give a request's model and tasks to a block, and reword what fails there as Anthropic's clients expect it."""
    with _overload_as_529():
        service = await models.use(request.model)
        can_reason = "reasoning" in service.llm.chat_abilities
        try:
            yield service, await asyncio.to_thread(lambda: service.tasks(request.translate(can_reason=can_reason)))
        except ContextOverflowError as overflow:
            raise await asyncio.to_thread(_too_long, service, request, overflow) from None


def _too_long(service: Service, request: PromptBody, overflow: ContextOverflowError) -> ApiError:
    """Return the error in the words that clients look for, before they shorten the conversation by the difference."""
    reason, maximum = str(overflow), service.llm.context_length - 1
    with suppress(ContextOverflowError):  # for a prompt that is so far beyond the context that it is not counted
        if (count := len(service.tokenize(service.chat(request.chat())))) > maximum:
            reason = f"{count} tokens > {maximum} maximum"
    return ApiError(400, f"prompt is too long: {reason}")


@contextmanager
def _overload_as_529() -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        failure = as_api_error(cause)
        raise (ApiError(OVERLOADED, failure.message) if failure.status == 503 else failure) from None


def _model(model: ServedModel, name: str) -> Json:
    context = model.service.llm.context_length if model.service else None
    created = datetime.fromtimestamp(int(model.file.modified), UTC)
    entry = {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
    return entry | {"max_input_tokens": context, "max_tokens": context}
