r"""The translation of Python and JavaScript regular expressions to the Rust syntax that llguidance reads.

Validators disagree on `\d`, `\w` and `\s`: to some they are ASCII, to others they span Unicode. A text must satisfy
both, so a class is ASCII where it admits characters, and Unicode where it excludes them.
"""

import re

from gpullm.errors import UnsupportedError

MAX_DEPTH = 50
MAX_COUNT = 1_000_000
# llguidance takes quadratic time over a sequence of optional parts.
MAX_REPEATS = 2000

_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\x20\t\n\r\f\v"}
_WIDE = {"d": r"\p{Nd}", "w": r"\p{Alphabetic}\p{M}\p{N}\p{Pc}\u200C\u200D", "s": r"\s\x1C-\x1F\uFEFF"}

_ESCAPE = r"\\(?:[pPxu]\{[^{}]*\}|[pP].|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|0[0-7]{0,2}|.)"
_PARTS = re.compile(
    rf"""
    (?P<unsupported> \(\?<?[=!] | \(\?P= | \(\?[>(] | \\[1-9kbB] | \(\?[a-zA-Z]*x )
    | (?P<escape> {_ESCAPE} )
    | \[ (?P<negated> \^? ) (?P<members> \]?+ (?: \\. | [^\\\]] )*+ ) \]
    | (?P<comment> \(\?\#[^)]*\) )
    | (?P<flags> \(\?[a-zA-Z-]+\) )
    | (?P<opening> \( (?: \?P?<\w+> | \?(?P<scoped>[a-zA-Z-]*): )? )
    | (?P<repeat> [*+?] | \{{(?:[0-9]+,?|[0-9]*,[0-9]+)\}} ) (?P<manner> [?+]? )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_MEMBERS = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)


def translate_pattern(pattern: str) -> str:
    """Return a regex in Rust's syntax. It has no slash or line break, so it fits between Lark's slashes."""
    pieces, depth, repeats, previous = [], 0, 0, ""
    for part in _PARTS.finditer(pattern):
        text = part[0]
        if part["unsupported"] or part["manner"] == "+":
            raise UnsupportedError(
                f"the regex {pattern[:60]!r} has {text}, but lookaround, back-references, word boundaries, "
                "possessive forms and verbose mode cannot be enforced"
            )
        if part["escape"]:
            text = {r"\A": "^", r"\Z": "$", r"\z": "$"}.get(text) or _member(text, is_excluded=False)
        elif part["members"] is not None:
            text = _class(part["members"], is_negated=bool(part["negated"]))
        elif part["comment"]:
            continue
        elif part["opening"]:
            text, depth = f"(?{part['scoped'] or ''}:", depth + 1
            if depth > MAX_DEPTH:
                raise UnsupportedError(f"the regex {pattern[:60]!r} nests more than {MAX_DEPTH} groups")
        elif part["repeat"]:
            if previous == "manner":
                raise ValueError(f"the regex {pattern[:60]!r} repeats a repeat at position {part.start()}")
            text = part["repeat"].replace("{,", "{0,")
            if any(len(count) > 9 or int(count) > MAX_COUNT for count in re.findall("[0-9]+", text)):
                raise UnsupportedError(f"the regex {pattern[:60]!r} has a count above {MAX_COUNT:,}")
        elif text in ("[", "\\"):
            raise ValueError(f"the regex {pattern[:60]!r} has an unfinished {text} at position {part.start()}")
        elif text == ")":
            depth -= 1
        elif not part["flags"] and text not in ".|^$":
            text = literal(text)
        repeats += bool(part["repeat"] or part["opening"])
        if repeats > MAX_REPEATS:
            raise UnsupportedError(f"the regex {pattern[:60]!r} has more than {MAX_REPEATS:,} groups and repeats")
        pieces.append(text)
        previous = part.lastgroup or ""
    return "".join(pieces) or "(?:)"


def literal(character: str) -> str:
    """Escape a character so that it matches itself, inside a class or outside."""
    return character if character.isascii() and character.isalnum() else rf"\x{{{ord(character):X}}}"


def _class(members: str, *, is_negated: bool) -> str:
    if posix := re.match(r"\[:[a-z]+:$", members):
        raise UnsupportedError(f"a regex cannot use the POSIX class {posix[0]}]; list its characters")
    pieces = []
    for first, last in _MEMBERS.findall(members):
        ends = [_member(end, is_excluded=is_negated) for end in (first, last) if end]
        # In [\w-.] the hyphen is itself.
        pieces.append((literal("-") if any(end.startswith("[") for end in ends) else "-").join(ends))
    return f"[{'^' * is_negated}{''.join(pieces)}]"


def _member(text: str, *, is_excluded: bool) -> str:
    if len(text) == 1 or not (text[1].isascii() and text[1].isalnum()):
        return literal(text[-1])
    if (letter := text[1].lower()) in _NARROW:
        is_opposite = text[1].isupper()
        return f"[{'^' * is_opposite}{(_WIDE if is_opposite != is_excluded else _NARROW)[letter]}]"
    if text[1] == "0":
        return literal(chr(int(text[1:], 8)))
    if re.search("[/\r\n]", text):
        raise ValueError(f"a regex has the unknown escape {text!r}")
    return literal("\b") if text == r"\b" else text
