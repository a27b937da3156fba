"""The routes of the Responses API."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BeforeValidator, Field, ValidationError
from pydantic_core import to_json

from gpullm.chat import Chat
from gpullm.sampling.params import MAX_TOP_LOGPROBS
from gpullm.server import limits
from gpullm.server.bodies import FailFastList, RequestBody, parsed_body, token_limit
from gpullm.server.errors import ApiError, field_error
from gpullm.server.extensions import LoraBody
from gpullm.server.images import Images, encoded_size, find_images
from gpullm.server.models import Models, ModelsDependency
from gpullm.server.openai.chat import Reasoning, ReasoningBody
from gpullm.server.openai.choices import ResponseFormat
from gpullm.server.openai.events import ResponseWriter
from gpullm.server.openai.items import Item, listed, messages
from gpullm.server.openai.objects import logprob_record
from gpullm.server.openai.store import ResponseStore
from gpullm.server.openai.tools import AUTO, MODES, Tool, Toolbox, ToolChoice
from gpullm.server.request import GenerationRequest, Overflow
from gpullm.server.service import Output, Service, Task
from gpullm.server.wire import EVENTS, Json, StreamResponse, json_response, json_response_in_thread

router = APIRouter(prefix="/v1/responses")

_EVENTS = EVENTS._replace(is_named=True)
_REPEATED = (
    *("model", "instructions", "previous_response_id", "parallel_tool_calls", "max_output_tokens", "top_logprobs"),
    *("truncation", "metadata", "store"),
)
_MAX_PAGE = 100  # items, as OpenAI has it


class SummarizedReasoning(Reasoning):
    """The `reasoning` object of the Responses API."""

    spellings = {"generate_summary": "summary"}

    summary: str | None = None


class Text(RequestBody):
    """The `text` object."""

    format: ResponseFormat = ResponseFormat()


class Conversation(NamedTuple):
    """All that a response answers."""

    items: list[bytes]  # as the store keeps them
    chat: Chat
    toolbox: Toolbox


class InputBody(ReasoningBody):
    """The fields that make the prompt, which are the body of `/v1/responses/input_tokens`."""

    unsupported = dict.fromkeys(("conversation", "prompt", "moderation", "chat_template"), ())

    model: str = ""
    input: Annotated[
        FailFastList[Item], BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x)
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: FailFastList[Tool] = []
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    reasoning: SummarizedReasoning = SummarizedReasoning()

    async def conversation(self, models: Models, store: ResponseStore) -> Conversation:
        """Return the stored items that the request refers to and its own, as a chat."""
        earlier = (
            await asyncio.to_thread(store.conversation, self.previous_response_id) if self.previous_response_id else []
        )
        models.count_bytes(sum(map(len, earlier)))
        stored, items, images = await asyncio.to_thread(self._items, earlier, store)
        await models.read_images(self.model, images)
        return await asyncio.to_thread(self._conversation, stored, items)

    def _items(self, earlier: list[bytes], store: ResponseStore) -> tuple[list[bytes], list[Item], Images]:
        """Return all the items, as the store keeps them and parsed, and their images."""
        if len(earlier) + len(self.input) > limits.MAX_MESSAGES:
            raise field_error("input", f"the conversation has more than {limits.MAX_MESSAGES:,} items")
        own = [store.item(item.id) if item.type == "item_reference" else to_json(_given(item)) for item in self.input]
        # A reference is to an item of the model's, which has no images. There may be many to one that is large.
        _require_text_size(sum(map(len, own)) - encoded_size(self.inline_images))
        before = list(map(Item.model_validate_json, earlier))
        new = [
            Item.model_validate_json(x) if one.type == "item_reference" else one
            for one, x in zip(self.input, own, strict=True)
        ]
        images = {**dict(find_images(before, "previous_response_id")), **self.inline_images}
        _require_text_size(sum(map(len, earlier + own)) - encoded_size(images))
        return earlier + own, before + new, images

    def _conversation(self, stored: list[bytes], items: list[Item]) -> Conversation:
        if not (said := list(messages(items))):
            raise field_error("input", "input is required, and must have a message")
        toolbox = Toolbox([*self.tools, *(tool for item in items for tool in item.tools)], self.tool_choice)
        chat = Chat(
            [{"role": "system", "content": self.instructions}] * bool(self.instructions) + said,
            tools=toolbox.functions or None,
            tool_choice=toolbox.choice,
            parallel_tool_calls=self.parallel_tool_calls,
            **self.template_options(),
        )
        return Conversation(stored, chat, toolbox)


class ResponsesBody(LoraBody, InputBody):
    """The body of `/v1/responses`."""

    unsupported = {**InputBody.unsupported, "background": (False,)}
    spellings = {**LoraBody.spellings, **dict.fromkeys(("max_tokens", "n_predict"), "max_output_tokens")}

    max_output_tokens: int | None = None
    text: Text = Text()
    include: FailFastList[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    store: bool = True
    stream: bool = False

    def translate(self, conversation: Conversation) -> GenerationRequest:
        """Return the request in the server's own terms."""
        sampling = self.reasoning.budget() | self.sampling() | token_limit("max_output_tokens", self.max_output_tokens)
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            sampling["logprobs"] = self.top_logprobs
        if not conversation.toolbox.forces_call:
            sampling = self.text.format.constrain(sampling, "text.format")
        overflow = Overflow(truncate=True) if self.truncation == "auto" else None
        return GenerationRequest(
            prompts=[conversation.chat], sampling=sampling, overflow=overflow, lora=self.lora_scales()
        )

    def settings(self) -> Json:
        """Return the fields that a response repeats."""
        choice, text = self.tool_choice, _given(self.text)
        return {
            **{name: getattr(self, name) for name in _REPEATED},
            **dict.fromkeys(("temperature", "top_p")),  # which depend on the model
            "background": False,
            "tools": [{"type": tool.type} | _given(tool) for tool in self.tools],
            "tool_choice": choice.type if choice.type in MODES else {"type": choice.type} | _given(choice),
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
            "text": text | {"format": {"type": self.text.format.type} | text.get("format", {})},
        }


