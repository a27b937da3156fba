"""The `gpullm list`, `pull` and `rm` commands, for the models on this machine."""

import json
import logging
import time
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from gpullm import store
from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.tables import format_size, print_table
from gpullm.conversion import hub_models
from gpullm.errors import ModelError
from gpullm.storage import cache_root

logger = logging.getLogger(__name__)


@options.with_option_groups
def list_models(
    output: Annotated[Literal["text", "json"], Option("-o", "--output", help="Print a table, or JSON.")] = "text",
) -> None:
    """List the models on this machine.

    These are the models that gpullm has downloaded or converted, and those that Ollama has. Each loads by its name,
    without the network.
    """
    models = store.local_models()
    if output == "json":
        keys = "name", "path", "size", "modified", "owner"
        print(json.dumps([{key: getattr(model, key) for key in keys} for model in models], indent=2, default=str))
        return
    rows = [
        (one.name, format_size(one.size), time.strftime("%Y-%m-%d %H:%M", time.localtime(one.modified)), one.owner)
        for one in models
    ]
    print_table(("Name", "Size", "Modified", "Owner"), rows)
    if unused := hub_models.unused_bytes():
        logger.info("No model uses another %s of downloads, which `gpullm rm --unused` deletes.", format_size(unused))


@options.with_option_groups
def pull(
    models: Annotated[
        list[str], Argument(help="Each model is owner/repo, owner/repo:QUANT or owner/repo:FILE.gguf on Hugging Face.")
    ],
    revision: options.RevisionFlag = None,
) -> None:
    """Download models from Hugging Face, or bring them up to date.

    An interrupted download resumes, and unchanged files are not fetched again. Safetensors are converted, and a
    vision model's projector comes too. The name under which each model is listed goes to standard output.
    """
    for name in models:
        with ProgressDisplay() as progress:
            print(store.pull(name, progress, revision).name, flush=True)


@options.with_option_groups
def rm(
    models: Annotated[list[str] | None, Argument(help="Each model is a name that `gpullm list` shows.")] = None,
    unused: Annotated[
        bool, Option("--unused", help="Delete unfinished downloads, and checkpoints that no listed model needs.")
    ] = False,
) -> None:
    """Delete models that gpullm has downloaded or converted.

    Nothing outside gpullm's cache is touched: not Ollama's store, Hugging Face's shared cache, or your own files.
    """
    if not models and not unused:
        raise typer.BadParameter("give a model's name, or --unused")
    has_failed = False
    for name in dict.fromkeys(models or ()):
        try:
            _remove(name)
        except ModelError as error:  # the others are still removed, as with rm
            logger.error("%s", error)
            has_failed = True
    if unused:
        print(f"Removed unused downloads, which freed {format_size(hub_models.remove_unused())}")
    if has_failed:
        raise typer.Exit(1)


def _remove(name: str) -> None:
    files = {model.name: model.path.resolve() for model in store.local_models() if model.owner == "gpullm"}
    print(f"Removed {name}, which freed {format_size(store.remove(name))}", flush=True)
    listed = {model.name for model in store.local_models()}
    for file in (file for gone, file in files.items() if gone not in listed and file.exists()):
        if not file.is_relative_to(cache_root().resolve()):
            logger.info("Its file stays in Hugging Face's shared cache, which `hf cache rm` clears: %s", file)
        elif others := [other for other in sorted(listed) if files.get(other) == file]:
            logger.info("Its file stays for %s.", " and ".join(others))
