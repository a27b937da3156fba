"""The translation of Ollama's chat templates from Go's text/template to Jinja, so that they run in the same sandbox.

Ollama gives a template that mentions `.Messages` the whole conversation, with neighbours of one role joined. Any other
is run once for each turn, with `.System`, `.Prompt` and `.Response`, and the last run ends at `.Response`.
"""

import ast
import re
from collections import ChainMap, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gpullm.errors import UnsupportedError

MAX_CHARACTERS = 1 << 18

_SPACE = " \t\r\n"
_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?!/\*)(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|:=|(?:\$\w*|\))?(?:\.\w+)+|\$\w*|-?\w+|\S", re.ASCII)

_FIELDS = {
    **{name: name for name in ("System", "Messages", "Tools", "Prompt", "Response", "Suffix", "First")},
    **{name: name for name in ("Think", "ThinkLevel", "IsThinkSet")},
    **{name: name.lower() for name in ("Role", "Content", "Images", "ID", "Type", "Function", "Name")},
    **{name: name.lower() for name in ("Description", "Parameters", "Arguments")},
    **{"Thinking": "reasoning_content", "ToolCalls": "tool_calls", "ToolName": "name", "ToolCallID": "tool_call_id"},
}
# These need Ollama's own types for a tool's schema. Only a chat that reaches one of them is refused.
_SCHEMA_DETAILS = {"Properties", "Required", "Enum", "Items", "AnyOf", "Defs", "toTypeScriptType"}
_REFUSAL = "raise_exception('this TEMPLATE describes tools in a way that gpullm cannot; pass a Jinja chat_template')"

_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS: dict[str, Any] = {  # each takes and returns Jinja expressions
    "and": lambda *values: " and ".join(values),
    "or": lambda *values: " or ".join(values),
    "not": lambda value: f"not {value}",
    "eq": lambda value, *others: " or ".join(f"{value} == {other}" for other in others),
    **{name: f"{{}} {sign} {{}}".format for name, sign in _COMPARISONS.items()},
    "len": lambda value: f"{value} | length",
    "index": lambda value, *keys: value + "".join(f"[{key}]" for key in keys),
    "slice": lambda value, start="", end="": f"{value}[{start}:{end}]",
    "print": lambda *values: " ~ ".join(f"show({value})" for value in values),
    "json": lambda value: f"{value} | tojson(separators=(',', ':'))",
    "currentDate": lambda *layout: "strftime_now('%Y-%m-%d')",
    "toTypeScriptType": lambda value: _REFUSAL,
}

_PREAMBLE = """\
{%- macro show(value) %}
    {%- if value is string or value is undefined %}{{ value }}
    {%- else %}{{ value | tojson(separators=(',', ':')) }}{% endif %}
{%- endmacro %}
{%- set v, joined = namespace(), [] %}
{%- for message in messages %}
    {%- if joined and joined[-1].role == message.role != 'tool' and not message.tool_calls %}
        {%- set _ = joined[-1].update(content=joined[-1].content ~ '\\n\\n' ~ message.content) %}
    {%- else %}{% set _ = joined.append(dict(message)) %}{% endif %}
{%- endfor %}
"""
# As in Ollama, a template that can show a model's thoughts has thinking switched on unless the caller says otherwise.
_THINKING = """\
{%- set thinks = enable_thinking | default(USUAL) %}
{%- set settings = dict(Think=thinks, IsThinkSet=enable_thinking is defined or thinks, ThinkLevel=LEVEL) %}
"""
_WHOLE = """\
{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n') %}
{{- render(dict(settings, System=system, Messages=joined, Tools=tools or []), false) }}"""
_BY_TURNS = """\
{%- set turn = dict(settings, System='', Prompt='', Response='') %}
{%- set parts = dict(system='System', user='Prompt', assistant='Response') %}
{%- for message in joined if message.role in parts %}
    {%- if message.role != 'assistant' and (turn.Response or message.role == 'system' and turn.Prompt) %}
        {{- render(turn, false) }}{% set _ = turn.update(System='', Prompt='', Response='') %}
    {%- endif %}
    {%- set _ = turn.update({parts[message.role]: message.content}) %}
{%- endfor %}
{{- render(turn, true) }}"""


