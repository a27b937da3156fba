"""The options that say which model to load, and where. Several commands share them."""

import inspect
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from gpullm.backends import MAX_THREADS
from gpullm.cli import ranks
from gpullm.cli.logs import Logging
from gpullm.llm import LLM
from gpullm.progress import Progress

logger = logging.getLogger(__name__)

PANEL = "Model"

_option = partial(Option, rich_help_panel=PANEL)

# A list, so that a second model is refused and does not quietly replace the first.
ModelOption = Annotated[
    list[str] | None, Option("-m", "--model", "-hf", metavar="MODEL", help="The model, as an option.")
]


@dataclass(frozen=True)
class Naming:
    """Which model, and what to take its metadata for."""

    model: Annotated[str | None, Argument(help="A GGUF file, a folder of safetensors, or owner/repo[:QUANT].")] = None
    model_option: ModelOption = None
    override_kv: Annotated[
        list[str] | None,
        _option(
            metavar="KEY=TYPE:VALUE",
            help="Set a key of the metadata to an int, float, bool or str. KEY=none removes it. Repeatable.",
        ),
    ] = None

    def name(self) -> str:
        return one_model(self.model, self.model_option)

    def overrides(self) -> dict[str, Any]:
        return dict(map(_override, self.override_kv or ()))


@dataclass(frozen=True)
class Placing(Naming):
    """What decides the memory that a model takes on each device."""

    device: Annotated[
        str,
        _option("-dev", "--device", metavar="NAME,...", help="auto, cpu, cuda, cuda:N or reference; or cuda:1,cuda:0."),
    ] = "auto"
    gpu_layers: Annotated[
        str,
        _option(
            "-ngl",
            "--gpu-layers",
            "--n-gpu-layers",
            metavar="N",
            help="How many layers go to GPUs: a number, all or auto.",
        ),
    ] = "auto"
    tensor_split: Annotated[
        str | None, _option("-ts", "--tensor-split", metavar="X,...", help="Each device's share of them, as in 3,1.")
    ] = None
    cpu_moe: Annotated[bool, _option("-cmoe", "--cpu-moe", help="Keep all experts on the CPU.")] = False
    cpu_moe_layers: Annotated[
        int | None, _option("-ncmoe", "--n-cpu-moe", min=0, help="Or those of the first N layers.")
    ] = None
    context: Annotated[
        int, _option("-c", "--ctx-size", min=0, help="In tokens; 0 for the model's, or for what a measurement needs.")
    ] = 0
    cache_types: Annotated[
        list[str] | None,
        _option(
            "-ctk",
            "-ctv",
            "--cache-type",
            metavar="TYPE",
            help="Of both keys and values: f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl.",
            show_default="f16",
        ),
    ] = None

    @property
    def cache_type(self) -> str:
        chosen, *others = sorted({name.lower() for name in self.cache_types or ["f16"]})
        if others:
            raise typer.BadParameter(f"keys and values share one type, so give {chosen} or {others[0]}, not both")
        return chosen

    def devices(self) -> list[str]:
        return [name.strip() for name in self.device.split(",")]

    def wishes(self) -> dict[str, Any]:
        """As `LLM` names them, for a command that runs one sequence."""
        layers, split = self.gpu_layers, self.tensor_split
        if self.cpu_moe and self.cpu_moe_layers is not None:
            raise typer.BadParameter("give --cpu-moe or --n-cpu-moe, not both")
        if not re.fullmatch("auto|all|-1|[0-9]{1,9}", layers):
            raise typer.BadParameter(f"--gpu-layers takes a number, all or auto, not {layers!r}")
        try:
            shares = None if split is None else [float(share) for share in re.split("[,/]", split)]
        except ValueError:
            raise typer.BadParameter(f"--tensor-split takes numbers, as in 3,1, not {split!r}") from None
        return {
            "gpu_layers": None if layers == "auto" else -1 if layers == "all" else int(layers),
            "tensor_split": shares,
            "cpu_experts": self.cpu_moe or self.cpu_moe_layers,
            "context_length": self.context or None,
            "max_sequences": 1,
            "cache_tokens": None,
            "kv_cache_type": self.cache_type,
        }


