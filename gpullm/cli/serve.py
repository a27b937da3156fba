"""The `gpullm serve` command, which serves models through the APIs of OpenAI, Anthropic, Ollama and llama-server."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from gpullm import store
from gpullm.backends import SharedResources
from gpullm.cli import options, reading
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.cli.serve_flags import ChatOptions, ContextOptions, EmbeddingOptions, ScriptOptions
from gpullm.cli.serve_loading import FirstModel, ModelLoader
from gpullm.cli.tables import parse_size
from gpullm.conversion.sources import local_path
from gpullm.errors import UnsupportedError
from gpullm.files.reader import SHARD_NAME
from gpullm.progress import Progress
from gpullm.sampling import SamplingParams

if TYPE_CHECKING:
    from gpullm.server import Access, ModelPool

logger = logging.getLogger(__name__)

_PACKAGES = "fastapi", "uvicorn", "prometheus_client"
_KEEP_ALIVE_OF_SEVERAL = 300  # seconds, as Ollama has it

_access = partial(Option, rich_help_panel="Access")
_capacity = partial(Option, rich_help_panel="Capacity")

Names = list[str] | None


@dataclass(frozen=True)
class AccessOptions:
    """The options that say where the server listens, and who may use it."""

    host: Annotated[str, _access(help="Listen on this address. Any but loopback needs --api-key or --no-api-key.")] = (
        "127.0.0.1"
    )
    port: Annotated[int, _access(min=0, max=65535, help="Listen on this port. 0 chooses a free one.")] = 8080
    api_key: Annotated[Names, _access(envvar="GPULLM_API_KEY", help="Require this API key. May be repeated.")] = None
    api_key_file: Annotated[Path | None, _access(help="Read more API keys from a file, one per line.")] = None
    no_api_key: Annotated[bool, _access("--no-api-key", help="Serve anyone who can reach --host, without a key.")] = (
        False
    )
    allow_host: Annotated[
        Names, _access(help="Also accept this name in the Host header, or * for any. May be repeated.")
    ] = None
    allow_origin: Annotated[
        Names, _access(help="Allow cross-origin requests from this site. * stands for any text. May be repeated.")
    ] = None
    allow_pull: Annotated[
        bool, _access("--allow-pull", help="Let clients download models from the hub, which are then served.")
    ] = False
    allow_delete: Annotated[
        bool, _access("--allow-delete", help="Let clients delete served models from gpullm's cache.")
    ] = False

    def access(self) -> "Access":
        """Return the rules that these options set."""
        from gpullm.server import Access

        keys = [*(self.api_key or ()), *(_read_keys(self.api_key_file) if self.api_key_file else ())]
        allowed: dict[str, Any] = {"hosts": self.allow_host or (), "origins": self.allow_origin or ()}
        allowed |= {"allows_pull": self.allow_pull, "allows_delete": self.allow_delete}
        return Access(self.host, keys=keys, is_public=self.no_api_key, **allowed)


@dataclass(frozen=True)
class CapacityOptions:
    """The options that bound the server's memory and work."""

    parallel: Annotated[
        int | None,
        _capacity(
            "-np",
            "--parallel",
            min=1,
            help="Run up to N completions of a model at once. -1 is the default.",
            show_default="64",
        ),
    ] = None
    cache_tokens: Annotated[
        int | None, _capacity(min=1, help="Size each model's KV cache for N tokens. The default is 8 contexts.")
    ] = None
    queue: Annotated[int, _capacity(min=0, help="Let N more completions wait. Requests beyond that get HTTP 429.")] = (
        256
    )
    max_memory: Annotated[
        str | None,
        _capacity(
            metavar="[DEVICE=]SIZE,...",
            help="Let all models together set aside this much on each device, as in 20G or cuda:0=20G,cpu=48G.",
            show_default="what is free",
        ),
    ] = None
    keep_alive: Annotated[
        str | None,
        _capacity(
            "--keep-alive",
            "--sleep-idle-seconds",
            metavar="DURATION",
            help="Unload a model that has been idle for this long, as in 90 or 5m. -1 never does.",
            show_default="5m, or -1 for a single model",
        ),
    ] = None
    drain_timeout: Annotated[
        int, _capacity(min=0, help="Give requests N seconds to finish after SIGTERM or Ctrl-C.")
    ] = 30

    def idle_seconds(self, is_single: bool) -> float:
        """Return how long an idle model stays loaded, on a server with one model or with several."""
        from gpullm.server import keep_alive_seconds

        if self.keep_alive is not None:
            return keep_alive_seconds(self.keep_alive)
        return math.inf if is_single else _KEEP_ALIVE_OF_SEVERAL

    def memory_limits(self) -> int | dict[str, int] | None:
        """Return `--max-memory` as `SharedResources` takes it."""
        if self.max_memory is None or "=" not in self.max_memory:
            return None if self.max_memory is None else parse_size(self.max_memory, "--max-memory")
        settings = (setting.rpartition("=") for setting in self.max_memory.split(","))
        return {device.strip(): parse_size(size, "--max-memory") for device, _, size in settings}


