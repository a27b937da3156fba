"""The option groups that several commands share: the model, its placement, adapters, a draft and a chat template."""

import inspect
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import typer
from typer import Argument, Option

from gpullm.backends import MAX_THREADS
from gpullm.cli import ranks
from gpullm.cli.logs import LogOptions
from gpullm.cli.reading import text_or_file
from gpullm.config import MAX_BATCH_TOKENS, EngineConfig
from gpullm.conversion.adapters import find_adapter
from gpullm.engine.offloading import open_prompt_cache
from gpullm.llm import LLM
from gpullm.models import Adapter
from gpullm.progress import Progress
from gpullm.sampling.params import MAX_DRAFT_TOKENS
from gpullm.store import LocalModel, at_revision

logger = logging.getLogger(__name__)

PANEL = "Model"

_option = partial(Option, rich_help_panel=PANEL)
_rope = partial(Option, rich_help_panel="RoPE (the model's own values are the defaults)")
_adapter = partial(Option, rich_help_panel="Adapters (each flag may be repeated, and takes a comma-separated list)")
_draft = partial(Option, rich_help_panel="Speculative decoding")
_prefixes = partial(Option, rich_help_panel="Prefixes that the KV cache has no room for")
image_option = partial(Option, rich_help_panel="Images")
chat_option = partial(Option, rich_help_panel="Chat template")

Files = list[str] | None

# A list, so that a second model is refused and does not quietly replace the first.
ModelFlag = Annotated[
    list[str] | None,
    Option(
        "-m", "--model", "-hf", "--hf-repo", metavar="MODEL", help="Name the model with a flag instead of the argument."
    ),
]
RevisionFlag = Annotated[
    str | None, Option("--revision", metavar="NAME", help="Use this branch, tag or commit of a model on Hugging Face.")
]


@dataclass(frozen=True)
class ModelOptions:
    """The options that name a model and override its metadata."""

    model: Annotated[
        str | None,
        Argument(
            help="The model is a GGUF file, a safetensors folder, a Modelfile, a name from `gpullm list`, or "
            "owner/repo[:QUANT] on Hugging Face."
        ),
    ] = None
    model_option: ModelFlag = None
    revision: RevisionFlag = None
    override_kv: Annotated[
        list[str] | None,
        _option(
            metavar="KEY=TYPE:VALUE",
            help="Set a metadata key to an int, float, bool or str. KEY=none removes it. May be repeated.",
        ),
    ] = None

    def name(self) -> str:
        """Return the model's name, which must be given exactly once."""
        return model_name(self.model, self.model_option, self.revision)

    def overrides(self) -> dict[str, Any]:
        """Return the parsed `--override-kv` settings."""
        return dict(map(_override, self.override_kv or ()))


CacheType = Annotated[
    str | None,
    _option(
        "--cache-type",
        metavar="TYPE",
        help="Store the KV cache as f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl.",
        show_default="f16",
    ),
]
KeyCacheType = Annotated[
    str | None, _option("-ctk", "--cache-type-k", metavar="TYPE", help="Store the keys as this type instead.")
]
ValueCacheType = Annotated[
    str | None, _option("-ctv", "--cache-type-v", metavar="TYPE", help="Store the values as this type instead.")
]


