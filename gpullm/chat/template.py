"""Chat templates: rendering a `Chat` to a prompt, with the message normalization that the template needs."""

import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from gpullm.chat import normalization
from gpullm.chat.chat import EFFORTS, Chat, Message
from gpullm.chat.images import IMAGE_MARK, with_image_parts
from gpullm.chat.normalization import REWRITES, Rewrite, new_message
from gpullm.chat.probing import Probes
from gpullm.chat.reasoning import tags_opened_by
from gpullm.chat.sandbox import Sandbox, TemplateRecursionError
from gpullm.constraints.builder import any_of
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.tokenizers import Tokenizer
from gpullm.tokenizers.sealing import SEAL, unsealed

logger = logging.getLogger(__name__)

_END = "\ud801"  # marks the end of a message that is to be continued
_ROLES_WITH_PARTS = (), ("user",), ("system", "user", "assistant", "tool")
_REFUSED = "all of it"
_QUESTION = new_message("user", "Qa")
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "Qx"}}}
_RESULT: Message = new_message("tool", "Qr") | {"tool_call_id": _CALL["id"]}
_NO_EFFORT = re.compile(r"""effort.{0,80}["']none["']""")
_TRACER = re.compile("Qz[0-9]+zQ")
_PRINTED_PART = re.compile(r"""["']type["']: ?["'](text|thinking)["'], ?["'](text|thinking)["']: ?["']Qz""")


class TracedChat:
    """A copy of a conversation in which each text is a unique word, so that a render shows what a template drops.

    Reasoning is not traced, since templates leave it out on purpose.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._numbers = itertools.count()
        self._places: dict[str, str] = {}  # what each tracer stands for
        self.messages = [self._copy(f"messages[{at}]", message) for at, message in enumerate(messages)]

    def omission(self, text: str) -> str:
        """Return a description of what the rendered copy lacks, or ""."""
        if _PRINTED_PART.search(text):
            return "the text of a list of parts"
        found = {tracer[0]: tracer.start() for tracer in _TRACER.finditer(text)}
        if lost := next((place for tracer, place in self._places.items() if tracer not in found), ""):
            return lost
        # Gemma 4 writes the text of a call's message after the results, and then ends the turn that has to go on.
        caller = next((one for one in reversed(self.messages) if one["role"] != "tool"), {})
        if "tool_calls" in caller and found.get(caller["content"], 0) > found.get(
            self.messages[-1]["content"], len(text)
        ):
            return "the start of the reply"
        return ""

    def _copy(self, place: str, message: Message) -> Message:
        copy = message | {"content": message["content"].strip() and self._tracer(f"the content of {place}")}
        if "reasoning_content" in message:
            copy["reasoning_content"] = "Hm."
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"x": self._tracer(f"a tool call of {place}")}}}
                for call in message["tool_calls"]
            ]
        return copy

    def _tracer(self, place: str) -> str:
        self._places[tracer := f"Qz{next(self._numbers)}zQ"] = place
        return tracer


class _TemplateInput(NamedTuple):
    """The way in which a conversation is passed to a template."""

    variables: dict[str, Any]  # with the tools
    rewrites: Collection[Rewrite] = ()
    roles_with_parts: Collection[str] = ()
    placeholder: str = ""  # what the template writes for an image part; without it, marks stay in the text


def stored_templates(metadata: Metadata) -> list[str]:
    """Return the sources of a file's chat templates: the default one, then the one for tool use."""
    sources = []
    for key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use"):
        try:
            sources.append(metadata.text(key, ""))
        except ModelError as error:  # plain completion needs no template
            logger.warning("%s, so it is not used", error)
    return [source for source in sources if source]