@options.with_option_groups
def serve(
    model: options.RunOptions,
    template: options.TemplateOptions,
    chats: ChatOptions,
    generation: GenerationOptions,
    samplers: SamplerOptions,
    adapter_options: options.AdapterOptions,
    speculation: options.DraftOptions,
    offloading: options.OffloadOptions,
    vision: options.VisionOptions,
    contexts: ContextOptions,
    embedding: EmbeddingOptions,
    listening: AccessOptions,
    capacity: CapacityOptions,
    script: ScriptOptions,
    more_models: Annotated[
        Names, Argument(metavar="[MODEL]...", help="Further models are loaded when a request names them.")
    ] = None,
    alias: Annotated[
        Names,
        Option(
            "-a",
            "--alias",
            metavar="NAME,...[=MODEL]",
            help="Serve the first model, or MODEL, under these names. May be repeated.",
        ),
    ] = None,
    lora_init_without_apply: Annotated[
        bool, Option("--lora-init-without-apply", help="Start each LoRA at a scale of 0, for requests to choose.")
    ] = False,
) -> None:
    """Serve models over HTTP.

    It has the APIs of OpenAI, Anthropic, Ollama and llama-server.
    With no model, it serves all that `gpullm list` shows. The flags for generation, sampling and structured output are
    the defaults for what a request leaves unset. Those for a template, adapters, a draft, a projector, a revision,
    metadata and RoPE are for the first model alone.
    """
    if missing := [package for package in _PACKAGES if not find_spec(package)]:
        raise UnsupportedError(f"serving needs {', '.join(missing)}: pip install 'gpullm[server]'")
    from gpullm import server

    access = listening.access()
    given = _given_models(model, more_models or (), script.hf_file)
    names, is_single = _names(given, alias or ()), len(given) == 1
    first = FirstModel(
        names=names[0] if names else None,
        keywords=template.keywords() | speculation.keywords() | {"mmproj": vision.keywords()["mmproj"]},
        overrides=model.overrides(),
        adapters=adapter_options,
        lora_scales=[0.0 if lora_init_without_apply else scale for _, scale in adapter_options.loras()],
        draft_tokens=speculation.draft_tokens,
    )
    if not given and (first.has_settings or first.draft_tokens or model.revision):
        raise BadParameter("a template, adapter, draft, projector, revision or override needs a model to be named")
    if model.split_mode and (not is_single or capacity.keep_alive or capacity.max_memory):
        raise BadParameter("--split-mode serves one model until it ends, so it takes no --keep-alive or --max-memory")
    if lora_init_without_apply and not first.lora_scales:
        raise BadParameter("--lora-init-without-apply needs a --lora")

    context, cache_tokens = contexts.sizes(model.context, capacity.parallel, capacity.cache_tokens)
    keywords = {"context_length": context or None, "cache_tokens": cache_tokens, "max_sequences": capacity.parallel}
    keywords |= offloading.keywords() | script.keywords(model) | replace(vision, mmproj=None).keywords()
    params = SamplingParams(**generation.keywords(), **samplers.keywords(), **contexts.sampling())
    # Any model may have a head to draft with, so turning drafts off is for all of them.
    if speculation.keywords() == {"draft": None}:
        keywords["draft"] = None
    if speculation.draft_tokens == 0:
        params = replace(params, draft_tokens=0)
    defaults = server.Defaults(params=params, shows_slots=script.slots, **chats.defaults(), **embedding.defaults())
    # llama-server's users give one -c for all slots together, and one that is too long for an encoder.
    is_bounded = not is_single or (capacity.parallel or 1) > 1 or embedding.embedding or embedding.wants_reranker
    script.apply()
    loader = ModelLoader(model, keywords, defaults, first, is_bounded, embedding if is_single else None)
    pool = server.ModelPool(
        loader.load,
        keep_alive=capacity.idle_seconds(is_single),
        queue=capacity.queue,
        discover=None if given else store.local_models,
        context_length=context,
        projector=loader.projector,
    )
    if not model.split_mode:
        loader.resources = SharedResources(max_memory=capacity.memory_limits(), reclaim=pool.reclaim)
    with server.listen(access, listening.port) as listener, ProgressDisplay() as progress, closing(pool):
        what = _add_models(pool, given, names, model, progress)
        address = f"[{access.host}]" if ":" in access.host else access.host
        logger.info("Serving %s at http://%s:%d", what, address, listener.getsockname()[1])
        server.web_server(pool, access, drain_seconds=capacity.drain_timeout).run([listener])