@dataclass(frozen=True)
class PlacementOptions(ModelOptions):
    """The options that decide how much memory a model takes on each device."""

    device: Annotated[
        str,
        _option(
            "-dev",
            "--device",
            metavar="NAME,...",
            help="Run on auto, cpu, cuda, cuda:N or reference, or on a list such as cuda:1,cuda:0.",
        ),
    ] = "auto"
    gpu_layers: Annotated[
        str,
        _option(
            "-ngl",
            "--gpu-layers",
            "--n-gpu-layers",
            metavar="N",
            help="Offload this many layers to GPUs. Give a number, all or auto.",
        ),
    ] = "auto"
    tensor_split: Annotated[
        str | None,
        _option(
            "-ts",
            "--tensor-split",
            metavar="X,...",
            help="Divide the offloaded layers among the devices in these proportions, as in 3,1.",
        ),
    ] = None
    cpu_moe: Annotated[bool, _option("-cmoe", "--cpu-moe", help="Keep all MoE experts in host memory.")] = False
    cpu_moe_layers: Annotated[
        int | None,
        _option("-ncmoe", "--n-cpu-moe", min=0, help="Keep the MoE experts of the first N layers in host memory."),
    ] = None
    expert_cache: Annotated[
        float | None,
        _option(
            "--expert-cache",
            min=0,
            metavar="MIB",
            help="Cache so many MiB of those experts on each GPU. 0 runs them all on the CPU, for prompts too.",
            show_default="most of its free memory",
        ),
    ] = None
    override_tensor: Annotated[
        list[str] | None,
        _option(
            "-ot",
            "--override-tensor",
            metavar="PATTERN=DEVICE,...",
            help="Put the matrices whose names match a regular expression on CPU, CUDA0, ... The first match counts.",
        ),
    ] = None
    context: Annotated[
        int,
        _option(
            "-c",
            "--ctx-size",
            min=0,
            help="Set the context length in tokens. 0 uses the trained length, or what a measurement needs.",
        ),
    ] = 0
    batch_tokens: Annotated[
        int | None,
        _option(
            "-b",
            "--batch-size",
            min=1,
            max=MAX_BATCH_TOKENS,
            help="Compute at most N tokens in one step. The default is 512, or up to 4096 on a GPU.",
        ),
    ] = None
    cache_type: CacheType = None
    key_cache_type: KeyCacheType = None
    value_cache_type: ValueCacheType = None
    repack: Annotated[
        bool | None,
        _option(
            "--repack/--no-repack",
            " /-nr",
            help="Copy the CPU's matrices into a faster layout, or run them from the mapped file. The default is to "
            "repack them if they fit in memory.",
            show_default=False,
        ),
    ] = None

    def devices(self) -> list[str]:
        return device_names(self.device)

    def placement(self) -> dict[str, Any]:
        """Return these options as keyword arguments of `LLM`, for a command that runs one sequence."""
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
            "expert_cache": self.expert_cache,
            "override_tensor": ",".join(self.override_tensor) if self.override_tensor else None,
            "context_length": self.context or None,
            "max_sequences": 1,
            "cache_tokens": None,
            "batch_tokens": self.batch_tokens,
            "kv_cache_type": self.cache_type or "f16",
            "key_cache_type": self.key_cache_type,
            "value_cache_type": self.value_cache_type,
            "repack": self.repack,
        }


@dataclass(frozen=True)
class LoadOptions(PlacementOptions):
    """The options of a command that also reads the weights."""

    split_mode: Annotated[
        Literal["layer", "row"] | None,
        _option(
            "-sm",
            "--split-mode",
            help="Under torchrun, run pipeline parallel (layer) or tensor parallel (row), one device per rank.",
        ),
    ] = None
    prefill_threads: Annotated[
        int | None,
        _option(
            "-tb",
            "--threads-batch",
            min=1,
            max=MAX_THREADS,
            help="Use N CPU threads for prefill and batches. The default is that of -t.",
        ),
    ] = None
    numa: Annotated[
        Literal["distribute", "isolate", "numactl"],
        _option(
            "--numa",
            help="Spread threads and weights over all NUMA nodes, keep them on this one, or leave it to numactl.",
        ),
    ] = "distribute"
    deterministic: Annotated[
        bool,
        _option(
            "--deterministic", help="Make results on a GPU independent of batching and prefix reuse, at some cost."
        ),
    ] = False
    mmap: Annotated[
        bool, _option("--mmap/--no-mmap", help="Memory-map the model file, instead of reading it into memory.")
    ] = True
    mlock: Annotated[bool, _option("--mlock", help="Lock the weights in RAM, so that they are not swapped out.")] = (
        False
    )

    def keywords(self) -> dict[str, Any]:
        """Return keyword arguments for `LLM`."""
        return {
            "device": self.devices(),
            "split_mode": self.split_mode,
            "metadata_overrides": self.overrides(),
            "prefill_threads": self.prefill_threads,
            "numa": self.numa,
            "deterministic": self.deterministic,
            "mmap": self.mmap,
            "mlock": self.mlock,
            **self.placement(),
        }


