"""`/api/generate` and `/api/chat`, which also load and unload models."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from itertools import groupby
from typing import Annotated

from fastapi import APIRouter, Response

from gpullm.chat import ToolCall
from gpullm.server.bodies import parsed_body
from gpullm.server.errors import ApiError
from gpullm.server.metrics import decode_seconds
from gpullm.server.models import Models, ModelsDependency, ServedModel
from gpullm.server.ollama.protocol import error, nanoseconds, timestamp
from gpullm.server.ollama.requests import IMAGE_IN_CONTEXT, ChatBody, GenerateBody, GenerationBody
from gpullm.server.openai import logprob_record
from gpullm.server.service import Output, Service
from gpullm.server.wire import LINES, Json, StreamResponse, json_response, json_response_in_thread

router = APIRouter()


@router.post("/api/generate")
async def generate(models: ModelsDependency, request: Annotated[GenerateBody, parsed_body(GenerateBody)]) -> Response:
    """Answer a prompt, through the chat template unless it is `raw` or has a `suffix`."""
    return await _GenerateReply(models, await models.pool.find(request.model), request).respond()


@router.post("/api/chat")
async def chat(models: ModelsDependency, request: Annotated[ChatBody, parsed_body(ChatBody)]) -> Response:
    """Generate the assistant's next message."""
    return await _ChatReply(models, await models.pool.find(request.model), request).respond()


class _Reply:
    """The reply to one request, whole or as lines. A subclass says where its route has the text."""

    def __init__(self, models: Models, model: ServedModel, request: GenerationBody) -> None:
        self._models, self._model, self._request, self._name = models, model, request, request.model or model.name
        self._keep_alive, self._needs = request.keep_alive_seconds, request.needs()
        self._started, self._load_seconds = time.perf_counter(), 0.0

    async def respond(self) -> Response:
        request = self._request
        if request.is_empty and self._keep_alive == 0:
            if self._model.users:  # draining it would hold up new requests until the longest of theirs has ended
                self._model.keep_alive = 0
            else:
                await self._models.pool.unload(self._model, "a client asked")
            return json_response(self._line(done_reason="unload"))
        # Before the load, which could evict another model, and outlast the time in which a status can be sent.
        abilities = (await self._model.describe()).abilities
        if lacking := [word for ability, word in self._needs.items() if ability not in abilities]:
            raise ApiError(400, f'"{self._name}" does not support {lacking[0]}')  # clients try again without it
        await self._models.read_images(self._model.name, request.inline_images)
        if request.stream and not (request.is_empty or request.render_only):
            # The format has no comments, but every client takes a line with no text.
            return StreamResponse(self._lines(), LINES._replace(keep_alive=LINES.frame(self._line())), error)
        service = await self._load()
        if request.is_empty:
            return json_response(self._line(done_reason="load"))
        prompt, params = await asyncio.to_thread(request.task, service)
        if request.render_only:
            text = await asyncio.to_thread(service.prompt_text, prompt, "[img]")
            counts = _if_any(image_count=len(request.inline_images))
            return json_response(self._line(_debug_info={"rendered_template": text, **counts}))
        (whole,) = await service.generate([(prompt, params)])
        return await json_response_in_thread(
            lambda: self._line(**self._content(service, whole), **self._summary(whole, [*prompt, *whole.tokens]))
        )

    def _text(self, output: Output | None) -> Json:
        """Return the fields for what the model wrote, or for nothing."""
        raise NotImplementedError

    def _summary(self, last: Output, tokens: list[int]) -> Json:
        """Return the fields of the last line. `tokens` are those of the prompt and the reply."""
        assert last.usage and last.timings
        return {
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(time.perf_counter() - self._started),
            "load_duration": nanoseconds(self._load_seconds + last.timings.planning),
            "prompt_eval_count": last.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(last.timings.prompt),
            "eval_count": last.usage.completion_tokens,
            "eval_duration": nanoseconds(decode_seconds(last.timings)),
        }

    async def _load(self) -> Service:
        service = await self._models.use(self._model.name, keep_alive=self._keep_alive)
        self._load_seconds = time.perf_counter() - self._started
        return service

    async def _lines(self) -> AsyncGenerator[Json, None]:
        service = await self._load()
        task = await asyncio.to_thread(self._request.task, service)
        tokens = list(task[0])
        async with aclosing(service.stream([task])) as chunks:
            async for _, chunk in chunks:
                tokens += chunk.tokens
                if (content := self._content(service, chunk)) != self._text(None):
                    yield self._line(**content)
        yield self._line(**self._summary(chunk, tokens))  # some clients take nothing from this line but its counts

    def _content(self, service: Service, output: Output) -> Json:
        records = [logprob_record(service, record) for record in output.logprobs or ()]
        return self._text(output) | _if_any(logprobs=records)

    def _line(self, **fields: object) -> Json:
        start = {"model": self._name, "created_at": timestamp()}
        return start | self._text(None) | {"done": "done_reason" in fields} | fields


class _GenerateReply(_Reply):
    _request: GenerateBody

    def _text(self, output: Output | None) -> Json:
        return {"response": output.text, **_if_any(thinking=output.reasoning)} if output else {"response": ""}

    def _summary(self, last: Output, tokens: list[int]) -> Json:
        context = [max(token, IMAGE_IN_CONTEXT) for token in tokens] if self._request.images else tokens
        return super()._summary(last, tokens) | ({} if self._request.raw else {"context": context})


class _ChatReply(_Reply):
    def __init__(self, models: Models, model: ServedModel, request: ChatBody) -> None:
        super().__init__(models, model, request)
        self._parts: list[ToolCall] = []  # of the calls that have not been sent

    def _text(self, output: Output | None) -> Json:
        if not output:
            return {"message": {"role": "assistant", "content": ""}}
        others = _if_any(thinking=output.reasoning, tool_calls=list(self._finished_calls(output)))
        return {"message": {"role": "assistant", "content": output.text, **others}}

    def _finished_calls(self, output: Output) -> Iterator[Json]:
        """Yield each call once the next has begun, or the reply has ended. One that was cut short is left out."""
        self._parts += output.tool_calls
        if not self._parts or (not output.finish_reason and self._parts[0].index == self._parts[-1].index):
            return
        calls = [list(parts) for _, parts in groupby(self._parts, lambda part: part.index)]
        self._parts = [] if output.finish_reason else calls.pop()
        for parts in calls:
            with suppress(json.JSONDecodeError):
                first, arguments = parts[0], json.loads("".join(part.arguments for part in parts))
                yield {"id": first.id, "function": {"index": first.index, "name": first.name, "arguments": arguments}}


def _if_any(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
