"""For the dialects whose arguments are not JSON, and must become it."""

import json
from collections.abc import Iterable
from typing import NoReturn

from gpullm.constraints.frames import either, quoted

NAME = r"[\w$@.-]+"
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


def escaped(text: str) -> str:
    """As the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> str | None:
    """The text, if it is JSON or one of Python's three constants."""
    text = _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    return text


def other_name(listed: Iterable[str]) -> str:
    """A lexeme for the names that a schema does not list."""
    names = [quoted(name) for name in listed]
    return f"(/{NAME}/ & ~{either(names)})" if names else f"/{NAME}/"


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
