"""`/v1/chat/completions`."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import AfterValidator, Field

from gpullm.chat import Chat, ToolCall
from gpullm.sampling.params import MAX_TOP_LOGPROBS
from gpullm.server import limits
from gpullm.server.bodies import FailFastList, RequestBody, parsed_body, template_options
from gpullm.server.errors import field_error
from gpullm.server.images import InlineImage
from gpullm.server.models import ModelsDependency
from gpullm.server.openai.choices import FormatChoice, GenerationBody, Naming, respond
from gpullm.server.openai.objects import logprob_record
from gpullm.server.openai.tools import AUTO, Callee, InputDecoder, Tool, Toolbox, ToolChoice, custom_call
from gpullm.server.request import GenerationRequest
from gpullm.server.service import Output, Service, Task
from gpullm.server.wire import Json
from gpullm.tokenizers import Tokenizer

router = APIRouter(prefix="/v1")


class Reasoning(RequestBody):
    """The `reasoning` object. `enabled` and `max_tokens` are OpenRouter's."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None

    def budget(self) -> Json:
        """Return the field of `SamplingParams` that it sets, if any."""
        return {} if self.max_tokens is None else {"reasoning_budget": self.max_tokens}


class ReasoningBody(RequestBody):
    """The fields that say whether a model reasons, and how hard."""

    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}

    def template_options(self) -> Json:
        """Return the `reasoning` and `template_variables` of a `Chat`."""
        effort = self.reasoning.effort or self.reasoning_effort
        return template_options(self.chat_template_kwargs, self.reasoning.enabled, effort)


def _with_inline_images(content: object) -> object:
    """Return a message's content with an `InlineImage` for each part that is an image, however deep it lies.

    `Chat` would take the text of such a part for a path.
    """
    if isinstance(content, list):
        return list(map(_with_inline_images, content))
    if not isinstance(content, dict):
        return content
    if content.get("type") not in ("image_url", "input_image", "image"):
        return {key: _with_inline_images(value) for key, value in content.items()}
    source = content.get("image_url", content.get("image"))
    if isinstance(source, dict):
        return InlineImage(source.get("url"), source.get("detail"))
    return InlineImage(source, content.get("detail"))


Message = Annotated[Json, AfterValidator(lambda given: given | {"content": _with_inline_images(given.get("content"))})]


class ChatBody(GenerationBody, ReasoningBody):
    """The body of `/v1/chat/completions`."""

    unsupported = {
        **GenerationBody.unsupported,
        "modalities": (["text"],),
        **dict.fromkeys(("audio", "moderation", "web_search_options", "chat_template"), ()),
    }

    messages: FailFastList[Message] = Field(max_length=limits.MAX_MESSAGES)
    tools: FailFastList[Tool] = []
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    functions: FailFastList[Tool] = []
    function_call: ToolChoice = AUTO
    continue_final_message: bool | Literal["content"] | None = None
    add_generation_prompt: bool | None = None
    echo: bool = False
    reasoning_format: Literal["auto", "deepseek", "parsed", "deepseek-legacy", "none", "raw"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @cached_property
    def toolbox(self) -> Toolbox:
        """Its `tools`, or the `functions` that came before them."""
        if self.functions and self.tools:
            raise field_error("functions", "functions and tools cannot be used together")
        return Toolbox(self.functions, self.function_call) if self.functions else Toolbox(self.tools, self.tool_choice)

    def chat(self, as_part: Callable[[InlineImage], Json] = InlineImage.part) -> Chat:
        """Translate the messages, tools and reasoning fields to a `Chat`. `as_part` translates each image."""
        return Chat(
            [_with_function_calls(_with_image_parts(message, as_part)) for message in self.messages],
            tools=self.toolbox.functions or None,
            tool_choice=self.toolbox.choice,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            continues=self._continues(),
            **self.template_options(),
        )

    def translate(self, tokenizer: Tokenizer) -> GenerationRequest:
        """Return the request in the server's own terms."""
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "top_logprobs needs logprobs to be true")
        alternatives = self.top_logprobs or self.n_probs if self.logprobs or self.n_probs else None
        sampling = self.sampling_with(tokenizer, alternatives, has_text=not self.toolbox.forces_call)
        return GenerationRequest(
            prompts=[self.chat()], sampling=self.reasoning.budget() | sampling, choices=self.n, lora=self.lora_scales()
        )

    def _continues(self) -> bool:
        """Return whether the reply goes on with the last message, as by default it does with the assistant's text."""
        last = self.messages[-1] if self.messages else {}
        is_prefill = last.get("role") == "assistant" and not (last.get("tool_calls") or last.get("function_call"))
        wanted = self.continue_final_message
        continues = bool(is_prefill and not self.add_generation_prompt if wanted is None else wanted)
        if self.add_generation_prompt is continues:
            message = "add_generation_prompt must be false if the last message is continued, and else true"
            raise field_error("add_generation_prompt", message)
        return continues


