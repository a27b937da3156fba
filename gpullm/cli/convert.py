"""The commands that write a GGUF file: `gpullm convert` from a checkpoint, and `gpullm quantize` from another one."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpullm import store
from gpullm.backends import MAX_THREADS
from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.conversion.cached import mmproj_of
from gpullm.conversion.mixes import MIXES, canonical_mix, tower_type
from gpullm.conversion.sources import CHECKPOINT_SUFFIXES, checkpoint_folder, local_path, parse_name
from gpullm.errors import Error, ModelError
from gpullm.files import ProjectorFile
from gpullm.files.reader import SHARD_NAME
from gpullm.storage import user_path

logger = logging.getLogger(__name__)

_TYPES = ", ".join(MIXES)
_DEFAULT_TYPE = "Q4_K_M"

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
        _check_output(outfile)  # before the download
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
    with _writing(path) as progress:
        (convert.convert_mmproj if mmproj else convert.convert)(checkpoint, path, mix, settings, progress)
    if writes_both:
        with _writing(beside) as progress:
            convert.convert_mmproj(checkpoint, beside, mix, settings, progress)


@options.with_option_groups
def quantize(
    model: Annotated[
        str | None, Argument(help="The model is a GGUF file, any shard of a split one, or the name of one.")
    ] = None,
    output: Annotated[
        str | None, Argument(help="Write to this file. The default is NAME-TYPE.gguf beside the model.")
    ] = None,
    mix: Annotated[
        str | None, Argument(metavar="type", help=f"Quantize to this type: {_TYPES}. The default is {_DEFAULT_TYPE}.")
    ] = None,
    model_option: options.ModelFlag = None,
    revision: options.RevisionFlag = None,
    threads: Threads = None,
    allow_requantize: Annotated[
        bool, Option("--allow-requantize", help="Accept weights that are quantized already, at a cost in quality.")
    ] = False,
    pure: Pure = False,
) -> None:
    """Quantize a GGUF model.

    The output file may be left out, as in `gpullm quantize model.gguf Q8_0`.
    """
    from gpullm.conversion import quantize, recoding

    if model_option is not None and mix is None:  # the arguments then start with the output
        model, output, mix = None, model, output
    name = options.model_name(model, model_option, revision)
    if output is not None and mix is None and re.fullmatch(r"\w+", output):
        output, mix = None, output
    mix = canonical_mix(_DEFAULT_TYPE if mix is None else mix)
    if (local := local_path(name)) and local[0].is_dir():
        raise ModelError(f"{local[0]} is a folder; `gpullm convert --outtype {mix}` takes a checkpoint")
    with ProgressDisplay() as progress:
        source = store.resolve(name, progress)
    if source.preset:
        logger.warning("the output has only the weights of %s, and not its system prompt, parameters or adapters", name)
    path = _default_output(source, mix) if output is None else Path(output)
    with _writing(path) as progress:
        quantize.quantize(source.path, path, mix, recoding.Options(threads, pure, allow_requantize), progress)


def _default_output(source: store.LocalModel, mix: str) -> Path:
    """Return a path beside a file that was given by its path, and otherwise one in the working directory."""
    model = source.path
    if user_path(source.name) != model:
        model = Path(re.sub(r"[^\w.-]+", "-", Path(source.name).name))
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(model.name)) else model.name.removesuffix(".gguf")
    name = re.sub(rf"[-.]({'|'.join(MIXES)})$", "", stem, flags=re.IGNORECASE)
    return model.parent / f"{name}-{mix}.gguf"


def _is_conversion_of(path: Path, name: str) -> bool:
    """Return whether a file is an mmproj that gpullm made from a checkpoint of this name."""
    with suppress(Error), closing(ProjectorFile(path)) as file:
        return "gpullm.converter_version" in file.metadata and file.metadata.get("general.name") == name
    return False


def _check_output(output: Path) -> None:
    """Refuse an output that is a folder or a device, since the new file replaces whatever has its name."""
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file; give the name of the GGUF file to write")


@contextmanager
def _writing(output: Path) -> Iterator[ProgressDisplay]:
    """Show the progress of writing `output`, and then report its size."""
    _check_output(output)
    try:
        with ProgressDisplay() as progress:
            yield progress
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror or error}") from None
    logger.info("Wrote %s (%s MiB)", output, f"{output.stat().st_size / 2**20:,.1f}")
