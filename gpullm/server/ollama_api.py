"""Ollama's API. The model is loaded once, so the routes and fields that would manage or reload models do not."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

import gguf
import numpy as np
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

import gpullm
from gpullm.chat import Chat, ToolCall
from gpullm.engine.processor import Prompt
from gpullm.errors import ContextOverflowError
from gpullm.sampling.params import MAX_TOP_LOGPROBS
from gpullm.server import limits
from gpullm.server.bodies import (
    ANY_OBJECT,
    FailFastList,
    NeutralValues,
    RequestBody,
    SamplingBody,
    Texts,
    parsed_body,
    token_limit,
    with_schema,
)
from gpullm.server.errors import ApiError, field_error
from gpullm.server.metrics import decode_seconds
from gpullm.server.openai_api import logprob_record
from gpullm.server.responses import LINES, Json, StreamResponse, json_response, json_response_in_thread
from gpullm.server.service import Output, Service, ServiceDependency, Task, require_constraint_size
from gpullm.tokenizers import Infill

router = APIRouter()

_API_VERSION = "0.12.11"  # clients choose features by it
_NEVER = "9999-01-01T00:00:00Z"
_MAX_SHOWN_ARRAY = 256  # without `verbose`, which also gives the vocabulary

FormatOutput = Callable[[Output], Json]


class Options(SamplingBody):
    """The `options` object."""

    ignored = frozenset(
        {"num_gpu", "main_gpu", "num_thread", "num_batch", "numa", "use_mmap", "use_mlock"}  # for loading
        | {"low_vram", "f16_kv", "vocab_only", "logits_all", "embedding_only", "num_gqa"}  # retired
        | {"penalize_newline", "tfs_z", "rope_frequency_base", "rope_frequency_scale"}  # retired too
        | {"num_keep"}  # for a shift of the context, which never happens here
    )

    num_predict: int | None = None
    num_ctx: int | None = Field(default=None, ge=0)


class ModelRequest(RequestBody):
    """The fields of every request that runs the model."""

    ignored = frozenset({"keep_alive"})

    model: str = ""
    options: Options = Options()


class GenerationRequest(ModelRequest):
    """The fields that `/api/generate` and `/api/chat` share."""

    unsupported: ClassVar[NeutralValues] = {"shift": (False,), "truncate": (False,)}

    stream: bool = True
    format: Any = ""
    think: Any = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def build_prompt(self, service: Service) -> Prompt | None:
        """Return the prompt, or None if the request only asks for the model to be loaded."""
        raise NotImplementedError

    def task(self, service: Service) -> Task | None:
        """Return the prompt and its parameters, limited to `num_ctx`, or None if there is no prompt."""
        given = self.options.sampling() | token_limit("num_predict", self.options.num_predict)
        if not (self.format in ("", "json") or isinstance(self.format, dict)):
            raise field_error("format", 'format must be "json" or a JSON Schema')
        if self.format != "":
            given = with_schema(given, "format", ANY_OBJECT if self.format == "json" else self.format)
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "top_logprobs needs logprobs to be true")
        params = service.params({**given, "logprobs": self.top_logprobs if self.logprobs else None})
        if (prompt := self.build_prompt(service)) is None:
            return None
        if (context := self.options.num_ctx) and context < service.llm.context_length:
            if (length := len(service.tokenize(prompt))) >= context:
                raise ContextOverflowError(
                    f"the prompt has {length} tokens, which leaves no room in num_ctx of {context}"
                )
            if params.max_tokens is None or length + params.max_tokens > context:
                params = replace(params, max_tokens=context - length)
        return prompt, params


class GenerateRequest(GenerationRequest):
    """The body of `/api/generate`."""

    unsupported = {**GenerationRequest.unsupported, "template": ("",), "images": ([],), "context": ([],)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False

    def build_prompt(self, service: Service) -> Prompt | None:
        if not (self.prompt or self.suffix):
            return None
        if self.raw and self.suffix:
            raise field_error("suffix", "suffix cannot be used with raw")
        if not (self.raw or self.suffix or service.llm.chat_template is None):
            system = [{"role": "system", "content": self.system}] if self.system else []
            return Chat([*system, {"role": "user", "content": self.prompt}], reasoning=self.think)
        if field := "system" if self.system else "think" if self.think else None:
            raise field_error(field, f"{field} needs a chat template, and neither raw nor suffix")
        return Infill(self.prompt, self.suffix) if self.suffix else self.prompt


class Message(RequestBody):
    """One message of a chat, in Ollama's format."""

    unsupported: ClassVar[NeutralValues] = {"images": ([],)}

    role: str
    content: str = ""
    thinking: str = Field("", serialization_alias="reasoning_content")
    tool_calls: FailFastList[Json] = []
    tool_name: str = Field("", serialization_alias="name")
    tool_call_id: str = ""

    def in_openai_form(self) -> Json:
        """Return the message under OpenAI's field names, which `Chat` takes."""
        return {"content": "", **self.model_dump(by_alias=True, exclude_defaults=True)}