def to_jinja(source: str) -> str:
    """Return the Jinja template that writes what Ollama does with this one. Raises `UnsupportedError` if it cannot."""
    if len(source) > MAX_CHARACTERS:
        raise UnsupportedError(f"it has more than {MAX_CHARACTERS:,} characters")
    translator = _Translator()
    try:
        body = translator.translate(source)
    except RecursionError:
        raise UnsupportedError("it is nested too deeply") from None
    used, settings = translator.fields, "{%- set settings = {} %}\n"
    if not used & {"Messages", "Response"}:
        body += "{{ root.Response }}"
    if used & {"Think", "ThinkLevel", "IsThinkSet"}:
        level = "reasoning_effort | default('')" if "ThinkLevel" in used else "''"
        settings = _THINKING.replace("USUAL", str("Thinking" in used)).replace("LEVEL", level)
    macro = f"{{%- macro render(root, is_last) +%}}{body}{_tag('endmacro')}\n"
    return _PREAMBLE + settings + macro + (_WHOLE if "Messages" in used else _BY_TURNS)


@dataclass
class _Block:
    """An open `if`, `with` or `range`."""

    outer_dot: str
    outer_variables: ChainMap[str, str]
    closers: list[str] = field(default_factory=list)  # the Jinja tags that are open, innermost last
    has_last_branch: bool = False  # an `else` without a condition


class _Translator:
    """Translates one template. Each Go variable becomes an attribute of `v`, which Jinja lets a loop assign."""

    def __init__(self) -> None:
        self.fields: set[str] = set()
        self._dot, self._variables = "root", ChainMap({"$": "root"})
        self._blocks: list[_Block] = []
        self._tokens: deque[str] = deque()
        self._numbers = count()
        self._is_after_response = False

    def translate(self, source: str) -> str:
        pieces = []
        for text, action in _split(source):
            pieces.append(self._output(re.sub(r"\{(?=[{%#]|\Z)", "{{ '{' }}", text)))
            self._tokens = deque(_TOKEN.findall(action))
            pieces += self._action() if self._tokens else ()
            if self._tokens:
                raise UnsupportedError(f"{self._tokens[0]!r:.80} is unexpected in {action.strip()!r:.80}")
        if self._blocks:
            raise UnsupportedError("an {{ end }} is missing")
        return "".join(pieces)

    def _output(self, text: str) -> str:
        return _tag("if not is_last") + text + _tag("endif") if text and self._is_after_response else text

    def _action(self) -> Iterator[str]:
        if keyword := self._take("if", "with", "range"):
            self._blocks.append(_Block(self._dot, self._variables))
            yield from self._open(keyword)
        elif keyword := self._take("else", "end"):
            if not self._blocks:
                raise UnsupportedError(f"an {{{{ {keyword} }}}} belongs to nothing")
            yield from self._close(keyword, self._blocks[-1])
        elif keyword := self._take("break", "continue"):
            if not any("endfor" in block.closers for block in self._blocks):
                raise UnsupportedError(f"a {{{{ {keyword} }}}} is outside any range")
            yield _tag(keyword)
        elif self._is_assignment():
            name, sign = self._tokens.popleft(), self._tokens.popleft()
            value = self._pipeline()
            yield _tag(f"set {self._declare(name) if sign == ':=' else self._variable(name)} = {value}")
        else:
            is_response = ".Response" in self._tokens
            yield self._output(f"{{{{ show({self._pipeline()}) }}}}")
            self._is_after_response |= is_response

    def _open(self, keyword: str) -> Iterator[str]:
        names = []
        while self._is_assignment():
            names.append(self._tokens.popleft())
            if self._tokens.popleft() == "=":
                raise UnsupportedError(f"it assigns {names[-1]:.80} in a condition")
        value, number, block = self._pipeline(), next(self._numbers), self._blocks[-1]
        self._variables, subject, each = self._variables.new_child(), f"value{number}", f"each{number}"
        block.closers.append("endif")
        if keyword == "if" and not names:
            yield _tag(f"if {value}")
            return
        yield _tag(f"set {subject} = {value}")
        if keyword != "range":
            yield from (_tag(f"set {self._declare(name)} = {subject}") for name in names)
            yield _tag(f"if {subject}")
            self._dot = self._dot if keyword == "if" else subject
            return
        block.closers.append("endfor")
        yield _tag(f"if {subject}")
        yield _tag(f"for {each} in ({subject} | sort(case_sensitive=true) if {subject} is mapping else {subject})")
        yield _tag(f"set key{number} = {each} if {subject} is mapping else loop.index0")
        yield _tag(f"set {each} = {subject}[key{number}]")
        self._dot = each
        for name, part in zip(reversed(names), (each, f"key{number}"), strict=False):
            yield _tag(f"set {self._declare(name)} = {part}")

    def _close(self, keyword: str, block: _Block) -> Iterator[str]:
        self._dot = block.outer_dot
        if keyword == "end":
            self._variables = self._blocks.pop().outer_variables
            yield from map(_tag, reversed(block.closers))
            return
        if block.has_last_branch:
            raise UnsupportedError("an {{ else }} follows another")
        if block.closers[-1] == "endfor":
            yield _tag(block.closers.pop())
        yield _tag("else")
        if following := self._take("if", "with"):
            yield from self._open(following)
        block.has_last_branch = not following

    def _pipeline(self) -> str:
        value = self._command([])
        while self._take("|"):
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        if not (name := self._take(*_FUNCTIONS, "printf")):
            if piped:
                raise UnsupportedError("it pipes a value to an unknown function")
            return self._operand()
        arguments = []
        while self._tokens and self._tokens[0][0] not in "|)":
            arguments.append(self._operand())
        try:
            return f"({_FUNCTIONS.get(name, _printf)(*arguments, *piped)})"
        except (TypeError, IndexError, ValueError, SyntaxError):
            raise UnsupportedError(f"it calls {name} with arguments that gpullm does not support") from None

    def _operand(self) -> str:
        token = self._tokens.popleft() if self._tokens else ""
        if token == "(":
            value, token = self._pipeline(), self._tokens.popleft() if self._tokens else ""
            if not token.startswith(")"):
                raise UnsupportedError("a parenthesis is not closed")
        elif token.startswith("$"):
            value = self._variable(token.partition(".")[0])
        elif token.startswith("."):
            value = self._dot
        else:
            return _constant(token)
        for name in filter(None, token.split(".")[1:]):
            if name not in _FIELDS and name not in _SCHEMA_DETAILS:
                raise UnsupportedError(f"it uses .{name:.80}")
            self.fields.add(name)
            value = f"{value}['{_FIELDS[name]}']" if name in _FIELDS else _REFUSAL
        return value

    def _take(self, *words: str) -> str:
        return self._tokens.popleft() if self._tokens and self._tokens[0] in words else ""

    def _is_assignment(self) -> bool:
        return len(self._tokens) > 1 and self._tokens[0][0] == "$" and self._tokens[1] in (":=", "=", ",")

    def _declare(self, name: str) -> str:
        self._variables[name] = f"v.x{next(self._numbers)}"
        return self._variables[name]

    def _variable(self, name: str) -> str:
        if name not in self._variables:
            raise UnsupportedError(f"{name:.80} is not defined")
        return self._variables[name]