@dataclass(frozen=True)
class RunOptions(LoadOptions):
    """The options of a command that loads its model once."""

    is_data_parallel: ClassVar[bool] = False  # whether torchrun's ranks share its input, unless they share the model

    threads: Annotated[
        int | None,
        _option(
            "-t", "--threads", min=1, max=MAX_THREADS, help="Use N CPU threads. The default is one per usable core."
        ),
    ] = None
    rope_scaling: Annotated[Literal["none", "linear", "yarn"] | None, _rope(help="Scale RoPE in this way.")] = None
    rope_scale: Annotated[
        float | None, _rope(min=1e-3, help="Stretch positions by this factor. Raise -c to match.")
    ] = None
    rope_freq_scale: Annotated[float | None, _rope(min=0, help="Stretch positions by 1/X.")] = None
    rope_freq_base: Annotated[float | None, _rope(min=0, help="Set RoPE's base frequency.")] = None
    yarn_orig_ctx: Annotated[int | None, _rope(min=0, help="Set the context length that YaRN stretches.")] = None
    yarn_ext_factor: Annotated[
        float | None, _rope(min=-1, max=1, help="Set YaRN's share of extrapolation. 0 only interpolates.")
    ] = None
    yarn_attn_factor: Annotated[float | None, _rope(min=-1, help="Multiply RoPE's magnitude by X.")] = None
    yarn_beta_fast: Annotated[
        float | None, _rope(min=-1, help="Let YaRN keep the frequencies that turn more than X times in that context.")
    ] = None
    yarn_beta_slow: Annotated[
        float | None, _rope(min=-1, help="Let YaRN stretch in full those that turn fewer than X times.")
    ] = None

    def rope(self) -> dict[str, Any]:
        """Return the metadata overrides that the RoPE flags stand for.

        As in llama.cpp, the model keeps its own frequency, scale or length for a 0, and its own factor for a -1.
        """
        if self.rope_scale and self.rope_freq_scale:
            raise typer.BadParameter("give --rope-scale or --rope-freq-scale, not both")
        factors = {
            "scaling.yarn_ext_factor": self.yarn_ext_factor,
            "scaling.attn_factor": self.yarn_attn_factor,
            "scaling.yarn_beta_fast": self.yarn_beta_fast,
            "scaling.yarn_beta_slow": self.yarn_beta_slow,
        }
        values = {
            "scaling.type": self.rope_scaling,
            "scaling.factor": 1 / self.rope_freq_scale if self.rope_freq_scale else self.rope_scale,
            "freq_base": self.rope_freq_base or None,
            "scaling.original_context_length": self.yarn_orig_ctx or None,
            "scaling.yarn_attn_factor": 1.0 if self.yarn_ext_factor == 0 else None,  # which leaves nothing of YaRN
            **{key: value for key, value in factors.items() if value is not None and not value < 0},
        }
        return {f"{{arch}}.rope.{key}": value for key, value in values.items() if value is not None}

    def overrides(self) -> dict[str, Any]:
        return self.rope() | super().overrides()

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"threads": self.threads}

    @contextmanager
    def load(self, progress: Progress, name: str | LocalModel | None = None, **changes: Any) -> Iterator[LLM]:
        """Load the model for the length of a `with` block.

        `changes` add to or replace the keyword arguments of `LLM`.
        """
        name = self.name() if name is None else name
        with LLM(name, progress=progress, **self.keywords() | changes) as llm, ranks.exit_on_rank_failure(llm):
            logger.debug("loaded %s, with a context of %d tokens", getattr(name, "name", name), llm.context_length)
            for share in llm.placement:
                logger.debug("%s", share)
            yield llm