@router.post("/chat/completions")
async def chat_completions(models: ModelsDependency, request: Annotated[ChatBody, parsed_body(ChatBody)]) -> Response:
    """Generate the assistant's next message, or the rest of its last one."""

    def prepare(service: Service) -> tuple[list[Task], FormatChoice]:
        translated = request.translate(service.llm.tokenizer)
        (chat,) = translated.prompts
        prefill = chat.messages[-1]["content"] if request.echo and isinstance(chat, Chat) and chat.continues else ""
        return service.tasks(translated), _Messages(service, request, prefill).choice

    await models.read_images(request.model, request.inline_images)
    naming = Naming("chatcmpl", "chat.completion", "chat.completion.chunk")
    return await respond(models, request, naming, lambda service: asyncio.to_thread(prepare, service))


class _Messages:
    """The choices of a chat. The first output of each has the role, and `prefill` in front of its text."""

    def __init__(self, service: Service, request: ChatBody, prefill: str) -> None:
        self._service, self._request, self._prefill = service, request, prefill
        self._callees: Mapping[str, Callee] = request.toolbox.callees
        self._format = request.reasoning_format or service.defaults.reasoning_format
        self._started: set[int] = set()
        self._thinking: set[int] = set()  # the choices whose content has an open `<think>`
        self._decoders: dict[tuple[int, int], InputDecoder] = {}  # for custom tools, by choice and call

    def choice(self, index: int, output: Output) -> Json:
        message, text, reason = Json(), output.text, str(output.finish_reason or "")
        if self._format in ("deepseek-legacy", "none", "raw"):
            text = self._tagged_reasoning(index, output) + text
        if index not in self._started:
            self._started.add(index)
            message, text = {"role": "assistant", "content": None if output.tool_calls else ""}, self._prefill + text
        if text:
            message["content"] = text
        if output.reasoning and self._format not in ("none", "raw"):  # under llama-server's name, and under Ollama's
            message["reasoning_content"] = message["reasoning"] = output.reasoning
        calls = [self._call(index, call) for call in output.tool_calls]
        if self._request.functions:
            message |= {"function_call": calls[0]["function"]} if calls else {}
            reason = "function_call" if reason == "tool_calls" else reason
        elif calls:
            message["tool_calls"] = calls
        records = [
            self._request.probabilities(logprob_record(self._service, record)) for record in output.logprobs or ()
        ]
        return {
            "index": index,
            **({"delta": message} if self._request.stream else {"message": {**message, "refusal": None}}),
            "logprobs": None if output.logprobs is None else {"content": records, "refusal": None},
            "finish_reason": reason or None,
        }

    def _tagged_reasoning(self, index: int, output: Output) -> str:
        """Return an output's reasoning as a part of the content, where it stands between `<think>` tags."""
        opening = "<think>" if output.reasoning and index not in self._thinking else ""
        if opening:
            self._thinking.add(index)
        if index in self._thinking and (output.text or output.tool_calls or output.finish_reason == "stop"):
            self._thinking.remove(index)
            return opening + output.reasoning + "</think>"
        return opening + output.reasoning

    def _call(self, index: int, call: ToolCall) -> Json:
        if call.id and self._callees[call.name].is_custom:
            self._decoders[index, call.index] = InputDecoder()
        kind, content = "function", {"arguments": call.arguments}
        if decoder := self._decoders.get((index, call.index)):
            kind, content = "custom", {"input": decoder.add(call.arguments)}
        position = {"index": call.index} if self._request.stream else {}
        if not call.id:
            return {**position, kind: content}
        return {**position, "id": call.id, "type": kind, kind: {"name": call.name, **content}}


def _with_image_parts(message: Json, as_part: Callable[[InlineImage], Json]) -> Json:
    if not isinstance(parts := message["content"], list):
        return message
    return message | {"content": [as_part(part) if isinstance(part, InlineImage) else part for part in parts]}


def _with_function_calls(message: Json) -> Json:
    """Return a message with its calls of custom tools as calls of functions. `Chat` checks the rest."""

    def as_function(call: object) -> object:
        if not isinstance(call, dict) or not isinstance(custom := call.get("custom"), dict):
            return call
        return {"id": call.get("id"), "function": custom_call(custom.get("name"), custom.get("input"))}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_function, calls))} if isinstance(calls, list) else message