class Page(RequestBody):
    """The query of a listing."""

    after: str = ""
    limit: int = Field(20, ge=1, le=_MAX_PAGE)
    order: Literal["asc", "desc"] = "desc"


async def _store(request: Request) -> ResponseStore:  # FastAPI would give a plain function a thread
    return request.app.state.responses


StoreDependency = Annotated[ResponseStore, Depends(_store)]


@router.post("")
async def create_response(
    models: ModelsDependency, store: StoreDependency, request: Annotated[ResponsesBody, parsed_body(ResponsesBody)]
) -> Response:
    """Generate the assistant's next turn."""
    turn = await asyncio.to_thread(_Turn, request, store, await request.conversation(models, store))
    if request.stream:
        return StreamResponse(turn.events(models), _EVENTS, turn.failure, heartbeat=turn.heartbeat)
    service, tasks = await turn.start(models)
    (completion,) = await service.generate(tasks)
    return await json_response_in_thread(partial(turn.whole, service, completion))


@router.post("/input_tokens")
async def count_input_tokens(
    models: ModelsDependency, store: StoreDependency, request: Annotated[InputBody, parsed_body(InputBody)]
) -> Response:
    """Count the tokens of a request's prompt."""
    chat = (await request.conversation(models, store)).chat
    service = await models.use(request.model)
    return json_response({"object": "response.input_tokens", "input_tokens": await service.count_tokens(lambda: chat)})


@router.get("/{identifier}")
async def retrieve_response(store: StoreDependency, identifier: str, stream: str = "false") -> Response:
    """Return a stored response."""
    if stream.lower() != "false":
        raise field_error("stream", "only a background response can be streamed again, and those are not supported")
    return await json_response_in_thread(partial(store.response, identifier))


@router.delete("/{identifier}")
async def delete_response(store: StoreDependency, identifier: str) -> Response:
    """Drop a stored response."""
    await asyncio.to_thread(store.delete, identifier)
    return json_response({"id": identifier, "object": "response", "deleted": True})


@router.get("/{identifier}/input_items")
async def list_input_items(store: StoreDependency, identifier: str, request: Request) -> Response:
    """Return a page of the items that a stored response answered."""
    try:
        page = Page.model_validate(dict(request.query_params), strict=False)
    except ValidationError:
        raise ApiError(400, f"limit must be from 1 to {_MAX_PAGE}, and order must be asc or desc") from None

    def content() -> Json:
        items = store.input_items(identifier)[:: 1 if page.order == "asc" else -1]
        starts = {"": 0} | {item["id"]: at + 1 for at, item in enumerate(items)}
        if (start := starts.get(page.after)) is None:
            raise field_error("after", f"after names {page.after!r:.80}, which is not an input item of this response")
        data = list(map(listed, items[start : start + page.limit]))
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        has_more = start + page.limit < len(items)
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}

    return await json_response_in_thread(content)


class _Turn:
    """One response, from its request to the store."""

    def __init__(self, request: ResponsesBody, store: ResponseStore, conversation: Conversation) -> None:
        self._request, self._store, self._conversation = request, store, conversation
        self._writer = ResponseWriter(
            request.settings(),
            self._conversation.toolbox.callees,
            as_summary=request.reasoning.summary not in (None, "none"),
            is_opaque="reasoning.encrypted_content" in request.include,
        )

    async def start(self, models: Models) -> tuple[Service, list[Task]]:
        """Load the model, and return it with the task to run."""
        service = await models.use(self._request.model)
        tasks = await asyncio.to_thread(lambda: service.tasks(self._request.translate(self._conversation)))
        resolved = service.settings(tasks[0][1])
        self._writer.response |= {name: resolved[name] for name in ("temperature", "top_p")}
        self._writer.response["model"] = self._request.model or service.name
        return service, tasks

    def whole(self, service: Service, completion: Output) -> Json:
        """Return the response for a generation that was not streamed."""
        for _ in self._writer.add(completion, partial(logprob_record, service)):
            pass
        self._keep()
        return self._writer.response

    async def events(self, models: Models) -> AsyncGenerator[Json, None]:
        """Yield the events of the stream. The response is stored before the last, which a client may act on at once."""
        (service, tasks), writer = await self.start(models), self._writer
        async with aclosing(service.stream(tasks)) as chunks:
            async for _, chunk in chunks:
                for event in writer.add(chunk, partial(logprob_record, service)):
                    yield writer.numbered(event)
        await asyncio.to_thread(self._keep)
        yield writer.numbered(writer.ending())

    def heartbeat(self) -> Iterator[Json]:
        """Yield the events that break a silence."""
        return map(self._writer.numbered, self._writer.progress())

    def failure(self, error: ApiError) -> Json:
        """Return the last event of a stream that has failed."""
        self._writer.fail(error)
        return self._writer.numbered(self._writer.ending())

    def _keep(self) -> None:
        response = self._writer.response
        response["store"] = self._request.store and self._store.add(response, self._conversation.items)


def _require_text_size(size: int) -> None:
    if size > (maximum := limits.MAX_CONVERSATION_BYTES):
        raise field_error("input", f"apart from images, the conversation has more than {maximum:,} bytes")


def _given(body: RequestBody) -> dict[str, Any]:
    """Return the fields that the client has set."""
    return body.model_dump(by_alias=True, exclude_unset=True)
