"""The options that say which model to load, and where. Several commands share them."""

import re
from typing import Annotated, Any

import typer
from typer import Argument, Option

_PANEL = "Model"

Model = Annotated[str | None, Argument(help="A GGUF file, a folder of safetensors, or owner/repo[:QUANT].")]
ModelOption = Annotated[str | None, Option("-m", "--model", help="The same, as an option.")]
Device = Annotated[
    str,
    Option("-dev", "--device", help="auto, cpu, cuda, cuda:N or reference; or cuda:1,cuda:0.", rich_help_panel=_PANEL),
]
GpuLayers = Annotated[
    str,
    Option(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        help="How many go to GPUs: a number, all or auto.",
        rich_help_panel=_PANEL,
    ),
]
TensorSplit = Annotated[
    str | None, Option("-ts", "--tensor-split", help="Each device's share of them, as in 3,1.", rich_help_panel=_PANEL)
]
CpuMoe = Annotated[bool, Option("-cmoe", "--cpu-moe", help="Keep all experts on the CPU.", rich_help_panel=_PANEL)]
CpuMoeLayers = Annotated[
    int | None, Option("-ncmoe", "--n-cpu-moe", min=0, help="Or those of the first N layers.", rich_help_panel=_PANEL)
]
Context = Annotated[
    int, Option("-c", "--ctx-size", min=0, help="In tokens; 0 for the model's.", rich_help_panel=_PANEL)
]
CacheType = Annotated[
    str,
    Option(help="Of keys and values: f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl.", rich_help_panel=_PANEL),
]
Overrides = Annotated[
    list[str] | None, Option(help="KEY=TYPE:VALUE, with int, float, bool or str. Repeatable.", rich_help_panel=_PANEL)
]
Threads = Annotated[int | None, Option("-t", "--threads", help="By default, the usable cores.", rich_help_panel=_PANEL)]
Mmap = Annotated[
    bool, Option("--mmap/--no-mmap", help="Map the file while loading, or read it.", rich_help_panel=_PANEL)
]
Mlock = Annotated[bool, Option("--mlock", help="Keep the weights from being swapped out.", rich_help_panel=_PANEL)]


def one_model(argument: str | None, option: str | None) -> str:
    if (argument is None) == (option is None):
        raise typer.BadParameter("give one model, as the first argument or with -m")
    return argument or option or ""


def device_names(device: str) -> list[str]:
    return [name.strip() for name in device.split(",")]


def placement_options(
    gpu_layers: str, tensor_split: str | None, cpu_moe: bool, cpu_moe_layers: int | None, context: int, cache_type: str
) -> dict[str, Any]:
    """As `LLM` names them, for a command that runs one sequence."""
    if cpu_moe and cpu_moe_layers is not None:
        raise typer.BadParameter("give --cpu-moe or --n-cpu-moe, not both")
    if not re.fullmatch("auto|all|-1|[0-9]{1,9}", gpu_layers):
        raise typer.BadParameter(f"--gpu-layers takes a number, all or auto, not {gpu_layers!r}")
    try:
        shares = None if tensor_split is None else [float(share) for share in re.split("[,/]", tensor_split)]
    except ValueError:
        raise typer.BadParameter(f"--tensor-split takes numbers, as in 3,1, not {tensor_split!r}") from None
    return {
        "gpu_layers": None if gpu_layers == "auto" else -1 if gpu_layers == "all" else int(gpu_layers),
        "tensor_split": shares,
        "cpu_experts": cpu_moe or cpu_moe_layers,
        "context_length": context or None,
        "max_sequences": 1,
        "cache_tokens": None,
        "kv_cache_type": cache_type,
    }


def overrides(settings: list[str] | None) -> dict[str, Any]:
    return dict(map(_override, settings or ()))


def _override(setting: str) -> tuple[str, Any]:
    key, _, typed = setting.partition("=")
    kind, _, value = typed.partition(":")
    parsers: dict[str, Any] = {
        "int": int,
        "float": float,
        "str": str,
        "bool": {"true": True, "false": False}.__getitem__,
    }
    try:
        return key, parsers[kind](value)
    except (KeyError, ValueError):
        raise typer.BadParameter(
            f"--override-kv takes KEY=TYPE:VALUE, such as llama.context_length=int:4096, not {setting!r}"
        ) from None
