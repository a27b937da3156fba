"""A model's chat template: what it can render, and the prompt that it makes of a `Chat`."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from gpullm.chat import mending
from gpullm.chat.chat import Chat, Message
from gpullm.chat.sandbox import Sandbox
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.tokenizers import Tokenizer
from gpullm.tokenizers.sealing import SEAL

logger = logging.getLogger(__name__)

_END = "\ud801"  # of a message that is to be continued


def stored_templates(metadata: Metadata) -> list[str]:
    """The sources of the file's own: the usual one, then the one for tools."""
    sources = []
    for key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use"):
        try:
            sources.append(metadata.text(key, ""))
        except ModelError as error:  # plain completion needs no template
            logger.warning("%s, so it is not used", error)
    return [source for source in sources if source]


class ChatTemplate:
    """It costs nothing until it is used, so a broken one does not stop plain completion. Any thread may use it."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._control = source, tokenizer.control_tokens
        self._sandbox = Sandbox(source, list(self._control))
        self._special = {
            f"{name}_token": self._sealed(tokenizer.token_bytes(token, special=True).decode(errors="replace"))
            for name, role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("sep", "separator"))
            if (token := tokenizer.special_tokens.get(role)) is not None
        }

    def render(self, chat: Chat) -> str:
        """With its control tokens sealed."""
        messages = mending.with_call_ids(list(map(dict, chat.messages)))
        if not self._shows_calls and any(one["role"] == "tool" or "tool_calls" in one for one in messages):
            logger.warning("the chat template may leave out the conversation's tool calls or their results")
        for mend in self._mends:
            messages = mend(messages)
        if messages[0]["role"] == "system" and messages[-1]["role"] != "user" and self._forgets_system:
            logger.warning("the chat template shows the system message only when the user has spoken last")
        if chat.continues:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + _END}
        try:
            text = self._render_chat(chat, list(map(mending.with_thinking, messages)))
        except ModelError as error:  # it has rendered the probes, so this conversation is the cause
            raise ValueError(f"{error}, with these {len(messages):,} messages") from None
        if chat.continues:
            text, found, _ = text.partition(_END)
            if not found:
                raise UnsupportedError("the chat template does not write the last message, so that cannot be continued")
        elif chat.reasoning is False and text.rstrip().endswith("<think>"):  # a template without a switch
            text += f"\n{self._sealed('</think>')}\n\n"
        return text

    def close(self) -> None:
        self._sandbox.close()

    def _render_chat(self, chat: Chat, messages: list[Message]) -> str:
        variables = self._reasoning(chat.reasoning) | {"add_generation_prompt": not chat.continues}
        variables |= chat.template_variables or {}
        try:
            return self._render(messages, variables | {"tools": chat.tools})
        except ValueError:
            if not chat.tools:
                raise
        return self._render(messages, variables | {"tools": list(map(mending.plain_tool, chat.tools))})

    def _reasoning(self, reasoning: bool | str | None) -> dict[str, Any]:
        if reasoning is None:
            return {}
        if reasoning and not any(word in self.source.lower() for word in ("think", "reasoning")):
            logger.warning("reasoning has no effect: the chat template has no switch for it")
        efforts: dict[object, str] = {False: "low", "minimal": "low"}  # gpt-oss has no less
        effort = {} if reasoning is True else {"reasoning_effort": efforts.get(reasoning, reasoning)}
        return {"enable_thinking": bool(reasoning), "thinking": bool(reasoning), **effort}

    @cached_property
    def _mends(self) -> list[Callable[[list[Message]], list[Message]]]:
        # Without this, a template that needs a variable of the caller's would seem to lack everything.
        mends = mending.MENDS * self._shows(mending.PLAIN_PROBE) + mending.CALL_MENDS * self._shows_calls
        return [mend.apply for mend in mends if not self._shows(mend.probe)]

    @cached_property
    def _shows_calls(self) -> bool:
        return self._shows(mending.CALL_PROBE)

    @cached_property
    def _forgets_system(self) -> bool:
        """As Mistral Nemo's does."""
        return self._shows_calls and not self._shows(mending.INSTRUCTED_CALL_PROBE)

    def _shows(self, probe: list[Message]) -> bool:
        try:
            text = self._render(probe, {})
        except ValueError:
            return False
        return all(word in text for word in mending.words_of(probe))

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._sandbox.render({"messages": messages, **self._special, **usual, **variables})

    def _sealed(self, text: str) -> str:
        return SEAL + text if text in self._control else text
