"""Streaming parsing of a chat model's output tokens into reasoning, answer and tool calls."""

import codecs
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpullm.chat.call_formats import UnreadableError
from gpullm.chat.chat import Chat
from gpullm.chat.generic_tools import with_calls_as_text, with_generic_tools, with_tools_described
from gpullm.chat.markup import atoms, is_marker
from gpullm.chat.reasoning import ANSWER_TAGS, REASONING_TAGS, ReasoningTags, tags_opened_by
from gpullm.chat.template import ChatTemplate
from gpullm.chat.tool_parsers import TOOL_CALL_PARSERS, UNWRITTEN_FORMATS, CallFormat, ParserFactory
from gpullm.chat.tool_parsers.base import ANY_OBJECT, NO_TOOLS, ReplyContext, ToolCallParser, warn_of_relaxation
from gpullm.chat.tool_parsers.hermes import HERMES_FORMAT, HermesParser
from gpullm.chat.tools import Schema, ToolSet
from gpullm.constraints import Constraint
from gpullm.constraints.json_schema import schema_text
from gpullm.constraints.relaxation import final_check, relaxations
from gpullm.constraints.validation import FinalCheck
from gpullm.errors import UnsupportedError
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_GENERIC_TOOLS = "the chat template has no known tool-call format, so the system message describes the tools"
_UNREADABLE_CALLS = "this chat template's tool calls cannot be read ({reason}); pass another template, or no tools"