class ChatTemplate:
    """A Jinja chat template. Thread-safe.

    It costs nothing until it is used, so a broken one does not stop plain completion.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._control = source, tokenizer.control_tokens
        self._sandbox = Sandbox(source, list(self._control))
        ends = (tokenizer.token_bytes(token, special=True).decode(errors="replace") for token in tokenizer.end_tokens)
        self.probes = Probes(source, self._try, ends)
        self._placeholders: dict[str, bool] = {}
        self._special = {
            f"{name}_token": self.sealed(tokenizer.token_bytes(token, special=True).decode(errors="replace"))
            for name, role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("sep", "separator"))
            if (token := tokenizer.special_tokens.get(role)) is not None
        }

    def render(self, chat: Chat, placeholder: str = "") -> str:
        """Return the prompt, with its control tokens sealed. Raises if the prompt would omit any message or image.

        The chat's images must be marks, which the prompt then has. `placeholder` is sealed, and is what a template of
        the model's family writes for one.
        """
        messages = normalization.with_call_ids(list(map(dict, chat.messages)))
        if any("tool_calls" in message for message in messages) and self.probes.names_calls_by_id:
            messages = normalization.with_names_in_ids(messages)
        if chat.continues:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + _END}
        try:
            text = self._render_losslessly(chat, messages, placeholder if self._writes(placeholder) else "")
        except ModelError as error:
            with suppress(ValueError):
                self._run([_QUESTION], {})  # which raises if the template is broken for any conversation
            raise ValueError(f"{error}, with these {len(messages):,} messages") from None
        if chat.continues:
            text, found, _ = text.partition(_END)
            if not found:
                raise UnsupportedError("the chat template does not render the last message, so it cannot be continued")
        elif chat.reasoning is False:
            text += self._closing(unsealed(text[-200:]))
        given = {number for message in messages for number in IMAGE_MARK.findall(message["content"])}
        if lost := given.difference(IMAGE_MARK.findall(text)):
            raise ValueError(f"the chat template leaves out image {min(map(int, lost)) + 1} of {len(given)}")
        return text

    def sealed(self, markup: str) -> str:
        """Return gpullm's own markup with its control tokens sealed."""
        return any_of(text for text in self._control if text in markup).sub(SEAL + r"\1", markup)

    def close(self) -> None:
        """End the sandbox's processes."""
        self._sandbox.close()

    def _closing(self, prompt: str) -> str:
        """Return what closes reasoning that a template without a switch has opened at the end of a prompt."""
        for tags in (self.probes.reasoning_tags, tags_opened_by(prompt)):
            if tags and prompt.rstrip().endswith(tags.opener):
                return self.sealed(tags.lead + tags.closer + tags.gap)
        return ""

    def _render_losslessly(self, chat: Chat, messages: list[Message], placeholder: str) -> str:
        variables = self._reasoning(chat.reasoning) | {"add_generation_prompt": not chat.continues}
        plain = _TemplateInput(
            variables | dict(chat.template_variables or {}) | {"tools": chat.tools}, placeholder=placeholder
        )
        traced = TracedChat(messages)
        if "messages" not in self.source or not (omission := self._omission(traced, plain)):
            return self._render(messages, plain)
        for start in self._base_inputs(traced, plain):
            if (rewrites := self._needed_rewrites(traced, start)) is not None:
                return self._render(messages, start._replace(rewrites=rewrites))
        text = self._render(messages, plain)  # which raises the template's own refusal, if it has one
        if omission == _REFUSED:  # it refuses only the tracers, as one does that parses a result as JSON
            return text
        raise ValueError(f"the chat template leaves out {omission}, even after message normalization")

    def _base_inputs(self, traced: TracedChat, plain: _TemplateInput) -> Iterator[_TemplateInput]:
        """Yield the forms of tools and content with which the template renders at least a single user message."""
        question = TracedChat(
            [next((one for one in traced.messages if one["role"] == "user" and one["content"]), _QUESTION)]
        )
        tools = plain.variables["tools"]
        simpler = (
            [list(map(simplify, tools)) for simplify in (normalization.plain_tool, normalization.flat_tool)]
            if tools
            else [[]]
        )
        for given in (tools, *simpler):
            for roles in _ROLES_WITH_PARTS:
                form = plain._replace(variables=plain.variables | {"tools": given}, roles_with_parts=roles)
                if not self._omission(question, form):
                    yield form

    def _needed_rewrites(self, traced: TracedChat, form: _TemplateInput) -> list[Rewrite] | None:
        """Add ever more drastic rewrites until nothing is omitted, and then drop those that were not needed."""
        omissions: dict[str, str] = {}  # most rewrites do not change a given conversation

        def is_enough(rewrites: list[Rewrite]) -> bool:
            if (key := repr(normalization.normalize(traced.messages, rewrites))) not in omissions:
                omissions[key] = self._omission(traced, form._replace(rewrites=rewrites))
            return not omissions[key]

        taken = next(filter(is_enough, ([*REWRITES[:count]] for count in range(len(REWRITES) + 1))), None)
        for rewrite in reversed(taken or ()):
            if is_enough(fewer := [other for other in taken or () if other is not rewrite]):
                taken = fewer
        return taken

    def _omission(self, traced: TracedChat, form: _TemplateInput) -> str:
        try:
            return traced.omission(self._render(traced.messages, form))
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
        # A template that refuses this effort gets the nearest that it accepts, and the higher one on a tie.
        known = [
            one for one in EFFORTS if one in ("low", "medium", "high") or re.search(f"['\"]{one}['\"]", self.source)
        ]
        wanted = EFFORTS.index(reasoning or EFFORTS[0])
        nearest = sorted(known, key=lambda effort: abs(EFFORTS.index(effort) - wanted - 0.1))
        nearest = ["none"] * (not reasoning and bool(_NO_EFFORT.search(self.source))) + nearest
        choices = [switches | {"reasoning_effort": effort, "reasoning_strength": effort} for effort in nearest]
        if "reasoning_effort" not in self.source:
            return choices[0]
        return next((choice for choice in choices if self._try([_QUESTION], choice)), switches)

    @cached_property
    def _reasoning_rewrite(self) -> Callable[[Message], Message]:
        """The rewrite under which the template renders a tool call's reasoning, or else the default one."""
        caller = new_message("assistant", "Qb") | {"reasoning_content": "Qc", "tool_calls": [_CALL]}
        for way in (
            normalization.reasoning_as_key,
            normalization.reasoning_as_key_or_text,
            normalization.reasoning_as_part,
        ):
            texts = [self._try([_QUESTION, way(caller | {"content": text}), _RESULT], {}) for text in ("", "Qb")]
            if all("Qc" in text and "'Qc'" not in text and '"Qc"' not in text for text in texts):
                return way
        return normalization.reasoning_as_key

    def _try(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Render a probe conversation, and return "" if the template fails on it."""
        try:
            return unsealed(self._run(messages, variables))
        except (ValueError, ModelError):
            return ""

    def _render(self, messages: list[Message], form: _TemplateInput) -> str:
        messages = normalization.normalize(messages, form.rewrites)
        messages = [self._reasoning_rewrite(one) if one.get("reasoning_content") else one for one in messages]
        fields = {key: value for key, value in form.variables.items() if isinstance(value, str)}
        messages = normalization.with_parts(messages, form.roles_with_parts, fields)
        with_images, marks = with_image_parts(messages) if form.placeholder else (messages, [])
        if not marks:
            return self._run(messages, form.variables)
        first, *others = self._run(with_images, form.variables).split(form.placeholder)
        if len(others) != len(marks):
            raise ValueError(f"the chat template writes {len(others)} placeholders for {len(marks)} images")
        return first + "".join(itertools.chain(*zip(marks, others, strict=True)))

    def _writes(self, placeholder: str) -> bool:
        """Return whether the template takes image parts, and writes this for one where no message could."""
        if placeholder not in self._placeholders:
            parts = [{"type": "text", "text": "Qa"}, {"type": "image"}, {"type": "text", "text": "Qb"}]
            text = ""
            with suppress(ValueError, ModelError):
                text = self._run([{"role": "user", "content": parts}], {}) if SEAL in placeholder else ""
            self._placeholders[placeholder] = "Qa" in text and "Qb" in text and text.count(placeholder) == 1
        return self._placeholders[placeholder]

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._sandbox.render({"messages": messages, **self._special, **usual, **variables})
