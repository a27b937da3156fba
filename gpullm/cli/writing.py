"""What the commands that write a model share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from gpullm.backends import MAX_THREADS
from gpullm.cli.progress import ProgressDisplay
from gpullm.conversion.mixes import MIXES
from gpullm.errors import ModelError

logger = logging.getLogger(__name__)

TYPES = ", ".join(MIXES)

Threads = Annotated[int | None, Option("-t", "--threads", min=1, max=MAX_THREADS, help="By default, the usable cores.")]
Pure = Annotated[bool, Option("--pure", help="Give every matrix the mix's main type.")]


def check_output(output: Path) -> None:
    """The new file takes the place of whatever has its name, which must not befall a folder or a device."""
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file; give the name of the GGUF file to write")


@contextmanager
def writing(output: Path) -> Iterator[ProgressDisplay]:
    """Shows the progress, and then what was written."""
    check_output(output)
    try:
        with ProgressDisplay() as progress:
            yield progress
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror or error}") from None
    logger.info("Wrote %s (%s MiB)", output, f"{output.stat().st_size / 2**20:,.1f}")
