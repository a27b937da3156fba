"""Derives a `CallFormat` from the text of probe calls: it finds their arguments, and the rest is markup."""

import json
import re
from collections.abc import Callable
from typing import Any

from gpullm.chat.markup import ID, INDEX, NAME, shared_start
from gpullm.chat.tool_parsers.derived import CallFormat
from gpullm.chat.tool_parsers.pythonic import PythonicFormat
from gpullm.chat.tool_parsers.tagged import TaggedFormat, ValueTags
from gpullm.constraints.keywords import type_of

NAMES = "qfirst", "qsecond"

# A value of each type, a string that some templates would escape, and one that looks like a number.
ARGUMENTS: dict[str, Any] = {
    "qa": "Qx",
    "qb": "750",
    "qc": 'Qz <"&\n z',
    "qd": 4711,
    "qe": 2.5,
    "qf": True,
    "qg": ["Qw", 1],
    "qh": {"k": False},
}
SCHEMA = {"type": "object", "properties": {key: {"type": type_of(value)} for key, value in ARGUMENTS.items()}}

# Templates are shown a simpler schema, since some fail on lists and objects.
_SHOWN = {"type": "object", "properties": {"qa": {"type": "string", "description": "A text."}}, "required": ["qa"]}
TOOLS = [{"type": "function", "function": {"name": x, "description": "A tool.", "parameters": _SHOWN}} for x in NAMES]

_PAIR = {"qa": "Qx", "qz": "Qy"}
_JSON = re.compile(r'\{\s*"qa":\s*"Qx",\s*"qz":\s*"Qy"\s*\}')
_PYTHON = re.compile(r"""(?<=\()qa=["']Qx["'], ?qz=["']Qy["']\)""")
_TRAILING_ID = re.compile(r'(?<=\}),\s*"id":\s*"Qcallid\d+"')

Writer = Callable[..., str]
"""Returns a reply that has a call for each of its arguments."""


class UnreadableError(Exception):
    """No parser can be derived for a template's calls. The message is the reason."""


def derive_call_format(write: Writer) -> CallFormat:
    """Return the format in which a template writes calls."""
    text = _TRAILING_ID.sub("", write(_PAIR, _PAIR) or write(_PAIR))
    text = re.sub(r"Qcallid\d+", ID, re.sub("|".join(NAMES), NAME, text))
    if "Qy" not in text:
        raise UnreadableError("it ends the turn before a call")
    if _JSON.search(text):
        return CallFormat(**_markup(_JSON.split(text)))
    if _PYTHON.search(text):
        return PythonicFormat(**_markup(_PYTHON.split(text)))
    return _tagged_format(text, write)


def _markup(pieces: list[str]) -> dict[str, str]:
    """Return the fields of a `CallFormat`, from the text before, between and after the arguments of its calls."""
    first, *between, last = (re.sub(r"(?<![\w<|])\d+\b", INDEX, piece) for piece in pieces)
    tail = shared_start(between[0], last).rstrip() if between else last
    following = between[0].removeprefix(tail) if between else ""
    if NAME not in first or (between and NAME not in following) or {NAME, ID, INDEX} & set(last):
        raise UnreadableError("it does not name the tool before the arguments, and only there")
    return {"first": first, "tail": tail, "next": following, "end": last.removeprefix(tail)}


def _tagged_format(text: str, write: Writer) -> TaggedFormat:
    """Return the format of calls whose arguments are each between tags."""
    if not (found := re.search("qa.*?Qx(.*?)qz.*?Qy(.*)", text, re.DOTALL)):
        raise UnreadableError("its arguments are not JSON, Python keywords or tagged parameters")
    closer = shared_start(*found.groups())
    closer = closer if closer[:1].isspace() else closer.rstrip()
    parameter = found[1].removeprefix(closer)
    pieces = re.split(rf"(?s){re.escape(parameter.lstrip())}qa.*?Qy{re.escape(closer)}", text)
    if not (closer.strip() and parameter.strip() and len(pieces) > 1) or "qa" in found[1]:
        raise UnreadableError("its parameters have no tags of a fixed spelling")
    values: dict[ValueTags, set[str]] = {}
    is_python = False
    for value in (*ARGUMENTS.values(), None):
        argument = write({"qa": value, "qz": "Qy"}).partition("qa")[2].partition(parameter + "qz")[0]
        as_json = [] if isinstance(value, str) else [json.dumps(value), json.dumps(value, separators=(",", ":"))]
        if spelling := next((one for one in (*as_json, str(value)) if one in argument), None):
            opener, _, end = argument.rpartition(spelling)
            tags = ValueTags(opener, end)
            is_python |= isinstance(value, list | dict) and spelling not in as_json
        elif value is not None:  # a template that leaves out a null still gets tags for it: those of the last value
            raise UnreadableError(f"it writes a value of the type {type_of(value)} in a notation of its own")
        values.setdefault(tags, set()).add(type_of(value))
    return TaggedFormat(**_markup(pieces), parameter=parameter, values=values, is_python=is_python)
