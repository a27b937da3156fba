"""Where Typer's habits do not suit many flags in llama.cpp's spellings: in parsing them, and in listing them."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import typer
from typer.core import TyperCommand

_PLACEHOLDERS = {int: "N", float: "X", Path: "FILE", str: "TEXT"}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """llama.cpp has flags such as `-fa`, which the parser would take for `-f a` and then complain of a file."""
        takes_value = {flag: not getattr(one, "is_flag", False) for one in self.params for flag in one.opts}
        words = iter(args)
        for word in words:
            if word.startswith("-") and takes_value.get(word):
                next(words, None)
            elif re.fullmatch("-[a-z][-a-z]+", word) and word not in takes_value:
                raise typer.TyperException(f"No such option: {word}")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Under their panels' names, and with no columns of types and ranges to crowd out the words."""
        parameters: list[Any] = self.get_params(ctx)
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for one in parameters:
            if one.param_type_name == "argument":
                sections["Arguments"].append((one.metavar or one.name, one.help))
            else:
                flags = ", ".join(one.opts + one.secondary_opts) + ("" if one.is_flag else f" {self._placeholder(one)}")
                sections.setdefault(one.rich_help_panel or "Options", []).append((flags, " ".join(_described(one))))
        for title, rows in sections.items():
            if rows:
                with formatter.section(typer.style(title, bold=True)):
                    formatter.write_dl(rows)

    def _placeholder(self, option: Any) -> str:
        assert self.callback
        kinds = list(_leaves(get_args(inspect.signature(self.callback).parameters[option.name].annotation)[0]))
        return str(
            option.metavar or _PLACEHOLDERS.get(kinds[0]) or "|".join(kind for kind in kinds if isinstance(kind, str))
        )


def _leaves(annotation: Any) -> Iterator[Any]:
    """`str` and `None` of `list[str] | None`, and the choices of a `Literal`."""
    for part in get_args(annotation):
        yield from _leaves(part)
    if not get_args(annotation):
        yield annotation


def _described(option: Any) -> Iterator[str]:
    yield option.help
    if isinstance(option.show_default, str):
        yield f"Default: {option.show_default}."
    elif option.secondary_opts and option.default is not None:
        yield f"Default: {'on' if option.default else 'off'}."
    elif not option.is_flag and option.default not in (None, ""):
        yield f"Default: {option.default}."
    if option.envvar:
        yield f"Or set {option.envvar}."
