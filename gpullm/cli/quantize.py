"""`gpullm quantize`: write a GGUF model in another mix of types."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpullm.cli import options
from gpullm.cli.writing import TYPES, Pure, Threads, writing
from gpullm.conversion.mixes import MIXES, mix_named
from gpullm.files.reader import SHARD_NAME

_DEFAULT_TYPE = "Q4_K_M"


@options.with_shared
def quantize(
    model: Annotated[str | None, Argument(help="A GGUF file, or any shard of a split one.")] = None,
    output: Annotated[str | None, Argument(help="By default NAME-TYPE.gguf, beside the model.")] = None,
    mix: Annotated[str | None, Argument(metavar="type", help=f"{TYPES}. By default {_DEFAULT_TYPE}.")] = None,
    model_option: options.ModelOption = None,
    threads: Threads = None,
    allow_requantize: Annotated[
        bool, Option("--allow-requantize", help="Accept weights that are quantized already, at a cost in quality.")
    ] = False,
    pure: Pure = False,
) -> None:
    """Quantize a GGUF model. The type may directly follow the model."""
    from gpullm.conversion import quantize, recoding

    if model_option is not None and mix is None:  # the arguments then start with the output
        model, output, mix = None, model, output
    source = Path(options.one_model(model, model_option))
    if output is not None and mix is None and re.fullmatch(r"\w+", output):
        output, mix = None, output
    mix = mix_named(_DEFAULT_TYPE if mix is None else mix)
    path = _beside(source, mix) if output is None else Path(output)
    with writing(path) as progress:
        quantize.quantize(source, path, mix, recoding.Options(threads, pure, allow_requantize), progress)


def _beside(model: Path, mix: str) -> Path:
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(model.name)) else model.name.removesuffix(".gguf")
    name = re.sub(rf"[-.]({'|'.join(MIXES)})$", "", stem, flags=re.IGNORECASE)
    return model.parent / f"{name}-{mix}.gguf"