@dataclass(frozen=True)
class AdapterOptions:
    """The options for LoRA adapters and control vectors."""

    lora: Annotated[Files, _adapter(metavar="FILE", help="Apply a LoRA: GGUF, a PEFT folder or a hub name.")] = None
    lora_scaled: Annotated[Files, _adapter(metavar="FILE:SCALE", help="Apply a LoRA adapter at this scale.")] = None
    control_vector: Annotated[Files, _adapter(metavar="FILE", help="Apply a control vector from a GGUF file.")] = None
    control_vector_scaled: Annotated[
        Files, _adapter(metavar="FILE:SCALE", help="Apply a control vector at this scale.")
    ] = None

    def __post_init__(self) -> None:
        for path, _ in (*self.loras(), *self.control_vectors()):  # fail before the model is loaded
            if not find_adapter(path):
                raise ValueError(f"{path}: no such adapter file")

    def load(self, llm: LLM) -> list[Adapter]:
        """Load every adapter into `llm`, at its scale."""
        return [llm.load_adapter(path, scale=scale) for path, scale in (*self.loras(), *self.control_vectors())]

    def loras(self) -> list[tuple[str, float]]:
        """Return each LoRA's file and scale: those of `--lora`, and then those of `--lora-scaled`."""
        return list(_adapter_files(self.lora, self.lora_scaled))

    def control_vectors(self) -> list[tuple[str, float]]:
        """Return each control vector's file and scale."""
        return list(_adapter_files(self.control_vector, self.control_vector_scaled))


