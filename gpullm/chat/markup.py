"""Markup is what a template writes around the parts of a reply. This module splits and compares it.

Its units are atoms: a marker such as `<think>` or `[ARGS]`, a word, a run of whitespace, a sign, or a hole.
"""

import functools
import itertools
import re

# The holes, which stand for a tool's name, a call's id and its index. No template writes these private characters.
NAME, ID, INDEX = HOLES = "\ue000", "\ue001", "\ue002"

_MARKER = re.compile(r"<[^<>\s\ue000-\ue002]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{_MARKER.pattern}|<[^<>\s\ue000-\ue002]+|\s+|\w+|.")


@functools.lru_cache(maxsize=1024)
def atoms(markup: str) -> tuple[str, ...]:
    """Split markup into its atoms."""
    return tuple(_ATOM.findall(markup))


def is_marker(atom: str) -> bool:
    """Return whether an atom is a whole tag, which a vocabulary may have as one token."""
    return bool(_MARKER.fullmatch(atom))


def first_atom(markup: str) -> str:
    """Return the first atom that is not whitespace, or ""."""
    return next(iter(atoms(markup.lstrip())), "")


def shared_start(*texts: str) -> str:
    """Return the atoms with which all the texts start."""
    columns = zip(*map(_ATOM.findall, texts), strict=False)
    return "".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def margin(text: str) -> str:
    """Return the whitespace with which a text starts."""
    return text[: len(text) - len(text.lstrip())]