def _given_models(model: options.RunOptions, more: Sequence[str], hf_file: str | None) -> list[str]:
    """Return the models that the arguments and `-m` name."""
    given = [name for name in (model.model, *more, *(model.model_option or ())) if name is not None]
    if hf_file:
        if not given or local_path(given[0]):
            raise BadParameter("--hf-file needs a repository, from -hf")
        given[0] = f"{given[0].partition(':')[0]}:{hf_file}"
    return given


def _add_models(
    pool: "ModelPool", given: Sequence[str], names: Sequence[list[str]], model: options.RunOptions, progress: Progress
) -> str:
    """Download the models, load the first and check the others. Return what is served, in words."""
    files = [store.resolve(name, progress, None if at else model.revision) for at, name in enumerate(given)]
    served = [pool.add(*each, is_pinned=bool(model.split_mode)) for each in zip(files, names, strict=True)]
    for later in served[1:]:
        later.check()
    if served:
        pool.preload(served[0], progress)
    return ", ".join(one.name for one in served) or "the models on this machine"


def _read_keys(file: Path) -> list[str]:
    if not (keys := reading.read_text(file).split()):
        raise ValueError(f"{file} holds no API key")
    return keys


def _names(models: Sequence[str], aliases: Sequence[str]) -> list[list[str]]:
    """Return the names that each model is served under: its aliases, or else its public name."""
    public = list(map(_public_name, models))
    names: list[list[str]] = [[] for _ in models]
    for alias in aliases:
        name, _, target = alias.partition("=")
        at = next((at for at, known in enumerate(zip(models, public, strict=True)) if target in known), None)
        if not name or not models or (at is None and target and len(models) > 1):
            raise BadParameter(f"--alias takes NAME or NAME=MODEL for a model that is named too, not {alias!r}")
        names[at or 0] += filter(None, map(str.strip, (alias if at is None else name).split(",")))
    return [own or [name] for own, name in zip(names, public, strict=True)]


def _public_name(model: str) -> str:
    """Return the name that clients see: a hub name as given, or only the last part of a path."""
    if not (local := local_path(model)):
        return model
    source, quantization = local
    name = source.resolve().name if source.is_dir() else source.name
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(name)) else name.removesuffix(".gguf")
    return f"{stem}:{quantization}" if quantization else stem