@dataclass(frozen=True)
class Loading(Placing):
    """For a command that also reads the weights."""

    split_mode: Annotated[
        Literal["layer", "row"] | None,
        _option("-sm", "--split-mode", help="Under torchrun: how its processes share the model, with one device each."),
    ] = None
    prefill_threads: Annotated[
        int | None,
        _option(
            "-tb", "--threads-batch", min=1, max=MAX_THREADS, help="For steps of several tokens. By default as -t."
        ),
    ] = None
    mmap: Annotated[bool, _option("--mmap/--no-mmap", help="Map the file while loading, or read it.")] = True
    mlock: Annotated[bool, _option("--mlock", help="Keep the weights from being swapped out.")] = False

    def keywords(self) -> dict[str, Any]:
        """Of `LLM`."""
        return {
            "device": self.devices(),
            "split_mode": self.split_mode,
            "metadata_overrides": self.overrides(),
            "prefill_threads": self.prefill_threads,
            "mmap": self.mmap,
            "mlock": self.mlock,
            **self.wishes(),
        }


@dataclass(frozen=True)
class Running(Loading):
    """For a command that loads its model once."""

    threads: Annotated[
        int | None, _option("-t", "--threads", min=1, max=MAX_THREADS, help="By default, the usable cores.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"threads": self.threads}

    @contextmanager
    def load(self, progress: Progress, name: str | None = None, **changes: Any) -> Iterator[LLM]:
        """`changes` are further keywords of `LLM`, or replace those of the flags."""
        name = self.name() if name is None else name
        with LLM(name, progress=progress, **self.keywords() | changes) as llm, ranks.ending_with_the_others(llm):
            logger.debug("loaded %s, with a context of %d tokens", name, llm.context_length)
            for share in llm.placement:
                logger.debug("%s", share)
            yield llm


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Typer knows only flat signatures, so this spells out each parameter that is a dataclass as that class's fields.

    It also adds the options for logging, and applies them before anything else. A rank other than 0 only follows, and
    so touches no input, file or port of the command's.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in parameters.items() if is_dataclass(one.annotation)}

    def flat(**values: Any) -> None:
        def gathered(group: Any) -> Any:
            return group(**{field.name: values.pop(field.name) for field in fields(group)})

        gathered(Logging).apply()
        arguments = {name: gathered(group) for name, group in groups.items()}
        running = next((one for one in arguments.values() if isinstance(one, Running)), None)
        if running and ranks.is_follower(running.split_mode):
            ranks.follow(running.name(), running.keywords())
        else:
            command(**arguments, **values)

    spelled = [
        field
        for name, one in parameters.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [one])
    ]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [one.replace(kind=one.KEYWORD_ONLY) for one in (*spelled, *inspect.signature(Logging).parameters.values())]
    )
    return flat


def one_model(argument: str | None, option: list[str] | None) -> str:
    if len(names := [name for name in (argument, *(option or ())) if name is not None]) != 1:
        raise typer.BadParameter("give one model, as the first argument or with -m")
    return names[0]


def _override(setting: str) -> tuple[str, Any]:
    key, _, typed = setting.partition("=")
    kind, _, value = typed.partition(":")
    parsers: dict[str, Any] = {
        "int": int,
        "float": float,
        "str": str,
        "bool": {"true": True, "false": False}.__getitem__,
        "none": {"": None}.__getitem__,
    }
    try:
        return key, parsers[kind](value)
    except (KeyError, ValueError):
        raise typer.BadParameter(
            f"--override-kv takes KEY=TYPE:VALUE, such as llama.context_length=int:4096, not {setting!r}"
        ) from None