class ReplyParser:
    """The output parser of one request. What it has parsed so far is in `parts`."""

    def __init__(self, new_parser: Callable[[], ToolCallParser], tokens: Mapping[str, int]) -> None:
        self._new_parser, self._tokens, self._parser = new_parser, tokens, (parser := new_parser())
        self.parts, self.writes_json = parser.parts, parser.writes_json
        self.checks: dict[str, FinalCheck] = {}  # of the tools whose schemas the constraint enforces only in part
        self._symbols = {token: parser.scanner.symbols[marker] for marker, token in tokens.items()}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parsing = parser.read()
        next(self._parsing, None)  # up to its first need of text, which may be inside the reasoning

    @property
    def is_reasoning(self) -> bool:
        """Whether the reply so far ends inside its reasoning."""
        return self.parts.is_reasoning

    @property
    def is_within_character(self) -> bool:
        """Whether the reply so far ends in a part of a UTF-8 character."""
        return bool(self._decoder.getstate()[0])

    def closings(self) -> list[list[str]]:
        """Return the ways to close the open reasoning, each as its markers and the texts between them."""
        return self._parser.closings()

    def restarted(self) -> "ReplyParser":
        """Return a new parser for the same request, at the start of the reply."""
        parser = ReplyParser(self._new_parser, self._tokens)
        parser.checks = self.checks
        return parser

    def constraint(self, start: Callable[..., Constraint | None], *, has_answer: bool) -> Constraint | None:
        """Return the constraint for this reply, relaxing the tool schemas that do not compile.

        `start` compiles an `outer` grammar, which wraps the request's own constraint if it `has_answer`.
        """
        constraint, tools = self._constraint(start, has_answer), self._parser.tools
        for name, schema in tools.schemas.items():
            if check := _tool_check(name, schema, is_relaxed=name in self._parser.relaxed, is_forced=tools.is_forced):
                self.checks[name] = check
        return constraint

    def add(self, token: int, data: bytes, *, is_last: bool) -> None:
        """Parse one more generated token, whose bytes are `data`."""
        symbol = self._symbols.get(token, "")
        text = self._decoder.decode(b"" if symbol else data, is_last or bool(symbol))
        self._parser.scanner.add(text + symbol, is_last=is_last)
        next(self._parsing, None)

    def _constraint(self, start: Callable[..., Constraint | None], has_answer: bool) -> Constraint | None:
        parser, tools = self._parser, self._parser.tools
        if not (tools.names or (has_answer and parser.tags)):
            return start()
        if has_answer and tools.is_forced:
            raise ValueError("a tool_choice that forces a call leaves no answer for json_schema, grammar or regex")
        try:
            return start(outer=parser.grammar(tools.schemas, has_answer=has_answer))
        except (UnsupportedError, ValueError) as error:
            if (tools.is_forced and isinstance(error, ValueError)) or not tools.schemas:
                raise
        # Only llguidance has detected the error. If it is in the request's own constraint, this raises it.
        start(outer=parser.grammar(dict.fromkeys(tools.schemas, ANY_OBJECT), has_answer=has_answer))
        compiles = functools.partial(self._failure, start, has_answer)
        schemas = {name: _strictest(name, schema, compiles) for name, schema in tools.schemas.items()}
        while failure := compiles(schemas):  # each compiles alone, but together they are too large
            enforced = [name for name, schema in schemas.items() if schema is not ANY_OBJECT]
            for name in sorted(enforced, key=lambda name: -len(repr(schemas[name])))[: 1 + len(schemas) // 4]:
                schemas[name] = ANY_OBJECT
                warn_of_relaxation(name, failure)
        return start(outer=parser.grammar(schemas, has_answer=has_answer))

    def _failure(
        self, start: Callable[..., object], has_answer: bool, schemas: Mapping[str, Schema]
    ) -> Exception | None:
        try:
            start(outer=self._parser.grammar(schemas, has_answer=has_answer))
        except (UnsupportedError, ValueError) as error:
            return error
        return None


def _tool_check(name: str, schema: Schema, *, is_relaxed: bool, is_forced: bool) -> FinalCheck | None:
    """Return the check that a tool's calls need. Unless one is forced, what no validator could read is left out."""
    try:
        return final_check(schema_text(schema), is_relaxed=is_relaxed)
    except (UnsupportedError, ValueError) as error:
        if is_forced:
            raise type(error)(f"the parameters of the tool {name!r:.80}: {error}") from None
        logger.warning("the arguments of the tool %.80r are checked against only a part of its schema: %s", name, error)
    for weaker in relaxations(schema):
        with contextlib.suppress(UnsupportedError, ValueError):
            return final_check(schema_text(weaker), is_relaxed=True)
    return None


def _strictest(name: str, schema: Schema, failure_of: Callable[[Mapping[str, Schema]], Exception | None]) -> Schema:
    """Return the strictest form of a tool's schema that compiles."""
    if not (failure := failure_of({name: schema})):
        return schema
    warn_of_relaxation(name, failure)
    return next((weaker for weaker in relaxations(schema) if not failure_of({name: weaker})), ANY_OBJECT)


class ReplyFormat:
    """The output format of one model under one template: its tool-call parser and its reasoning tags."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._probes, self._tokenizer = template, template.probes, tokenizer
        source = template.source
        self._listed = [one for one in TOOL_CALL_PARSERS if all(sign in source for sign in one.template_markers)]
        self._channel_parser = next((one for one in self._listed if one.has_channels), None)
        self._tokens = functools.lru_cache(maxsize=16)(functools.partial(_marker_tokens, tokenizer))
        self._has_warned = False

    @property
    def has_tool_calls(self) -> bool:
        """Whether the model's own tool calls have a parser."""
        return self._call_parser is not None

    @property
    def has_reasoning(self) -> bool:
        """Whether the model has reasoning tags or a reasoning channel."""
        return self._channel_parser is not None or self._tags is not None

    def for_template(self, chat: Chat) -> Chat:
        """Return a chat as the template is to render it, in which text stands for what that does not write of tools."""
        if not chat.tools or chat.tool_choice == "none":
            return chat
        if (parser := self._call_parser) is None:
            if self._channel_parser:
                raise UnsupportedError("this chat template has gpt-oss's channels, but not its tool calls")
            if self._probes.writes_calls:  # a model that was trained on those would hardly keep to generic ones
                raise UnsupportedError(_UNREADABLE_CALLS.format(reason=self._calls))
            if not self._has_warned:
                self._has_warned = True
                logger.warning(_GENERIC_TOOLS)
            return with_generic_tools(chat)
        if isinstance(form := HERMES_FORMAT if parser is HermesParser else parser, CallFormat):
            write = functools.partial(form.write, seal=self._template.sealed)
            if self._probes.writes_calls != self._probes.lists_tools:
                return (with_tools_described if self._probes.writes_calls else with_calls_as_text)(chat, write)
        return chat

    def start(self, chat: Chat, prompt: str) -> ReplyParser:
        """Return the parser for a reply to `chat`, which the template has rendered as `prompt`."""
        # A model that was not trained on generic tools tends to repeat its call, so it gets one.
        is_parallel = bool(chat.tools) and chat.parallel_tool_calls and self.has_tool_calls
        tools = ToolSet.of(chat.tools or [], chat.tool_choice, is_parallel)
        prefill = chat.messages[-1]["content"] if chat.continues else ""
        return self._start(tools if tools.schemas or (tools.names and self._call_parser) else NO_TOOLS, prompt, prefill)

    def follow(self, prompt: str) -> ReplyParser:
        """Return a parser that finds the reasoning in what follows a plain prompt."""
        return self._start(NO_TOOLS, prompt, None)

    def _start(self, tools: ToolSet, prompt: str, prefill: str | None) -> ReplyParser:
        parser = (self._call_parser if tools.names else None) or self._channel_parser or ToolCallParser
        context = ReplyContext(tools, prompt=prompt, prefill=prefill)
        if not self._channel_parser:
            tags, opened = self._tags, tags_opened_by(prompt) if prefill == "" else None
            asked = (one for words, one in ANSWER_TAGS.items() if words in self._template.source and words in prompt)
            context = replace(
                context,
                tags=opened if opened and not (tags and tags.opener.endswith(opened.opener)) else tags,
                answer_tags=next(asked, self._probes.answer_tags),
            )
        tokens = self._tokens(*parser.markers, *context.markers)
        if tools.names and not self._call_parser:  # the markers of generic tools are text, as they are in the prompt
            parser = HermesParser
        return ReplyParser(functools.partial(parser, replace(context, tokens=tokens)), tokens)

    @property
    def _call_parser(self) -> ParserFactory | None:
        return None if isinstance(self._calls, str) else self._calls

    @functools.cached_property
    def _calls(self) -> ParserFactory | str:
        """The parser of the template's tool calls, or the reason why there is none.

        For a template that writes no calls, its source alone decides.
        """
        if not self._probes.writes_calls:
            unwritten = [form for sign, form in UNWRITTEN_FORMATS.items() if sign in self._template.source]
            known: list[ParserFactory] = [*self._listed, *unwritten]
            return known[0] if known else "it writes no calls"
        if listed := next(filter(self._probes.is_read_by, self._listed), None):
            return listed
        try:
            return "its channels are unknown" if self._channel_parser else self._probes.call_format()
        except UnreadableError as error:
            return str(error)

    @functools.cached_property
    def _tags(self) -> ReasoningTags | None:
        if self._channel_parser:
            return None
        in_vocabulary = (tags for tags in REASONING_TAGS if _marker_tokens(self._tokenizer, tags.closer))
        return self._probes.reasoning_tags or next(in_vocabulary, None)


def _marker_tokens(tokenizer: Tokenizer, *markup: str) -> dict[str, int]:
    """Return the ids of the control tokens in some markup, and of its markers that are single tokens."""
    tokens = {}
    for atom in dict.fromkeys(atom for text in markup for atom in atoms(text)):
        for token in tokenizer.encode(atom, add_special=False, continues=True):
            text = tokenizer.token_bytes(token, special=True).decode(errors="replace")
            is_own = text in tokenizer.control_tokens or (text == atom and is_marker(atom))
            if is_own and text in atom and token not in tokenizer.end_tokens:
                tokens[text] = token
    return tokens


def chat_abilities(formats: list[ReplyFormat]) -> frozenset[str]:
    """Return the features of a model's templates, of which the last is the one for tools."""
    able = {"tools": any(x.has_tool_calls for x in formats[-1:]), "reasoning": any(x.has_reasoning for x in formats)}
    return frozenset(name for name, is_able in able.items() if is_able)
