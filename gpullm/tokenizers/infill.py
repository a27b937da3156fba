"""Fill-in-the-middle (FIM) prompts for code models."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gpullm.arguments import flag, require_text
from gpullm.errors import UnsupportedError
from gpullm.records import changed_fields, short_repr

_SNIPPET = "\n\n--- snippet ---\n\n"  # what llama-server puts before a file, for a model without a separator token


@dataclass(frozen=True)
class Infill:
    """A prompt that asks for the text between `prefix` and `suffix`. Nothing in it becomes a control token.

    `files` are other files of the `repository`, as a mapping or as pairs of a name and a text, and `filename` names the
    one with the gap. Some models were trained with the `suffix_first`.
    """

    prefix: str
    suffix: str
    _: KW_ONLY
    files: Mapping[str, str] | Iterable[tuple[str, str]] = ()
    filename: str | None = None
    repository: str | None = None
    suffix_first: bool = False

    def __post_init__(self) -> None:
        for name in ("prefix", "suffix"):
            require_text(name, getattr(self, name))
        for name in ("filename", "repository"):
            if getattr(self, name) is not None:
                require_text(name, getattr(self, name))
        object.__setattr__(self, "files", _checked_files(self.files))
        object.__setattr__(self, "suffix_first", flag("suffix_first", self.suffix_first))

    def __repr__(self) -> str:
        return short_repr(self, **changed_fields(self))


def encode_infill(infill: Infill, roles: Mapping[str, int], encode: Callable[[str], list[int]]) -> list[int]:
    """Return the tokens of a fill-in-the-middle prompt.

    The layout is `[repository] name ([separator] name text)* [separator] name [prefix] text [suffix] text [middle]`.
    """
    if missing := [part for part in ("prefix", "suffix", "middle") if f"fim_{part}" not in roles]:
        raise UnsupportedError(f"this model cannot fill a gap: it has no {missing[0]} token for fill-in-the-middle")
    for option, role in (("repository", "repository"), ("filename", "separator")):
        if getattr(infill, option) is not None and f"fim_{role}" not in roles:
            raise UnsupportedError(f"this model takes no {option}: it has no {role} token for fill-in-the-middle")

    def heading(role: str, name: str, otherwise: str = "") -> list[int]:
        return [roles[role], *encode(name + "\n")] if role in roles else encode(otherwise)

    tokens = []
    if infill.files or infill.filename or infill.repository:
        tokens += heading("fim_repository", infill.repository or "myproject")
        for name, text in _checked_files(infill.files):
            tokens += heading("fim_separator", name, _SNIPPET) + encode(text)
        tokens += heading("fim_separator", infill.filename or "filename")
    prefix, suffix = [roles["fim_prefix"], *encode(infill.prefix)], [roles["fim_suffix"], *encode(infill.suffix)]
    tokens += suffix + prefix if infill.suffix_first else prefix + suffix
    return [*tokens, roles["fim_middle"]]


def _checked_files(files: object) -> tuple[tuple[str, str], ...]:
    listed = files.items() if isinstance(files, Mapping) else files
    pairs: list[Any] = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("files must be a mapping from names to texts, or a list of such pairs")
    for name, text in pairs:
        require_text("a name in files", name)
        require_text(f"the text of {name!r} in files", text)
    return tuple((name, text) for name, text in pairs)
