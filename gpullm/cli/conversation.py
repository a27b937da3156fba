"""The messages behind `gpullm chat`, and which of them still fit in the context."""

import json
import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from gpullm.chat import Chat
from gpullm.engine import Chunk
from gpullm.errors import ContextOverflowError
from gpullm.images import InputImage
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams

logger = logging.getLogger(__name__)

Message = dict[str, Any]


def user_message(text: str, images: Sequence[InputImage]) -> Message:
    """Return a message with its images before its text."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


class Conversation:
    """A list of exchanges, each a question and its reply. A reply that is stopped before its first word adds none."""

    def __init__(
        self, llm: LLM, params: SamplingParams, *, context_shift: bool, template_variables: dict[str, Any] | None
    ) -> None:
        self._llm, self._params, self._context_shift, self._variables = llm, params, context_shift, template_variables
        self.system: str | None = None
        self.reasoning: bool | str | None = None
        self.exchanges: list[tuple[Message, Message]] = []
        self._dropped = 0  # of the first exchanges

    @property
    def can_shift(self) -> bool:
        """Whether an exchange before the last can still be dropped from the context."""
        return self._context_shift and self._dropped < len(self.exchanges) - 1

    @property
    def can_continue(self) -> bool:
        """Whether the last reply can be continued.

        A constraint would start over, and a template would end reasoning.
        """
        _, reply = self._last()
        is_constrained = (self._params.json_schema, self._params.grammar, self._params.regex) != (None, None, None)
        return not is_constrained and bool(reply["content"] or "reasoning_content" not in reply)

    def to_json(self) -> str:
        """Return all messages in OpenAI's format, including those that were dropped from the context.

        Images are inline, so that the result depends on no other file.
        """

        def saved(part: Message) -> Message:
            return {"type": "image_url", "image_url": {"url": part["image"].data_url()}} if "image" in part else part

        messages = [
            one | {"content": list(map(saved, one["content"]))} if isinstance(one["content"], list) else one
            for one in self._messages(self.exchanges)
        ]
        return json.dumps(messages, ensure_ascii=False, indent=2)

    def keep(self, count: int) -> None:
        """Delete all but the first `count` exchanges."""
        del self.exchanges[count:]
        self._dropped = min(self._dropped, max(0, count - 1))

    def ask(self, text: str, images: Sequence[InputImage]) -> Generator[Chunk, None, None]:
        """Stream the reply to a new message."""
        return self._reply(len(self.exchanges), user_message(text, images))

    def regenerate(self) -> Generator[Chunk, None, None]:
        """Stream a new reply to the last message, replacing the old one."""
        return self._reply(len(self.exchanges) - 1, self._last()[0])

    def continue_reply(self) -> Generator[Chunk, None, None]:
        """Stream the rest of the last reply."""
        if not self.can_continue:
            raise ValueError("a reply cannot be continued in its reasoning, or under a constraint; use /regen")
        return self._reply(len(self.exchanges) - 1, *self._last())

    def undo(self) -> None:
        """Delete the last exchange."""
        self._last()
        self.keep(len(self.exchanges) - 1)

    def supports_reasoning_switch(self) -> bool:
        """Return whether the reasoning mode changes what the template renders."""
        question = [{"role": "user", "content": "?"}]
        chats = (Chat(question, reasoning=mode, template_variables=self._variables) for mode in (False, "high"))
        return len(set(map(self._llm.render, chats))) > 1

    def _last(self) -> tuple[Message, Message]:
        if not self.exchanges:
            raise ValueError("nothing has been said yet")
        return self.exchanges[-1]

    def _reply(
        self, index: int, question: Message, partial_reply: Message | None = None
    ) -> Generator[Chunk, None, None]:
        """Stream a reply into the exchange at `index`. The text so far is kept even if the stream is closed early."""
        chat = self._fit_to_context(index, [question, partial_reply] if partial_reply else [question])
        reply = dict(partial_reply or {"role": "assistant", "content": ""})
        with closing(self._llm.stream(chat, self._params)) as chunks:
            for chunk in chunks:
                reply["content"] += chunk.text
                if chunk.reasoning:
                    reply["reasoning_content"] = reply.get("reasoning_content", "") + chunk.reasoning
                if chunk.text or chunk.reasoning or chunk.finish_reason:
                    self.exchanges[index:] = [(question, reply)]
                yield chunk

    def _fit_to_context(self, index: int, newest: list[Message]) -> Chat:
        """Return the chat to send, without the oldest exchanges if the context is nearly full.

        Dropping any changes the prompt's start, so all of it is computed again. Half of the context is therefore freed
        at once.
        """
        context, first = self._llm.context_length, min(self._dropped, index)

        def chat(start: int) -> Chat:
            return self._chat(self.exchanges[start:index], newest)

        def length(start: int) -> int:
            return len(self._llm.tokenize(chat(start)))

        reply_room = min(context // 4, self._params.max_tokens or context)
        if (needed := length(first)) + reply_room > context and self._context_shift:
            start = next((at for at in range(first, index) if length(at) <= context // 2), index)
            if (needed := length(start)) < context and start > first:
                logger.warning(
                    "the context of %d tokens is nearly full, so the model forgets the oldest %d of %d exchanges",
                    *(context, start - first, index - first),
                )
                first = self._dropped = start
        if needed >= context:
            hint = "use /clear or /undo" if first < index and not self._context_shift else "say less"
            raise ContextOverflowError(
                f"this takes {needed} tokens, and the context is {context}; {hint}, or start again with a larger -c"
            )
        return chat(first)

    def _chat(self, exchanges: list[tuple[Message, Message]], newest: list[Message]) -> Chat:
        return Chat(
            self._messages(exchanges) + newest,
            reasoning=self.reasoning,
            continues=newest[-1]["role"] == "assistant",
            template_variables=self._variables,
        )

    def _messages(self, exchanges: list[tuple[Message, Message]]) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + [message for exchange in exchanges for message in exchange]
