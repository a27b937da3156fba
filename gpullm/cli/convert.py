"""The `gpullm convert` command, which writes a checkpoint as GGUF, and what `gpullm quantize` shares with it."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpullm.backends import MAX_THREADS
from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.conversion.cached import mmproj_of
from gpullm.conversion.mixes import MIXES, canonical_mix, tower_type
from gpullm.conversion.sources import CHECKPOINT_SUFFIXES, checkpoint_folder, parse_name
from gpullm.errors import Error, ModelError
from gpullm.files import ProjectorFile

logger = logging.getLogger(__name__)

_TYPES = ", ".join(MIXES)

Threads = Annotated[
    int | None,
    Option("-t", "--threads", min=1, max=MAX_THREADS, help="Use N threads. The default is one per usable core."),
]
Pure = Annotated[bool, Option("--pure", help="Quantize every matrix to the main type, instead of mixing types.")]


@options.with_option_groups
def convert(
    model: Annotated[
        str | None, Argument(help="The checkpoint is a safetensors folder, or owner/repo on Hugging Face.")
    ] = None,
    model_option: options.ModelFlag = None,
    revision: options.RevisionFlag = None,
    outfile: Annotated[
        Path | None, Option("-o", "--outfile", help="Write to this file. The default is NAME-TYPE.gguf in this folder.")
    ] = None,
    outtype: Annotated[
        str, Option(help=f"Write this type: {_TYPES}. auto keeps the checkpoint's float type.")
    ] = "auto",
    threads: Threads = None,
    pure: Pure = False,
    mmproj: Annotated[
        bool | None,
        Option("--mmproj/--no-mmproj", help="Write only the vision tower, or only the language model."),
    ] = None,
) -> None:
    """Convert a transformers checkpoint to GGUF.

    A vision tower goes into a second file, whose name is mmproj- and then the model's.
    """
    from gpullm.conversion import convert, recoding
    from gpullm.files.checkpoint import Checkpoint

    source, suffix = parse_name(options.model_name(model, model_option, revision))
    mixes = {canonical_mix(text) for text in (suffix, outtype) if text is not None and text.lower() != "auto"}
    if len(mixes) > 1:
        raise typer.BadParameter(f"the model's name asks for {suffix}, and --outtype for {outtype}")
    if outfile:
        check_output(outfile)  # before the download
    with ProgressDisplay() as progress:
        checkpoint = Checkpoint(checkpoint_folder(source, progress))
    mix = mixes.pop() if mixes else convert.lossless_type(checkpoint)
    name = source.resolve().name if isinstance(source, Path) else source.repository.partition("/")[2]
    path = outfile or Path(f"mmproj-{name}-{tower_type(mix)}.gguf" if mmproj else f"{name}-{mix}.gguf")
    if path.suffix in CHECKPOINT_SUFFIXES and path.exists():
        raise ValueError(f"{path} is a file of a checkpoint, which would be lost; choose another name for the output")
    settings, beside = recoding.Options(threads, pure), mmproj_of(path)
    writes_both = mmproj is None and checkpoint.has_vision_tower
    if writes_both and (obstacle := convert.mmproj_obstacle(checkpoint)):
        logger.warning("writing no mmproj file, so the model will read only text: %s", obstacle)
        writes_both = False
    if writes_both and os.path.lexists(beside) and not _is_conversion_of(beside, checkpoint.name):
        raise ValueError(f"{beside} would be lost; move it, choose another name for the output, or pass --no-mmproj")
    with writing(path) as progress:
        (convert.convert_mmproj if mmproj else convert.convert)(checkpoint, path, mix, settings, progress)
    if writes_both:
        with writing(beside) as progress:
            convert.convert_mmproj(checkpoint, beside, mix, settings, progress)


def _is_conversion_of(path: Path, name: str) -> bool:
    """Return whether a file is an mmproj that gpullm made from a checkpoint of this name."""
    with suppress(Error), closing(ProjectorFile(path)) as file:
        return "gpullm.converter_version" in file.metadata and file.metadata.get("general.name") == name
    return False


def check_output(output: Path) -> None:
    """Refuse an output that is a folder or a device, since the new file replaces whatever has its name."""
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file; give the name of the GGUF file to write")


@contextmanager
def writing(output: Path) -> Iterator[ProgressDisplay]:
    """Show the progress of writing `output`, and then report its size."""
    check_output(output)
    try:
        with ProgressDisplay() as progress:
            yield progress
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror or error}") from None
    logger.info("Wrote %s (%s MiB)", output, f"{output.stat().st_size / 2**20:,.1f}")