def _split(source: str) -> Iterator[tuple[str, str]]:
    """Yield each text, trimmed as `{{-` and `-}}` ask, with the action that follows it. A comment is no action."""
    end, trimmed = 0, ""
    while (start := source.find("{{", end)) >= 0:
        if not (action := _ACTION.match(source, start)):
            raise UnsupportedError(f"{source[start : start + 40]!r} is not closed")
        text = source[end:start].lstrip(trimmed).rstrip(_SPACE if action[1] else "")
        yield text, "" if action[2].startswith("/*") else action[2]
        end, trimmed = action.end(), _SPACE if action[3] else ""
    yield source[end:].lstrip(trimmed), ""


def _constant(token: str) -> str:
    if token in ("true", "false") or re.fullmatch("-?(0|[1-9][0-9]{0,17})", token):
        return token
    if token == "currentDate":
        return str(_FUNCTIONS[token]())
    if len(token) > 1 and token[0] == "`":
        return repr(token[1:-1])
    if re.fullmatch(r'"([^\\\0\r]|\\[abfnrtv\\"]|\\u[0-9a-fA-F]{4})*"', token):  # the escapes that Python shares
        return repr(ast.literal_eval(token))
    raise UnsupportedError(f"it uses {token:.80}" if token else "a value is missing")


def _printf(layout: str, *values: str) -> str:
    """Translate a call of `printf` whose layout is a constant, with no verbs but `%s`, `%v`, `%d` and `%*s`."""
    pieces, rest = [], list(values)
    for piece in re.split(r"(%\*?[svd])", ast.literal_eval(layout)):
        if piece in ("%s", "%v", "%d"):
            pieces.append(f"show({rest.pop(0)})")
        elif piece == "%*s":
            pieces.append(f"show({rest.pop(1)}).rjust({rest.pop(0)})")
        elif "%" in piece:
            raise ValueError(piece)
        else:
            pieces.append(repr(piece))
    return " ~ ".join(pieces)


def _tag(statement: str) -> str:
    """Return a Jinja statement that leaves the whitespace around it alone."""
    return f"{{%+ {statement} +%}}"
