"""Derives a model's reply format from its chat template.

A template writes earlier replies as the model was trained to write them. So a probe, which is a reply made of
recognizable words, shows the markup around each part: it is what the template adds to the generation prompt. A
format of calls is accepted only if its parser reads the probes back.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpullm.chat.call_formats import ARGUMENTS, NAMES, SCHEMA, TOOLS, UnreadableError, derive_call_format
from gpullm.chat.chat import Message
from gpullm.chat.markup import atoms, first_atom, is_marker, margin, shared_start
from gpullm.chat.normalization import new_message
from gpullm.chat.reasoning import REASONING_TAGS, AnswerTags, ReasoningTags, tags_in_source
from gpullm.chat.tool_parsers import CallFormat, ParserFactory, ReplyContext
from gpullm.chat.tool_parsers.base import as_json
from gpullm.chat.tools import ToolSet
from gpullm.constraints.builder import any_of

_QUESTION, _REASONING, _ANSWER = "Qquestion", "Qreasoning", "Qanswer"
_THOUGHT: Message = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _REASONING)
_PROBED = ToolSet(NAMES, dict.fromkeys(NAMES, SCHEMA), is_forced=False, is_parallel=True)
_MAX_CHARACTERS = 10_000  # of a probe's reply, beyond which it is not markup

# Templates differ in how they take a message of calls: its empty content, its arguments, and its ids. Kimi K2's has
# the tool's name only in the id.
_Style = tuple[Message, Callable[[Any], Any], str]
_STYLES: list[_Style] = [
    (content, arguments, identity)
    for identity in ("Qcallid0{index}", "functions.{name}:{index}")
    for arguments in (dict, json.dumps)
    for content in (Message(), {"content": ""}, {"content": None})
]


class Probes:
    """What one template writes for probe conversations, and the format that follows from it.

    `render` takes messages and variables, and returns "" if the template fails. `end_texts` end a generation.
    """

    def __init__(
        self, source: str, render: Callable[[list[Message], dict[str, Any]], str], end_texts: Iterable[str]
    ) -> None:
        self._source, self._render, self._ends = source, render, any_of(filter(None, end_texts))

    @cached_property
    def reasoning_tags(self) -> ReasoningTags | None:
        """The tags between which the template writes reasoning, or else those that its source mentions."""
        derived, listed = self._derived_tags(), tags_in_source(self._source)
        if not derived or (listed and listed.closer == derived.closer and listed in REASONING_TAGS):
            return listed and replace(listed, margin=derived.margin if derived else "")
        return derived

    @cached_property
    def answer_tags(self) -> AnswerTags:
        """The markup that the template writes around an answer."""
        before, found, after = (self._reply(self._answered, self._prompt) or "").partition(_ANSWER)
        after = after.strip() if is_marker(first_atom(after)) else ""
        closer = after.removesuffix(self._turn_end).strip()
        # What all replies begin with is no header of the answer's: the template merely has no generation prompt.
        start = self._answered.partition(_ANSWER)[0]
        if not (
            found and before.strip() and any(x and not x.startswith(start) for x in (self._reasoned, self._calling()))
        ):
            return AnswerTags(closer=closer)
        aside, joint = self._text_before_calls(closer)
        return AnswerTags(tuple(dict.fromkeys(filter(None, [before.lstrip(), aside]))), joint, closer or after)

    @property
    def writes_calls(self) -> bool:
        """Whether the template writes the calls of earlier replies."""
        return self._style is not None

    @property
    def names_calls_by_id(self) -> bool:
        """Whether the template writes a call's id in place of its tool's name."""
        return self._style is not None and "{name}" in self._style[2]

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template tells the model of the tools."""
        return NAMES[0] in self._render([new_message("user", _QUESTION)], {"tools": TOOLS})

    def is_read_by(self, parser: ParserFactory) -> bool:
        """Return whether a listed parser finds the call that the template writes, whatever surrounds it."""
        text = self._calling(ARGUMENTS)
        reply = text.removeprefix(shared_start(text, self._tool_prompt))
        return _read(parser, ReplyContext(_PROBED), reply)[1] == [(NAMES[0], ARGUMENTS)]

    def call_format(self) -> CallFormat:
        """Return the format of the template's calls. Raises `UnreadableError`, with the reason."""
        if self._reply(self._calling(), self._tool_prompt) is None:
            raise UnreadableError("its calls do not follow its generation prompt")
        form = derive_call_format(self._calls_reply)
        context = ReplyContext(_PROBED, answer_tags=self.answer_tags)
        calls = [{}, ARGUMENTS] if form.next else [ARGUMENTS]
        expected = list(zip(NAMES, calls, strict=False))
        if _read(form, context, self._calls_reply(*calls)) != ("", expected):
            raise UnreadableError("a parser derived from it does not read its calls back")
        return form

    @cached_property
    def _prompt(self) -> str:
        return self._written()

    @cached_property
    def _tool_prompt(self) -> str:
        return self._written(tools=TOOLS)

    @cached_property
    def _answered(self) -> str:
        return self._prompt and self._written({"content": _ANSWER}, {"content": _ANSWER, "reasoning_content": ""})

    @cached_property
    def _reasoned(self) -> str:
        return self._prompt and self._written({"content": _ANSWER} | _THOUGHT)

    @cached_property
    def _turn_end(self) -> str:
        """What ends the assistant's turn, where that is no end token of the vocabulary, at which replies are cut."""
        after = self._answered.partition(_ANSWER)[2].strip()
        endings = _endings(after)
        as_prompt = [ending for ending in endings if self._prompt.rstrip().endswith(ending)]
        return "" if self._ends.search(after) else next(iter(as_prompt[::-1] or endings), after)

    @cached_property
    def _style(self) -> _Style | None:
        """The first way of passing a call in which the template writes it, and does not just dump its message."""
        for style in _STYLES if self._tool_prompt and "tool_calls" in self._source else ():
            text = self._calling({"qa": "Qx"}, style=style)
            if NAMES[0] in text and "Qx" in text and '"tool_calls"' not in text:
                return style
        return None

    def _written(self, *replies: Message, **variables: Any) -> str:
        """Return what follows the question: the first of these replies that the template takes, or else its prompt."""
        question = new_message("user", _QUESTION)
        variables = {"enable_thinking": True, "thinking": True, "add_generation_prompt": not replies} | variables
        for messages in [[question, {"role": "assistant"} | reply] for reply in replies] or [[question]]:
            _, found, text = self._render(messages, variables).rpartition(_QUESTION)
            if found and len(text) < _MAX_CHARACTERS:
                return " " + text  # which is not empty, even if the template adds nothing
        return ""

    def _calling(self, *arguments: Mapping[str, Any], style: _Style | None = None, **fields: Any) -> str:
        """Return what follows the question for a reply with a call for each of `arguments`, or with a bare one."""
        if not (style := style or self._style):
            return ""
        content, encode, identity = style
        calls = [
            {"id": identity.format(name=name, index=index), "type": "function"}
            | {"function": {"name": name, "arguments": encode(given)}}
            for index, (name, given) in enumerate(zip(itertools.cycle(NAMES), arguments or [{}]))
        ]
        reply = content | {"tool_calls": calls} | fields
        return self._written(reply, {"reasoning_content": ""} | reply, tools=TOOLS)

    def _reply(self, text: str, prompt: str) -> str | None:
        """Return what a model generates of a text, without empty reasoning, or None if the prompt leads elsewhere."""
        shared, tags = shared_start(text, prompt), self.reasoning_tags
        opener, closer = (re.escape(tags.opener + tags.label), re.escape(tags.closer)) if tags else ("", "")
        empty = re.compile(rf"\s*({opener})?\s*({closer})?")
        if not text or not empty.fullmatch(prompt[len(shared) :].rstrip()):
            return None
        found = empty.match(reply := text[len(shared) :])
        return self._ends.split(reply[found.end() :] if found and found[2] else reply)[0]

    def _calls_reply(self, *arguments: Mapping[str, Any]) -> str:
        """Return what a model would generate for these calls, without the end of its turn."""
        reply = (self._reply(self._calling(*arguments), self._tool_prompt) or "").rstrip()
        return reply.removesuffix(self._turn_end).rstrip()

    def _text_before_calls(self, closer: str) -> tuple[str, str]:
        """Return the opener of text that calls follow, and the joint after it.

        Where the template writes no such text, the joint is the answer's closer, or reasoning's if that extends it.
        """
        tags = self.reasoning_tags
        both = self._reply(self._calling(content=_ANSWER), self._tool_prompt) or ""
        opener, found, rest = both.partition(_ANSWER)
        call = self._calls_reply().partition(NAMES[0])[0].strip()
        joint = rest.partition(NAMES[0])[0].strip().removesuffix(call).strip()
        if found and joint and opener.strip() and not (tags and tags.opener in opener):
            return opener.lstrip(), joint
        return "", tags.closer if tags and tags.closer.startswith(closer) else closer

    def _derived_tags(self) -> ReasoningTags | None:
        """Return the tags around the reasoning that comes before an answer, before a call, or before both."""
        probes = (self._reasoned, _ANSWER, self._prompt), (self._calling(**_THOUGHT), NAMES[0], self._tool_prompt)
        shown = [
            (*text.partition(follower)[0].split(_REASONING), prompt)
            for text, follower, prompt in probes
            if text.count(_REASONING) == 1 and text.index(_REASONING) < text.find(follower)
        ]
        if not shown:
            return None
        before, after, prompt = shown[0]
        if _REASONING in self._reasoned.partition(_ANSWER)[0]:
            header = self._answered.partition(_ANSWER)[0].removeprefix(shared_start(self._answered, self._prompt))
            closer = after.strip().removesuffix(header.strip()) or after
            closer = shared_start(closer.strip(), shown[-1][1].strip()).strip()
        else:
            closer = first_atom(after)
        opener = self._opener(before, prompt, closer)
        if min(len(opener.strip()), len(closer)) < 3 or opener.strip() == closer or self._ends.search(closer):
            return None
        gap = "" if after.strip() != closer else margin(after.partition(closer)[2])
        return ReasoningTags(opener.strip(), closer, margin=margin(opener), lead=margin(after), gap=gap)

    def _opener(self, before: str, prompt: str, closer: str) -> str:
        """Return the opener of reasoning, which the model writes, or the prompt has, after the assistant's header."""
        header = shared_start(before, prompt)
        for added in (before[len(header) :], prompt[len(header) :]):
            if added.strip() and closer not in added:
                return added
        # The prompt opens it. The opener is the shortest end of that which a prompt without reasoning lacks.
        unreasoning, endings = self._written(enable_thinking=False, thinking=False).rstrip(), _endings(before.rstrip())
        return next((one for one in endings if not unreasoning.endswith(one)), next(iter(endings), ""))


def _endings(markup: str) -> list[str]:
    """Return the ends of some markup that begin at a marker, from the shortest."""
    parts = atoms(markup)
    return ["".join(parts[at:]) for at in reversed(range(len(parts))) if is_marker(parts[at])]


def _read(new_parser: ParserFactory, context: ReplyContext, reply: str) -> tuple[str, list[tuple[str, Any]]]:
    """Return the answer and the calls that a parser finds in a reply."""
    parser = new_parser(context)
    parser.scanner.add(reply, is_last=True)
    next(parser.read(), None)
    calls = [(call.name, json.loads(as_json(call.arguments) or "null")) for call in parser.parts.flush_calls()]
    return parser.parts.answer.flush(), calls
