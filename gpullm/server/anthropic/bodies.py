"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`, and their translation to the server's own request."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from gpullm.chat import Chat
from gpullm.server import limits
from gpullm.server.anthropic.conversation import Content, Message, chat_messages, referenced_tools
from gpullm.server.bodies import FailFastList, RequestBody, SamplingBody, template_options, token_limit, with_schema
from gpullm.server.errors import field_error
from gpullm.server.request import GenerationRequest
from gpullm.server.wire import Json


class Tool(RequestBody):
    """An entry of `tools`. One of any type but `custom` is defined by Anthropic's servers, and is skipped."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}
    input_examples: FailFastList[Json] = []
    defer_loading: bool = False
    strict: bool = True  # as every tool is here

    def function(self) -> Json:
        """Return it as a `Chat` takes it. Templates have no place for examples, so they follow the description."""
        examples = (f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples)
        description = "\n".join([self.description, *examples]).lstrip()
        return {"name": self.name, "description": description, "parameters": self.input_schema}

    def ignored_fields(self) -> Iterator[str]:
        return super().ignored_fields() if self.type == "custom" else iter([self.type])


class ToolChoice(RequestBody):
    """The `tool_choice` object."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self) -> str | Json:
        """Return it as a `Chat` takes it."""
        named = {"type": "function", "function": {"name": self.name}}
        return named if self.type == "tool" else "required" if self.type == "any" else self.type


class ThinkingConfig(RequestBody):
    """The `thinking` object."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"

    @property
    def is_on(self) -> bool:
        """Whether the model is to reason. `between_tools` also turns that off."""
        return self.type in ("enabled", "adaptive")


class OutputFormat(RequestBody):
    """The `format` of `output_config`."""

    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(RequestBody):
    """The `output_config` object."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class PromptBody(RequestBody):
    """The body of `/v1/messages/count_tokens`: the fields that make the prompt."""

    unsupported = dict.fromkeys(("thread", "resumption", "compaction"), ())

    model: str = ""
    system: Content = []
    messages: FailFastList[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    tools: FailFastList[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}  # as llama-server takes it

    def chat(self) -> Chat:
        """Return the conversation. A last message of the assistant's is a prefill, which the reply continues."""
        messages, switch = chat_messages(self.system, self.messages), self.thinking.is_on if self.thinking else None
        return Chat(
            messages,
            tools=[tool.function() for tool in self._loaded_tools()],
            tool_choice=self.tool_choice.translate(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continues=any(last["role"] == "assistant" and not last["tool_calls"] for last in messages[-1:]),
            **template_options(self.chat_template_kwargs, switch, self.output_config.effort),
        )

    def _loaded_tools(self) -> list[Tool]:
        """Return the tools that the model sees.

        A deferred one waits for a reference to it, unless that would have to come from Anthropic's own search.
        """
        loads_all = any(tool.type.startswith("tool_search") for tool in self.tools)
        named = referenced_tools(self.messages) | {self.tool_choice.name}
        custom = (tool for tool in self.tools if tool.type == "custom")
        return [tool for tool in custom if loads_all or not tool.defer_loading or tool.name in named]


class MessagesBody(PromptBody, SamplingBody):
    """The body of `/v1/messages`."""

    max_tokens: int | None = None
    stop_sequences: FailFastList[str] = []
    output_format: OutputFormat | None = None  # where the beta had `output_config.format`
    stream: bool = False

    @property
    def omits_thinking(self) -> bool:
        """Whether the reply's thinking blocks are to be empty, with the reasoning in their signatures."""
        return self.thinking is not None and self.thinking.display == "omitted"

    def translate(self, *, can_reason: bool) -> GenerationRequest:
        """Return the request in the server's own terms, for a model that may have reasoning."""
        chat, given = self.chat(), self.sampling() | token_limit("max_tokens", self.max_tokens)
        if self.stop_sequences:
            given["stop"] = self.stop_sequences
        if form := self.output_config.format or self.output_format:
            if chat.continues and chat.messages[-1]["content"]:
                raise field_error("output_config", "output_config.format cannot be used with a prefilled reply")
            given = with_schema(given, "output_config.format", form.content)
        return GenerationRequest(prompts=[chat], sampling=given | self._budget(chat, can_reason))

    def _budget(self, chat: Chat, can_reason: bool) -> dict[str, Any]:
        if chat.reasoning is False:
            # Some models reason whatever their template says, and the client expects the first block to be text.
            return {"reasoning_budget": 0} if can_reason else {}
        budget = self.thinking.budget_tokens if self.thinking else None
        return {} if budget is None else {"reasoning_budget": budget}