class ChatRequest(GenerationRequest):
    """The body of `/api/chat`."""

    messages: FailFastList[Message] = Field([], max_length=limits.MAX_MESSAGES)
    tools: FailFastList[Json] = []

    def build_prompt(self, service: Service) -> Prompt | None:
        if not self.messages:
            return None
        require_constraint_size("tools", self.tools)
        last = self.messages[-1]
        return Chat(
            [message.in_openai_form() for message in self.messages],
            tools=self.tools or None,
            reasoning=self.think,
            continues=last.role == "assistant" and not last.tool_calls,
        )


class EmbedRequest(ModelRequest):
    """The body of `/api/embed`."""

    input: Texts = []
    truncate: bool = False
    dimensions: int | None = None


class EmbeddingsRequest(ModelRequest):
    """The body of `/api/embeddings`."""

    prompt: str = ""


class ShowRequest(RequestBody):
    """The body of `/api/show`."""

    unsupported = {"system": ("",), "template": ("",), "options": ({},)}

    model: str = ""
    name: str = ""
    verbose: bool = False


def error(failure: ApiError) -> Json:
    """Return an error in Ollama's format."""
    return {"error": failure.message}


@router.api_route("/", methods=["GET", "HEAD"])
async def heartbeat() -> Response:
    """Answer the probe with which clients check that the server is up."""
    return PlainTextResponse("gpullm is running")


@router.get("/api/version")
async def version() -> Response:
    """Return the Ollama version that is imitated, and gpullm's own."""
    return json_response({"version": _API_VERSION, "gpullm": gpullm.__version__})


@router.get("/api/tags")
async def tags(service: ServiceDependency) -> Response:
    """List the model under each of its names."""
    return json_response({"models": [{**entry, "modified_at": _time(service.started)} for entry in _entries(service)]})


@router.get("/api/ps")
async def loaded(service: ServiceDependency) -> Response:
    """List the model as loaded, with its GPU memory and context length."""
    on_gpus = sum(share.weight_bytes for share in service.llm.placement if share.device.startswith("cuda"))
    state = {"expires_at": _NEVER, "size_vram": on_gpus, "context_length": service.llm.context_length}
    return json_response({"models": [entry | state for entry in _entries(service)]})


@router.post("/api/show")
async def show(service: ServiceDependency, request: Annotated[ShowRequest, parsed_body(ShowRequest)]) -> Response:
    """Return the model's metadata, template and capabilities."""
    service.resolve_name(request.model or request.name)
    llm, capabilities = service.llm, await asyncio.to_thread(_capabilities, service)

    def shown(value: object) -> object:
        if not isinstance(value, tuple | np.ndarray):
            return _printable(value)
        if len(value) > _MAX_SHOWN_ARRAY and not request.verbose:
            return None
        return value.tolist() if isinstance(value, np.ndarray) else list(map(shown, value))

    return await json_response_in_thread(
        lambda: {
            # Continue offers infill only if it finds this name from Ollama's templates. Here it is a Jinja comment.
            "template": (llm.chat_template or "") + "{# .Suffix #}" * ("insert" in capabilities),
            "modelfile": "",
            "parameters": f"num_ctx {llm.context_length}",
            "details": _details(service),
            "model_info": {key: shown(value) for key, value in llm.metadata.items() if "chat_template" not in key},
            "capabilities": capabilities,
            "modified_at": _time(service.started),
        }
    )


@router.post("/api/generate")
async def generate(
    service: ServiceDependency, request: Annotated[GenerateRequest, parsed_body(GenerateRequest)]
) -> Response:
    """Answer a prompt, through the chat template unless it is `raw` or has a `suffix`."""

    def format_output(output: Output) -> Json:
        return {"response": output.text, **_thinking(output)}

    return await _respond(service, request, format_output, {"response": ""})


@router.post("/api/chat")
async def chat(service: ServiceDependency, request: Annotated[ChatRequest, parsed_body(ChatRequest)]) -> Response:
    """Generate the assistant's next message."""
    parts: list[ToolCall] = []

    def format_output(output: Output) -> Json:
        message = {"role": "assistant", "content": output.text, **_thinking(output)}
        parts.extend(output.tool_calls)
        if output.finish_reason and (calls := list(_complete_calls(parts))):
            message["tool_calls"] = calls
        return {"message": message}

    return await _respond(service, request, format_output, {"message": {"role": "assistant", "content": ""}})


@router.post("/api/embed")
async def embed(service: ServiceDependency, request: Annotated[EmbedRequest, parsed_body(EmbedRequest)]) -> Response:
    """Return a normalized vector for each text."""
    name, started = service.resolve_name(request.model), time.perf_counter()
    if request.input in ([], [""]):
        return json_response({"model": name, "embeddings": []})
    vectors, tokens = await service.embed(
        request.input, request.dimensions, context=request.options.num_ctx, truncate=request.truncate
    )
    durations = {"total_duration": _nanoseconds(time.perf_counter() - started), "load_duration": 0}
    return await json_response_in_thread(
        lambda: {"model": name, "embeddings": vectors.tolist(), "prompt_eval_count": tokens, **durations}
    )


