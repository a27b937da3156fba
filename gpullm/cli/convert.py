"""`gpullm convert`: write a transformers checkpoint as GGUF."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.writing import TYPES, Pure, Threads, check_output, writing
from gpullm.conversion.mixes import mix_named
from gpullm.conversion.sources import CHECKPOINT_SUFFIXES, checkpoint_folder, parse_name


@options.with_shared
def convert(
    model: Annotated[str | None, Argument(help="A folder of safetensors, or owner/repo.")] = None,
    model_option: options.ModelOption = None,
    outfile: Annotated[Path | None, Option("-o", "--outfile", help="By default NAME-TYPE.gguf, here.")] = None,
    outtype: Annotated[str, Option(help=f"{TYPES}, or auto for the checkpoint's own floats.")] = "auto",
    threads: Threads = None,
    pure: Pure = False,
) -> None:
    """Convert a transformers checkpoint to GGUF."""
    from gpullm.conversion import convert, recoding
    from gpullm.files.checkpoint import Checkpoint

    place, suffix = parse_name(options.one_model(model, model_option))
    mixes = {mix_named(text) for text in (suffix, outtype) if text is not None and text.lower() != "auto"}
    if len(mixes) > 1:
        raise typer.BadParameter(f"the model's name asks for {suffix}, and --outtype for {outtype}")
    if outfile:
        check_output(outfile)  # before the download
    with ProgressDisplay() as progress:
        checkpoint = Checkpoint(checkpoint_folder(place, progress))
    mix = mixes.pop() if mixes else convert.lossless_type(checkpoint)
    name = place.resolve().name if isinstance(place, Path) else place.partition("/")[2]
    path = outfile or Path(f"{name}-{mix}.gguf")
    if path.suffix in CHECKPOINT_SUFFIXES and path.exists():
        raise ValueError(f"{path} is a file of a checkpoint, which would be lost; choose another name for the output")
    with writing(path) as progress:
        convert.convert(checkpoint, path, mix, recoding.Options(threads, pure), progress)
