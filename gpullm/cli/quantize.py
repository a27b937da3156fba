"""The `gpullm quantize` command."""

import logging
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from gpullm import quant, store
from gpullm.cli import options, reading
from gpullm.cli.convert import Pure, Threads, check_output, writing
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.tables import parse_size
from gpullm.conversion.mixes import CALIBRATED_MIXES, MIXES, canonical_mix
from gpullm.files.reader import SHARD_NAME
from gpullm.quant.feedback import CALIBRATED_ENCODINGS
from gpullm.quant.grids import GRID_ENCODINGS
from gpullm.storage import user_path

logger = logging.getLogger(__name__)

_DEFAULT_TYPE = "Q4_K_M"
_TYPES = f"{', '.join(MIXES)}; with calibration also {', '.join(x for x in CALIBRATED_MIXES if x not in MIXES)}"


@options.with_option_groups
def quantize(
    model: Annotated[
        str | None,
        Argument(help="The model is a GGUF file, any shard of a split one, a checkpoint's folder, or a model's name."),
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
    calibrate: Annotated[
        Path | None,
        Option(metavar="TEXT_FILE", help="Run the model on this text, and round so that its outputs change least."),
    ] = None,
    chunks: Annotated[
        int | None, Option(min=1, metavar="N", help="Calibrate on only the first N chunks of 512 tokens.")
    ] = None,
    imatrix: Annotated[
        Path | None,
        Option(metavar="FILE", help="Read this importance matrix of llama.cpp's. With --calibrate, write it instead."),
    ] = None,
    tensor_type: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN=TYPE",
            help="Give this type to the matrices whose names match a regular expression. The first match counts.",
        ),
    ] = None,
    target_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Choose each matrix's type by its measured error, for a file such as 4.5G."),
    ] = None,
    device: Annotated[
        str | None,
        Option("-dev", "--device", metavar="NAME,...", help="Run the model on auto, cpu, cuda or cuda:N, or a list."),
    ] = None,
) -> None:
    """Quantize a model.

    The output file may be left out, as in `gpullm quantize model.gguf Q8_0`.
    """
    from gpullm import calibration
    from gpullm.conversion.recoding import Options

    if model_option is not None and mix is None:  # the arguments then start with the output
        model, output, mix = None, model, output
    name, is_calibrated = options.model_name(model, model_option, revision), bool(calibrate or imatrix)
    if output is not None and mix is None and re.fullmatch(r"\w+", output):
        output, mix = None, output
    if target_size is not None and (mix is not None or pure):
        raise BadParameter("--target-size chooses the types itself, so leave out the type and --pure")
    if chunks and not calibrate:
        raise BadParameter("--chunks needs --calibrate")
    if device is not None and not calibrate and target_size is None:
        raise BadParameter("--device needs --calibrate or --target-size, since nothing else runs the model")
    mix = canonical_mix(_DEFAULT_TYPE if mix is None else mix, is_calibrated=is_calibrated)
    target = mix if target_size is None else parse_size(target_size, "--target-size")
    settings = Options(threads, pure, allow_requantize, [_tensor_type(x, is_calibrated) for x in tensor_type or ()])
    text, dataset = (reading.read_text(calibrate), calibrate.name) if calibrate else (None, "")
    measuring = calibration.Calibration(text, dataset, chunks, imatrix, options.device_names(device or "auto"))

    with ProgressDisplay() as progress:
        source = store.resolve_unquantized(name, progress)
    if source.preset:
        logger.warning("the output has only the weights of %s, and not its system prompt, parameters or adapters", name)
    label = mix if target_size is None else "".join(target_size.upper().split())
    check_output(path := _default_output(name, source, label) if output is None else Path(output))
    for given in filter(None, (calibrate, imatrix)):
        if path.exists() and given.exists() and path.samefile(given):
            raise ValueError(f"{path} is an input, which would be lost; choose another name for the output")
    with writing(path) as progress:
        calibration.quantize(source.path, path, target, settings, measuring, progress)


def _tensor_type(text: str, is_calibrated: bool) -> tuple[str, str]:
    pattern, _, dtype = text.rpartition("=")
    dtype, types = dtype.upper(), (*quant.FLOAT_TYPES, *CALIBRATED_ENCODINGS)
    if not pattern or dtype not in types:
        raise BadParameter(f"--tensor-type takes PATTERN=TYPE, not {text!r}; the types are {', '.join(types)}")
    if dtype in GRID_ENCODINGS and not is_calibrated:
        raise BadParameter(f"cannot write the type {dtype} without --calibrate or --imatrix")
    try:
        re.compile(pattern)
    except re.error as error:
        raise BadParameter(f"--tensor-type's {pattern!r} is not a regular expression: {error}") from None
    return pattern, dtype


def _default_output(name: str, source: store.LocalModel, label: str) -> Path:
    """Return a path beside a file that was given by its path, and otherwise one in the working directory."""
    model = source.path
    if user_path(source.name) != model:
        given = user_path(name).resolve().name if user_path(name).is_dir() else Path(source.name).name
        model = Path(re.sub(r"[^\w.-]+", "-", given))
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(model.name)) else model.name.removesuffix(".gguf")
    stem = re.sub(rf"[-.]({'|'.join(CALIBRATED_MIXES)}|FP16)$", "", stem, flags=re.IGNORECASE)
    return model.parent / f"{stem}-{label}.gguf"
