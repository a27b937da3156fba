"""The messages behind `gpullm chat`, and what of them the model still sees."""

import logging
from collections.abc import Generator
from contextlib import closing
from typing import Any

from gpullm.chat import Chat
from gpullm.engine import Chunk
from gpullm.errors import ContextOverflowError
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams

logger = logging.getLogger(__name__)

Message = dict[str, Any]


class Conversation:
    """Exchanges of a question and its reply. A reply that is stopped before its first word makes none."""

    def __init__(
        self, llm: LLM, params: SamplingParams, *, may_forget: bool, template_variables: dict[str, Any] | None
    ) -> None:
        self._llm, self._params, self._may_forget, self._variables = llm, params, may_forget, template_variables
        self.system: str | None = None
        self.reasoning: bool | str | None = None
        self.exchanges: list[tuple[Message, Message]] = []
        self._forgotten = 0  # of the first exchanges

    @property
    def messages(self) -> list[Message]:
        """With those that the model has forgotten."""
        return self._messages(self.exchanges)

    @property
    def can_forget(self) -> bool:
        """Any exchange before the last."""
        return self._may_forget and self._forgotten < len(self.exchanges) - 1

    @property
    def can_go_on(self) -> bool:
        """A constraint would start over, and a template would close a thought."""
        _, reply = self._last()
        is_constrained = (self._params.json_schema, self._params.grammar, self._params.regex) != (None, None, None)
        return not is_constrained and bool(reply["content"] or "reasoning_content" not in reply)

    def keep(self, count: int) -> None:
        """Only so many of the first exchanges."""
        del self.exchanges[count:]
        self._forgotten = min(self._forgotten, max(0, count - 1))

    def ask(self, text: str) -> Generator[Chunk, None, None]:
        return self._reply(len(self.exchanges), {"role": "user", "content": text})

    def ask_again(self) -> Generator[Chunk, None, None]:
        return self._reply(len(self.exchanges) - 1, self._last()[0])

    def go_on(self) -> Generator[Chunk, None, None]:
        if not self.can_go_on:
            raise ValueError("a reply cannot be continued in its reasoning, or under a constraint; use /regen")
        return self._reply(len(self.exchanges) - 1, *self._last())

    def undo(self) -> None:
        self._last()
        self.keep(len(self.exchanges) - 1)

    def heeds_reasoning(self) -> bool:
        question = [{"role": "user", "content": "?"}]
        chats = (Chat(question, reasoning=mode, template_variables=self._variables) for mode in (False, "high"))
        return len(set(map(self._llm.render, chats))) > 1

    def _last(self) -> tuple[Message, Message]:
        if not self.exchanges:
            raise ValueError("nothing has been said yet")
        return self.exchanges[-1]

    def _reply(self, place: int, question: Message, begun: Message | None = None) -> Generator[Chunk, None, None]:
        """What was said is kept even if the stream is closed early."""
        chat = self._fitted(place, [question, begun] if begun else [question])
        reply = dict(begun or {"role": "assistant", "content": ""})
        with closing(self._llm.stream(chat, self._params)) as chunks:
            for chunk in chunks:
                reply["content"] += chunk.text
                if chunk.reasoning:
                    reply["reasoning_content"] = reply.get("reasoning_content", "") + chunk.reasoning
                if chunk.text or chunk.reasoning or chunk.finish_reason:
                    self.exchanges[place:] = [(question, reply)]
                yield chunk

    def _fitted(self, place: int, newest: list[Message]) -> Chat:
        """Forgetting changes the prompt's start, so all of it is computed again. Hence it frees half of the context."""
        context, first = self._llm.context_length, min(self._forgotten, place)

        def chat(start: int) -> Chat:
            return self._chat(self.exchanges[start:place], newest)

        def length(start: int) -> int:
            return len(self._llm.tokenize(chat(start)))

        wanted_room = min(context // 4, self._params.max_tokens or context)
        if (needed := length(first)) + wanted_room > context and self._may_forget:
            start = next((at for at in range(first, place) if length(at) <= context // 2), place)
            if (needed := length(start)) < context and start > first:
                logger.warning(
                    "the context of %d tokens is nearly full, so the model forgets the oldest %d of %d exchanges",
                    *(context, start - first, place - first),
                )
                first = self._forgotten = start
        if needed >= context:
            way_on = "use /clear or /undo" if first < place and not self._may_forget else "say less"
            raise ContextOverflowError(
                f"this takes {needed} tokens, and the context is {context}; {way_on}, or start again with a larger -c"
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