@router.post("/api/embeddings")
async def embeddings(
    service: ServiceDependency, request: Annotated[EmbeddingsRequest, parsed_body(EmbeddingsRequest)]
) -> Response:
    """Return one vector that is not normalized, as this older route does."""
    service.resolve_name(request.model)
    if not request.prompt:
        return json_response({"embedding": []})
    vectors, _ = await service.embed([request.prompt], None, normalize=False, context=request.options.num_ctx)
    return json_response({"embedding": vectors[0].tolist()})


@router.post("/api/pull")
@router.post("/api/push")
@router.post("/api/create")
@router.post("/api/copy")
@router.delete("/api/delete")
@router.api_route("/api/blobs/{digest}", methods=["HEAD", "POST"])
async def manage(service: ServiceDependency) -> Response:
    """Refuse the routes that would manage models."""
    raise ApiError(400, f"gpullm does not manage models: it serves {service.name!r}, which it was started with")


async def _respond(service: Service, request: GenerationRequest, format_output: FormatOutput, empty: Json) -> Response:
    """Run a request, streamed or not. `empty` is what `format_output` returns for an output with no content."""
    name = service.resolve_name(request.model)

    def line(content: Json, ending: Json) -> Json:
        return {"model": name, "created_at": _time(), **content, "done": bool(ending), **ending}

    def content_of(output: Output) -> Json:
        records = [logprob_record(service, record) for record in output.logprobs or ()]
        return {**format_output(output), "logprobs": records} if records else format_output(output)

    async def lines(task: Task) -> AsyncGenerator[Json, None]:
        async with aclosing(service.stream([task])) as chunks:
            async for _, chunk in chunks:
                if (content := content_of(chunk)) != empty:
                    yield line(content, {})
        # Some clients take nothing from the last line but its counts.
        yield line(empty, _summary(chunk))

    if (task := await asyncio.to_thread(request.task, service)) is None:
        return json_response(line(empty, {"done_reason": "load"}))
    if request.stream:
        return StreamResponse(lines(task), LINES, error)
    (completion,) = await service.generate([task])
    return await json_response_in_thread(lambda: line(content_of(completion), _summary(completion)))


def _summary(output: Output) -> Json:
    assert output.usage and output.timings
    return {
        "done_reason": "length" if output.finish_reason == "length" else "stop",
        "total_duration": _nanoseconds(output.timings.total),
        "load_duration": _nanoseconds(output.timings.planning),
        "prompt_eval_count": output.usage.prompt_tokens,
        "prompt_eval_duration": _nanoseconds(output.timings.prompt),
        "eval_count": output.usage.completion_tokens,
        "eval_duration": _nanoseconds(decode_seconds(output.timings)),
    }


def _thinking(output: Output) -> Json:
    return {"thinking": output.reasoning} if output.reasoning else {}


def _complete_calls(parts: Iterable[ToolCall]) -> Iterator[Json]:
    """Yield the complete tool calls. Arguments are an object here, so a call that was cut short is left out."""
    by_index: dict[int, list[ToolCall]] = {}
    for part in parts:
        by_index.setdefault(part.index, []).append(part)
    for index, own in by_index.items():
        with suppress(json.JSONDecodeError):
            arguments = json.loads("".join(part.arguments for part in own))
            yield {"id": own[0].id, "function": {"index": index, "name": own[0].name, "arguments": arguments}}


def _capabilities(service: Service) -> list[str]:
    llm = service.llm
    generates = "generate" in llm.abilities
    holds = {
        "completion": generates,
        "tools": generates and "tools" in llm.chat_abilities,
        "thinking": generates and "reasoning" in llm.chat_abilities,
        "insert": generates and {"fim_prefix", "fim_suffix", "fim_middle"} <= llm.tokenizer.special_tokens.keys(),
        # Any decoder can embed, but clients take this to mean that the model was trained for it.
        "embedding": not generates or any(key.endswith(".pooling_type") for key in llm.metadata),
    }
    return [name for name, is_held in holds.items() if is_held]


def _entries(service: Service) -> list[Json]:
    """Return an entry for each name.

    The digest is of the description, since hashing the weights would read them all.
    """
    size, details = sum(share.weight_bytes for share in service.llm.placement), _details(service)
    digest = hashlib.sha256(repr((service.name, size, details)).encode()).hexdigest()
    return [{"name": name, "model": name, "size": size, "digest": digest, "details": details} for name in service.names]


def _details(service: Service) -> Json:
    metadata = service.llm.metadata
    mixes = {str(mix.value): mix.name.partition("_")[2] for mix in gguf.LlamaFileType}
    return {
        "parent_model": "",
        "format": "gguf",
        "family": metadata["general.architecture"],
        "families": [metadata["general.architecture"]],
        "parameter_size": _printable(str(metadata.get("general.size_label", ""))),
        "quantization_level": mixes.get(str(metadata.get("general.file_type")), ""),  # a file may hold any type here
    }


def _printable(value: object) -> object:
    """Replace the invalid bytes of a string, since those in a model file need not be UTF-8."""
    return value.encode(errors="surrogateescape").decode(errors="replace") if isinstance(value, str) else value


def _time(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time(), UTC).isoformat().replace("+00:00", "Z")


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
