"""`gpullm serve`: one model behind the HTTP APIs of OpenAI, Ollama and llama-server."""

import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from gpullm.cli import options, reading
from gpullm.cli.additions import Adapting, Drafting, Templating
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.conversion.sources import parse_name
from gpullm.errors import UnsupportedError
from gpullm.files.reader import SHARD_NAME
from gpullm.sampling import SamplingParams

logger = logging.getLogger(__name__)

_PACKAGES = "fastapi", "uvicorn", "prometheus_client"

_access = partial(Option, rich_help_panel="Access")
_load = partial(Option, rich_help_panel="Load")

Names = list[str] | None


@options.with_shared
def serve(
    running: options.Running,
    templating: Templating,
    generation: GenerationOptions,
    samplers: SamplerOptions,
    adapting: Adapting,
    drafting: Drafting,
    host: Annotated[str, Option(help="Any but a loopback address needs --api-key or --no-api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 for any that is free.")] = 8080,
    alias: Annotated[Names, Option("-a", "--alias", help="The model's name in requests. Repeatable.")] = None,
    api_key: Annotated[Names, _access(envvar="GPULLM_API_KEY", help="Requests must bring it. Repeatable.")] = None,
    api_key_file: Annotated[Path | None, _access(help="Further keys, one on each line.")] = None,
    no_api_key: Annotated[bool, _access("--no-api-key", help="Let in anyone who can reach --host.")] = False,
    allow_host: Annotated[Names, _access(help="A further name for this machine, or *. Repeatable.")] = None,
    allow_origin: Annotated[Names, _access(help="A site whose pages may call the server, or *. Repeatable.")] = None,
    parallel: Annotated[
        int | None, _load("-np", "--parallel", min=1, help="Completions that run at once. By default 64, if they fit.")
    ] = None,
    cache_tokens: Annotated[int | None, _load(min=1, help="The cache that they share. By default 8 contexts.")] = None,
    queue: Annotated[int, _load(min=0, help="Further completions that may wait. More get a 429.")] = 256,
    drain_timeout: Annotated[int, _load(min=0, help="Seconds for requests to finish, after SIGTERM or Ctrl-C.")] = 30,
) -> None:
    """Serve a model to clients of OpenAI, Ollama and llama-server.

    The flags for sampling and structured output give what a request leaves unset.
    """
    if missing := [package for package in _PACKAGES if not find_spec(package)]:
        raise UnsupportedError(f"serving needs {', '.join(missing)}: pip install 'gpullm[server]'")
    from gpullm import server

    keys = [*(api_key or ()), *(_keys_in(api_key_file) if api_key_file else ())]
    access = server.Access(host, keys=keys, is_public=no_api_key, hosts=allow_host or (), origins=allow_origin or ())
    name = running.name()
    names = alias or [_public_name(name)]
    defaults = SamplingParams(**generation.keywords(), **samplers.keywords(), draft_tokens=drafting.draft_tokens)
    keywords = templating.keywords() | {
        "draft": drafting.draft,
        "max_sequences": parallel,
        "cache_tokens": cache_tokens,
    }
    with (
        server.listen(access, port) as listener,
        ProgressDisplay() as progress,
        running.load(progress, name, **keywords) as llm,
    ):
        service = server.Service(llm, names, replace(defaults, adapters=adapting.load(llm)))
        web_server = server.web_server(service, access, queue=queue, drain_seconds=drain_timeout)
        address = f"[{host}]" if ":" in host else host
        logger.info("Serving %s at http://%s:%d", service.name, address, listener.getsockname()[1])
        web_server.run([listener])


def _keys_in(file: Path) -> list[str]:
    if not (keys := reading.read_text(file).split()):
        raise ValueError(f"{file} holds no API key")
    return keys


def _public_name(model: str) -> str:
    """A name on the hub as it was given. Of a path, only the last part: the rest is no client's business."""
    place, quantization = parse_name(model)
    if isinstance(place, str):
        return model
    name = place.resolve().name if place.is_dir() else place.name
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(name)) else name.removesuffix(".gguf")
    return f"{stem}:{quantization}" if quantization else stem
