"""Plain-text tables for standard output, and sizes as people read and type them."""

import re
from collections.abc import Iterable, Sequence

from typer import BadParameter


def parse_size(text: str, flag: str) -> int:
    """Return the bytes in a size such as `20G` or `1.5GiB`. Its units are powers of 1,024."""
    if not (size := re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]*)?) ?([KMGT])(?:I?B)?\s*", text.upper())):
        raise BadParameter(f"{flag} takes sizes with a unit, such as 512M or 20G, not {text!r}")
    return int(float(size[1]) * 1024 ** (1 + "KMGT".index(size[2])))


def format_size(size: int) -> str:
    """Return a number of bytes in KiB, MiB or GiB."""
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{size / unit:.1f} {name}"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in aligned columns."""
    lines = [headers, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip(), flush=True)
