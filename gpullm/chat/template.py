"""A model's chat template: what it can render, and the prompt that it makes of a `Chat`."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from gpullm.chat import mending
from gpullm.chat.chat import EFFORTS, Chat, Message
from gpullm.chat.mending import MENDS, Mend, said
from gpullm.chat.sandbox import Sandbox, TemplateRecursionError
from gpullm.chat.tools import SAMPLE_ARGUMENTS, SAMPLE_TOOL
from gpullm.chat.tracers import Traced
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.tokenizers import Tokenizer
from gpullm.tokenizers.sealing import SEAL, unsealed

logger = logging.getLogger(__name__)

_END = "\ud801"  # of a message that is to be continued
_ROLES_WITH_PARTS = (), ("user",), ("system", "user", "assistant", "tool")
_REFUSED = "all of it"
_QUESTION = said("user", "Qa")
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": SAMPLE_ARGUMENTS}}
_RESULT: Message = said("tool", "Qr") | {"tool_call_id": _CALL["id"]}


class _Form(NamedTuple):
    """How a conversation is given to a template."""

    variables: dict[str, Any]  # with the tools
    mends: Collection[Mend] = ()
    roles_with_parts: Collection[str] = ()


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
    """A Jinja chat template. Any thread may use it.

    It costs nothing until it is used, so a broken one does not stop plain completion.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._control = source, tokenizer.control_tokens
        self._sandbox = Sandbox(source, list(self._control))
        self._special = {
            f"{name}_token": self._sealed(tokenizer.token_bytes(token, special=True).decode(errors="replace"))
            for name, role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("sep", "separator"))
            if (token := tokenizer.special_tokens.get(role)) is not None
        }

    def render(self, chat: Chat) -> str:
        """Return the prompt, with its control tokens sealed. It holds every message, or else this raises."""
        messages = mending.with_call_ids(list(map(dict, chat.messages)))
        if chat.continues:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + _END}
        try:
            text = self._render_whole(chat, messages)
        except ModelError as error:
            with suppress(ValueError):
                self._run([_QUESTION], {})  # which raises if the template is broken for any conversation
            raise ValueError(f"{error}, with these {len(messages):,} messages") from None
        if chat.continues:
            text, found, _ = text.partition(_END)
            if not found:
                raise UnsupportedError("the chat template does not write the last message, so that cannot be continued")
        elif chat.reasoning is False and text.rstrip().endswith("<think>"):  # a template without a switch
            text += f"\n{self._sealed('</think>')}\n\n"
        return text

    def sample_call(self) -> str | None:
        """Return what the template writes for a call of `SAMPLE_TOOL`, or None if it writes no calls."""
        tools = {"tools": [SAMPLE_TOOL]}
        calling = [_QUESTION, said("assistant", "") | {"tool_calls": [_CALL]}, _RESULT]
        prompt, whole = self._try([_QUESTION], tools), self._try(calling, tools)
        if SAMPLE_ARGUMENTS["x"] not in whole or '"tool_calls"' in whole:  # or only dumps their message as JSON
            return None
        shared = re.sub(r"[<\[][^<>\[\]]*$", "", commonprefix([prompt, whole]))  # noqa: RUF071  (short of a marker)
        return whole[len(shared) :].partition(_RESULT["content"])[0]

    def close(self) -> None:
        self._sandbox.close()

    def _render_whole(self, chat: Chat, messages: list[Message]) -> str:
        variables = self._reasoning(chat.reasoning) | {"add_generation_prompt": not chat.continues}
        plain = _Form(variables | dict(chat.template_variables or {}) | {"tools": chat.tools})
        traced = Traced(messages)
        if "messages" not in self.source or not (loss := self._loss(traced, plain)):
            return self._render(messages, plain)
        for start in self._starts(traced, plain):
            if (mends := self._needed_mends(traced, start)) is not None:
                return self._render(messages, start._replace(mends=mends))
        text = self._render(messages, plain)  # which raises the template's own refusal, if it has one
        if loss == _REFUSED:  # it refuses only the tracers, as one does that parses a result as JSON
            return text
        raise ValueError(f"the chat template leaves out {loss}, however the conversation is given to it")

    def _starts(self, traced: Traced, plain: _Form) -> Iterator[_Form]:
        """Yield the ways of giving tools and contents in which the template shows at least a lone question."""
        question = Traced(
            [next((one for one in traced.messages if one["role"] == "user" and one["content"]), _QUESTION)]
        )
        tools = plain.variables["tools"]
        simpler = (
            [list(map(simplify, tools)) for simplify in (mending.plain_tool, mending.flat_tool)] if tools else [[]]
        )
        for given in (tools, *simpler):
            for roles in _ROLES_WITH_PARTS:
                if not self._loss(question, form := _Form(plain.variables | {"tools": given}, (), roles)):
                    yield form

    def _needed_mends(self, traced: Traced, form: _Form) -> list[Mend] | None:
        """Take ever more drastic mends until nothing is lost, and then leave out those that were of no use."""
        losses: dict[str, str] = {}  # most mends do not change a given conversation

        def is_enough(mends: list[Mend]) -> bool:
            if (key := repr(mending.mended(traced.messages, mends))) not in losses:
                losses[key] = self._loss(traced, form._replace(mends=mends))
            return not losses[key]

        taken = next(filter(is_enough, ([*MENDS[:count]] for count in range(len(MENDS) + 1))), None)
        for mend in reversed(taken or ()):
            if is_enough(fewer := [other for other in taken or () if other is not mend]):
                taken = fewer
        return taken

    def _loss(self, traced: Traced, form: _Form) -> str:
        try:
            return traced.loss(self._render(traced.messages, form))
        except (ValueError, TemplateRecursionError):
            return _REFUSED

    def _reasoning(self, reasoning: bool | str | None) -> dict[str, Any]:
        if reasoning is None:
            return {}
        if reasoning and not any(word in self.source.lower() for word in ("think", "reasoning")):
            logger.warning("reasoning has no effect: the chat template has no switch for it")
        switches = {"enable_thinking": bool(reasoning), "thinking": bool(reasoning)}
        if reasoning is True:
            return switches
        # A template that refuses this effort gets the nearest that it takes, and of two the higher.
        known = [
            one for one in EFFORTS if one in ("low", "medium", "high") or re.search(f"['\"]{one}['\"]", self.source)
        ]
        wanted = EFFORTS.index(reasoning or EFFORTS[0])
        nearest = sorted(known, key=lambda effort: abs(EFFORTS.index(effort) - wanted - 0.1))
        choices = [switches | {"reasoning_effort": effort} for effort in nearest]
        if "reasoning_effort" not in self.source:
            return choices[0]
        return next((choice for choice in choices if self._try([_QUESTION], choice)), switches)

    @cached_property
    def _show_reasoning(self) -> Callable[[Message], Message]:
        """The way of giving a message its reasoning in which the template writes that for a call, if there is one."""
        caller = said("assistant", "Qb") | {"reasoning_content": "Qc", "tool_calls": [_CALL]}
        for way in (mending.reasoning_as_key, mending.reasoning_as_key_or_text, mending.reasoning_as_part):
            texts = [self._try([_QUESTION, way(caller | {"content": text}), _RESULT], {}) for text in ("", "Qb")]
            if all("Qc" in text and "'Qc'" not in text and '"Qc"' not in text for text in texts):
                return way
        return mending.reasoning_as_key

    def _try(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Return the text of a made-up conversation, or nothing if the template fails on it."""
        try:
            return unsealed(self._run(messages, variables))
        except (ValueError, ModelError):
            return ""

    def _render(self, messages: list[Message], form: _Form) -> str:
        messages = mending.mended(messages, form.mends)
        messages = [self._show_reasoning(one) if one.get("reasoning_content") else one for one in messages]
        fields = {key: value for key, value in form.variables.items() if isinstance(value, str)}
        return self._run(mending.with_parts(messages, form.roles_with_parts, fields), form.variables)

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._sandbox.render({"messages": messages, **self._special, **usual, **variables})

    def _sealed(self, text: str) -> str:
        return SEAL + text if text in self._control else text