@dataclass(frozen=True)
class DraftOptions:
    """The options for speculative decoding: `LLM(draft=...)` and `SamplingParams(draft_tokens=...)`."""

    draft: Annotated[
        str | None,
        _draft(
            "-md",
            "--model-draft",
            "--spec-draft-model",
            "-hfd",
            metavar="MODEL",
            help="Draft tokens with this smaller model or separate head. mtp always drafts with the model's own head, "
            "lookup drafts from the text so far, and none is off.",
            show_default="auto: the model's own MTP head, while it pays",
        ),
    ] = None
    spec_type: Annotated[
        str | None,
        _draft(
            "--spec-type",
            metavar="TYPE",
            help="Choose the draft by llama.cpp's name for it: none, draft-mtp, draft-simple or an ngram type.",
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        _draft(
            "--draft-max",
            "--spec-draft-n-max",
            min=0,
            max=MAX_DRAFT_TOKENS,
            help="Draft at most N tokens per step.",
            show_default="8",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.keywords().get("draft", "auto") is None and self.draft_tokens:
            raise typer.BadParameter("--draft-max needs a draft, which is turned off")

    def keywords(self) -> dict[str, str | None]:
        """Return `draft` for `LLM`, if a flag chooses it."""
        kind, draft = self.spec_type or "", self.draft
        is_file = draft not in (None, "auto", "mtp", "lookup", "none")
        if kind == "draft-simple" and not is_file:
            raise typer.BadParameter("--spec-type draft-simple needs a model, from -md")
        if kind and not (is_file and kind in ("draft-simple", "draft-mtp")):
            named = "lookup" if re.fullmatch(r"ngram-[\w-]+", kind) else {"none": "none", "draft-mtp": "mtp"}.get(kind)
            if not named:
                raise typer.BadParameter(
                    f"--spec-type must be none, draft-mtp, draft-simple or an ngram type, not {kind!r}"
                )
            if draft not in (None, named):
                raise typer.BadParameter(f"--spec-type {kind} contradicts -md {draft}")
            draft = named
        return {"draft": None if draft == "none" else draft} if draft else {}


@dataclass(frozen=True)
class VisionOptions:
    """The options for the vision projector, with which a model reads images."""

    mmproj: Annotated[
        str | None,
        image_option(
            "-mm",
            "--mmproj",
            metavar="FILE",
            help="Load this vision projector at the start. By default the model's own is loaded at the first image.",
        ),
    ] = None
    no_mmproj: Annotated[
        bool, image_option("--no-mmproj", "--no-mmproj-auto", help="Load no vision projector, and refuse images.")
    ] = False
    image_max_tokens: Annotated[
        int | None,
        image_option(min=1, help="Scale an image down to at most N tokens. The default is the projector's limit."),
    ] = None

    def __post_init__(self) -> None:
        if self.no_mmproj and (self.mmproj or self.image_max_tokens):
            raise typer.BadParameter("--no-mmproj cannot be used with --mmproj or --image-max-tokens")

    def keywords(self, *, is_needed: bool = False) -> dict[str, Any]:
        """Return keyword arguments for `LLM`. With `is_needed`, the projector is loaded with the model."""
        if is_needed and self.no_mmproj:
            raise typer.BadParameter("--image needs a vision projector, so leave out --no-mmproj")
        mmproj = self.mmproj or is_needed or (False if self.no_mmproj else None)
        return {"mmproj": mmproj, "image_max_tokens": self.image_max_tokens}


@dataclass(frozen=True)
class OffloadOptions:
    """The options that keep prefixes in host memory and on disk."""

    cache_ram: Annotated[
        int | None,
        _prefixes(
            "-cram",
            "--cache-ram",
            min=-1,
            metavar="MIB",
            help="Keep this many MiB of a model's evicted prefixes in host memory. 0 keeps none, and -1 all that fit.",
            show_default="8192, or a quarter of what is available",
        ),
    ] = None
    prompt_cache: Annotated[
        Path | None, _prefixes(metavar="FOLDER", help="Keep prefixes in this folder, so that they outlive the process.")
    ] = None
    prompt_cache_size: Annotated[
        int | None,
        _prefixes(min=1, metavar="MIB", help="Let the prefixes in that folder take this much.", show_default="16384"),
    ] = None

    def __post_init__(self) -> None:
        open_prompt_cache(EngineConfig(**self.keywords()))  # a server may load its first model much later

    def keywords(self) -> dict[str, Any]:
        """Return keyword arguments for `LLM`."""
        return asdict(self)


@dataclass(frozen=True)
class TemplateOptions:
    """The options that replace the model's chat template."""

    chat_template: Annotated[str | None, chat_option(help="Use this Jinja chat template instead of the model's.")] = (
        None
    )
    chat_template_file: Annotated[Path | None, chat_option(help="Read the chat template from a file.")] = None

    def keywords(self) -> dict[str, Any]:
        """Return keyword arguments for `LLM`."""
        text = text_or_file(self.chat_template, self.chat_template_file, "--chat-template or --chat-template-file")
        return {"chat_template": text}


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of a command into its fields, since Typer knows only flat signatures.

    This also adds the logging options, and applies them before anything else. A rank other than 0 only follows, and so
    touches none of the command's input, files or ports.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in parameters.items() if is_dataclass(one.annotation)}

    def flat(**values: Any) -> None:
        def build(group: Any) -> Any:
            return group(**{field.name: values.pop(field.name) for field in fields(group)})

        build(LogOptions).apply()
        arguments = {name: build(group) for name, group in groups.items()}
        run = next((one for one in arguments.values() if isinstance(one, RunOptions)), None)
        if run and ranks.is_follower(run.split_mode, is_data_parallel=run.is_data_parallel):
            ranks.follow(run.name(), run.keywords())
        else:
            command(**arguments, **values)

    flattened = [
        field
        for name, one in parameters.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [one])
    ]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [one.replace(kind=one.KEYWORD_ONLY) for one in (*flattened, *inspect.signature(LogOptions).parameters.values())]
    )
    return flat


def device_names(option: str) -> list[str]:
    """Return the device names that `--device` lists, which may be llama.cpp's: `CUDA1`, or `none` for the CPU."""
    names = (re.sub(r"^CUDA(?=\d)", "cuda:", name.strip()) for name in option.split(","))
    return ["cpu" if name == "none" else name for name in names]


def model_name(argument: str | None, option: list[str] | None, revision: str | None = None) -> str:
    """Return the one model that the argument or `-m` names, with any revision as a part of its name."""
    if len(names := [name for name in (argument, *(option or ())) if name is not None]) != 1:
        raise typer.BadParameter("give one model, as the first argument or with -m")
    return names[0] if revision is None else at_revision(names[0], revision)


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


def _adapter_files(plain: Files, scaled: Files) -> Iterator[tuple[str, float]]:
    for name in split_lists(plain):
        yield name, 1.0
    for setting in split_lists(scaled):
        name, _, scale = setting.rpartition(":")
        try:
            yield name, float(scale)
        except ValueError:
            raise typer.BadParameter(f"a scaled adapter is FILE:SCALE, as in a.gguf:0.5, not {setting!r}") from None


def split_lists(option: Files) -> Iterator[str]:
    """Yield the files of an option that may be repeated, and that takes a comma-separated list."""
    for text in option or ():
        is_one_file = any(name and Path(name).exists() for name in (text, text.rpartition(":")[0]))  # with a comma
        yield from [text] if is_one_file else text.split(",")
