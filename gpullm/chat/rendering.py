"""The subprocess that renders one Jinja template as transformers does. It imports nothing from gpullm.

Jinja's sandbox keeps a template from Python's objects, but not from filling the memory or from running for ever inside
one filter. OS limits do. Each line of input and output is JSON: first the template, and then requests.
"""

import datetime
import json
import re
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

MAX_BYTES = 1 << 30

# A literal that a template gives to one of these is looked for in the messages, and is not written.
_SEARCHES = {"count", "endswith", "find", "index", "partition", "replace", "rfind", "rsplit", "split", "startswith"}
_ROLE = re.compile("system|user|assistant|tool", re.IGNORECASE)


class _Generation(jinja2.ext.Extension):
    """The `{% generation %}` tag, which marks the assistant's text for training and has no effect here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The sandbox that transformers uses, except that a template may change the lists and dicts that it has made."""

    given: frozenset[int] = frozenset()  # the ids of those that it was given

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (list, dict) and id(obj) not in self.given:
            return jinja2.sandbox.SandboxedEnvironment.is_safe_attribute(self, obj, attr, value)
        return super().is_safe_attribute(obj, attr, value)


def _containers(value: Any) -> Iterator[int]:
    if isinstance(value, list | dict):
        yield id(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **options: Any) -> str:
    value = list(value) if isinstance(value, Iterator) else value  # what `map` returns, which llama.cpp takes
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **options)


def _compile(source: str, control_texts: list[str], seal: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    tree = environment.parse(source)
    _seal_literals(tree, control_texts, seal)
    return environment.from_string(tree)


def _seal_literals(tree: nodes.Template, control_texts: list[str], seal: str) -> None:
    """Put the seal before each control token that the template writes, or that it makes of a start and a role."""
    sought = {id(side) for test in tree.find_all(nodes.Compare) for side in (test.expr, *(x.expr for x in test.ops))}
    for call in tree.find_all((nodes.Call, nodes.Filter)):
        assert isinstance(call, nodes.Call | nodes.Filter)
        if (call.name if isinstance(call, nodes.Filter) else getattr(call.node, "attr", "")) in _SEARCHES:
            sought.update(map(id, call.args[:1]))
    literals = [(node, "data") for node in tree.find_all(nodes.TemplateData)] + [
        (node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str) and id(node) not in sought
    ]
    written = "".join(getattr(*literal) for literal in literals)
    patterns = [re.escape(text) for text in sorted(control_texts, key=len, reverse=True) if text in written]
    starts = {text[: role.start()] for text in control_texts if (role := _ROLE.search(text)) and role.start()}
    patterns += [rf"{re.escape(start)}(?=\Z|[{{%])" for start in starts]
    for node, field in literals if patterns else ():
        setattr(node, field, re.sub("|".join(patterns), lambda found: seal + found[0], getattr(node, field)))


def _render(template: jinja2.Template, variables: dict[str, Any], max_characters: int) -> str:
    pieces, length, _Environment.given = [], 0, frozenset(_containers(variables))
    for piece in template.generate(variables):
        if (length := length + len(piece)) > max_characters:
            raise OverflowError(f"it writes more than {max_characters:,} characters")
        pieces.append(piece)
    return "".join(pieces)


def main() -> None:
    """Set the process's limits, and answer render requests until the input ends."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES if hard_limit < 0 else min(MAX_BYTES, hard_limit), hard_limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # in silence, if the caller has gone
    if not (first := sys.stdin.readline()).endswith("\n"):  # it was interrupted as it started this process
        return
    setup, template = json.loads(first), None
    for line in sys.stdin:
        try:
            variables, seconds, max_characters = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            template = template or _compile(*setup)
            answer = "text", _render(template, variables, max_characters)
        except MemoryError:
            answer = "broken", f"it needs more than {MAX_BYTES >> 20} MiB"
        except RecursionError as error:
            answer = "endless", str(error)
        except Exception as error:
            is_broken = not template or isinstance(error, OverflowError | jinja2.sandbox.SecurityError)
            where = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            answer = "broken" if is_broken else "refused", f"{where}{error}"[:500]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
