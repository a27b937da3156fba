"""Replies in every tool-call format, on small vocabularies with the markers as control tokens, other tokens or text."""

import functools
import re
from typing import NamedTuple

import numpy as np
from gguf import TokenType

from gpullm import Chat
from gpullm.chat.reasoning import REASONING_TAGS
from gpullm.chat.reply import ReplyFormat
from gpullm.chat.tool_parsers import TOOL_CALL_PARSERS
from gpullm.constraints import Constraints
from gpullm.constraints.builder import any_of
from tests.chat import templates
from tests.constraints.walking import END, FIRST_BYTE, TOKENS, make_tokenizer

MARKERS = sorted(
    {
        *(text for one in TOOL_CALL_PARSERS for text in one.markers),
        *(text for tags in REASONING_TAGS[:3] for text in (tags.opener, tags.closer)),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    }
)
KINDS = {"control": TokenType.CONTROL, "user": TokenType.USER_DEFINED, "text": None}
# These reach across the end of a marker, or of the arguments.
_STRADDLING = [">\n", ">{", "}}", "}\n", "}]", '">', "]{", "\n\n", ":▁{"]

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters or {}}}


TOOLS = [tool("weather", WEATHER), tool("now")]


class SampleFormat(NamedTuple):
    """One format's sample output.

    `source` is a template, or stands for one. `calls` asks for the weather in Oslo, and `second` then for the time.
    """

    source: str
    thought: str
    calls: str
    second: str | None = None
    before_answer: str = ""


_THOUGHT, _JSON = "<think>\nHm.\n</think>\n\n", '{"city": "Oslo", "days": 3}'
SAMPLE_FORMATS = {
    "hermes": SampleFormat(
        '<think> <tool_call> "arguments"',
        _THOUGHT,
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>',
        '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "xml": SampleFormat(
        templates.XML,
        _THOUGHT,
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "gemma": SampleFormat(
        '<|channel> <|tool_call> <|"|>',
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>',
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "harmony": SampleFormat(
        "<|start|> <|channel|> <|message|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        before_answer="<|channel|>final<|message|>",
    ),
    "llama": SampleFormat(
        '<think> <|eot_id|> ipython "parameters"',
        _THOUGHT,
        f'<|python_tag|>{{"name": "weather", "parameters": {_JSON}}}',
    ),
    "mistral list": SampleFormat(
        templates.MISTRAL_LIST,
        "[THINK]Hm.[/THINK]",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}, "id": "a1b2c3d4e"}}]',
    ),
    "mistral ids": SampleFormat(
        templates.MISTRAL_IDS,
        "[THINK]Hm.[/THINK]",
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_JSON}",
        "[TOOL_CALLS]now[CALL_ID]a1b2c3d4f[ARGS]{}",
    ),
    "mistral": SampleFormat(
        templates.MISTRAL,
        "[THINK]Hm.[/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{_JSON}",
        "[TOOL_CALLS]now[ARGS]{}",
    ),
}


class Model:
    def __init__(self, kind, markers=tuple(MARKERS), ends=("<|return|>", "<|call|>")):
        tokens = {text: one for text, one in TOKENS.items() if text not in markers}
        tokens |= dict.fromkeys(_STRADDLING, TokenType.NORMAL)
        if KINDS[kind]:
            tokens |= dict.fromkeys(markers, KINDS[kind])
        tokens |= dict.fromkeys(ends, TokenType.CONTROL)
        self.markers = markers
        self.tokenizer = make_tokenizer(tokens, eos_token_ids=np.array([list(tokens).index(end) for end in ends]))
        self.constraints = Constraints(self.tokenizer)
        self.template = functools.cache(lambda source: templates.in_process(source, self.tokenizer))
        self.replies = functools.cache(lambda source: ReplyFormat(self.template(source), self.tokenizer))
        self._ids = {text.replace("▁", " "): at for at, text in enumerate(tokens) if text in _STRADDLING}
        self._ids |= {text: at for at, text in enumerate(tokens) if text in markers}
        self._whole = any_of(self._ids)

    def encode(self, text):
        parts = self._whole.split(text)
        spell = lambda part: [self._ids[part]] if part in self._ids else [FIRST_BYTE + byte for byte in part.encode()]  # noqa: E731
        return [token for part in parts for token in spell(part)]


model = functools.cache(Model)


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]


class Request:
    def __init__(
        self, source, kind="control", *, tools=TOOLS, choice="auto", parallel=True, prompt="", said="", **answer
    ):
        self.model, self._answer = model(kind) if isinstance(kind, str) else kind, answer
        messages = [{"role": "assistant", "content": said}]
        chat = Chat(messages, tools=tools, tool_choice=choice, parallel_tool_calls=parallel, continues=bool(said))
        self.parser = lambda: self.model.replies(source).start(chat, prompt)

    def constraint(self):
        sources = dict.fromkeys(["json_schema", "grammar", "regex"]) | self._answer
        start = functools.partial(self.model.constraints.start, **sources)
        return self.parser().constraint(start, has_answer=bool(self._answer))

    def allows(self, text):
        constraint = self.constraint()
        for token in self.model.encode(text):
            if not constraint.allowed()[token]:
                return False
            constraint.accept(token)
        return bool(constraint.allowed()[min(self.model.tokenizer.end_tokens)])

    def read(self, text, random=None, joining=0.8):
        """Parse a reply token by token, or with the bytes of ordinary tokens joined at random, each with the chance
        `joining`.
        """
        tokenizer, reply, pieces = self.model.tokenizer, self.parser(), []
        for token in self.model.encode(text) if isinstance(text, str) else text:
            is_marker = tokenizer.token_bytes(token, special=True).decode(errors="replace") in self.model.markers
            piece = token if is_marker else -1, tokenizer.token_bytes(token)
            if random and pieces and piece[0] == pieces[-1][0] == -1 and random.random() < joining:
                piece = -1, pieces.pop()[1] + piece[1]
            pieces.append(piece)
        reasoning, answer, calls = "", "", []
        for token, data in [*pieces, (END, b"")]:
            reply.add(token, data, is_last=token == END)
            reasoning, answer = reasoning + reply.parts.reasoning.flush(), answer + reply.parts.answer.flush()
            for call in reply.parts.flush_calls():
                if call.index == len(calls):
                    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
                    calls.append((call.name, call.arguments))
                else:
                    assert (call.index, call.id, call.name) == (len(calls) - 1, "", "")
                    calls[-1] = calls[-1][0], calls[-1][1] + call.arguments
        return Said(reasoning, answer, calls)

    def walk(self, random, ends=()):
        """Return the tokens of a random reply that the grammar allows.

        Phrases that end a part, and any further `ends`, are likely, so that it ends.
        """
        constraint, tokens = self.constraint(), []
        phrases = [
            self.model.encode(text)
            for text in (
                *self.model.markers,
                *ends,
                *["\n</parameter>", "</function>", '<|"|>', "</think>", "<|end|>"] * 6,
                *'""}],',
            )
        ]
        while not constraint.is_finished:
            allowed = constraint.allowed().nonzero()[0].tolist()
            fitting = [phrase for phrase in phrases if phrase[0] in allowed] + [[END]] * 10 * (END in allowed)
            for token in random.choice(fitting) if fitting and random.random() < 0.7 else [random.choice(allowed)]:
                if not constraint.allowed()[token]:
                    break
                constraint.accept(token)
                tokens.append(token)
            assert len(tokens) < 20_000
        return [token for token in tokens if token != END]
