"""All that programs may rely on, a line for each: `gpullm.__all__`, `gpullm.ops`, the flags and the routes.

Run as a module, this adds what is new to `public_surface.txt`. A line that is there must never change or go.
"""

import dataclasses
import inspect
from pathlib import Path

import typer
from fastapi.routing import iter_route_contexts

import gpullm
from gpullm import cli, ops
from gpullm.records import Record
from gpullm.server.app import APIS
from tests.models import tiny

PINNED = Path(__file__).with_suffix(".txt")

_PROTOCOLS = ("__enter__", "__exit__", "__len__", "__iter__", "__getitem__", "__matmul__", "__neg__")
_PROTOCOLS += tuple(f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "truediv"))
_MADE_BY_CALLERS = ("LLM", "Chat", "Infill", "SamplingParams", "ToolCall")


def surface():
    for module in (gpullm, ops):
        for name in module.__all__:
            yield from _definition(f"{module.__name__}.{name}", getattr(module, name))
    yield from _commands()
    for api in APIS:
        yield from (
            f"{method} {route.path}" for route in iter_route_contexts(api.router.routes) for method in route.methods
        )


def pinned():
    return set(PINNED.read_text("utf-8").splitlines())


def _definition(name, value):
    if not inspect.isclass(value):
        yield from _function(name, value) if callable(value) else [name]
        return
    bases = [object if base is Record else base for base in value.__bases__]  # its methods are public, but it is not
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    if value.__name__ in _MADE_BY_CALLERS:
        yield from _function(name, value)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    if value is gpullm.Tokenizer:
        fields = list(vars(gpullm.Tokenizer.from_file(tiny.path("llama"))))
    for member in dict.fromkeys([*fields, *vars(value), *(vars(Record) if issubclass(value, Record) else ())]):
        documented = {ops.Tensor: ["shape", "dtype"], gpullm.Preset: [*fields, "modelfile"]}.get(value)
        is_public = member in documented if documented else not member.startswith("_")
        if member in _PROTOCOLS:
            yield f"{name}.{member}"
        elif is_public:
            is_method = member not in fields and callable(getattr(value, member))
            yield from _function(f"{name}.{member}", getattr(value, member)) if is_method else [f"{name}.{member}"]


def _function(name, function):
    """Describe a function. Each keyword has a line of its own, so that a new one changes no other."""
    parameters = [one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()]
    by_position = [str(one) for one in parameters if one.kind is not one.KEYWORD_ONLY and one.name != "self"]
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}({', '.join(by_position)})"
    yield from (f"{name}(*, {one})" for one in parameters if one.kind is one.KEYWORD_ONLY)


def _commands():
    top = typer.main.get_command(cli.app)
    for name, command in {"gpullm": top, **{f"gpullm {name}": one for name, one in top.commands.items()}}.items():
        yield f"$ {name}"
        for one in command.params:
            value = "" if getattr(one, "is_flag", False) else " VALUE"
            for spelling in one.opts + one.secondary_opts:
                words = spelling + value if one.param_type_name == "option" else f"<{spelling}>"
                yield f"$ {name} {words}" + f" = {one.default!r}" * (one.default is not None)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | set(surface()))), "utf-8")
