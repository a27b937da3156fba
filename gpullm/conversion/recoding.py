"""The streaming writer behind conversion and quantization: reads, checks and encodes tensors in chunks of rows."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from gpullm import quant
from gpullm.backends.cores import usable_cores
from gpullm.backends.cpu.encoding import HostEncoder
from gpullm.conversion.mixes import TypeChoice, choose_types, file_type
from gpullm.conversion.rounding import Rounder
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata, writer
from gpullm.quant.encoder import has_finite_scales
from gpullm.quant.encodings import ENCODINGS
from gpullm.quant.feedback import Importance

logger = logging.getLogger(__name__)

_INTEGER_TYPES = ("I8", "I16", "I32", "I64")  # tables of indexes, whatever their names


class SourceTensor(NamedTuple):
    """A tensor to be written, with a reader for its rows."""

    dtype: str
    shape: tuple[int, ...]
    read_rows: Callable[[int, int], np.ndarray]  # from a start to a stop, as uint8 [rows, bytes]
    is_final: bool = False  # keeps its type in any mix


class Options(NamedTuple):
    """The options of `gpullm convert` and `gpullm quantize`."""

    threads: int | None = None
    pure: bool = False
    allow_requantize: bool = False
    tensor_types: Sequence[tuple[str, str]] = ()  # regular expressions for names, with their types


def checked_types(
    mix: str, metadata: Metadata, sources: Mapping[str, SourceTensor], options: Options, *, is_calibrated: bool
) -> dict[str, TypeChoice]:
    """Return the type of each tensor that a mix applies to, after checking that it may be given that type."""
    shapes = {name: x.shape for name, x in sources.items() if not x.is_final and x.dtype not in _INTEGER_TYPES}
    choices = choose_types(
        mix, shapes, metadata, pure=options.pure, is_calibrated=is_calibrated, tensor_types=options.tensor_types
    )
    for name, choice in choices.items():
        _check_change(name, sources[name].dtype, choice.dtype, options)
    return choices


def write_mix(
    path: Path,
    mix: str,
    metadata: Metadata,
    entries: writer.Entries,
    sources: Mapping[str, SourceTensor],
    options: Options,
    report: Callable[[int, int], object],
    importance: Importance | None = None,
) -> None:
    """Write a GGUF file with the types of a mix.

    `entries` are `metadata` as it is to be stored. `report` takes the number of values done and the total.
    """
    choices = checked_types(mix, metadata, sources, options, is_calibrated=importance is not None)
    done, total = 0, sum(math.prod(source.shape) for source in sources.values())

    def chunks(name: str, source: SourceTensor, dtype: str) -> Iterator[np.ndarray]:
        nonlocal done
        rounder = Rounder(encoder, name, source.shape, dtype, importance)
        for start, stop in rounder.runs():
            report(done, total)
            data = source.read_rows(start, stop)
            yield _recoded(name, data, source.dtype, dtype, partial(rounder.encode, start=start), encoder)
            done += len(data) * source.shape[-1]

    types = {name: choices[name].dtype if name in choices else source.dtype for name, source in sources.items()}
    streams = [
        writer.TensorStream(name, types[name], source.shape, chunks(name, source, types[name]))
        for name, source in sources.items()
    ]
    with closing(HostEncoder(options.threads or usable_cores())) as encoder:
        writer.write(path, with_file_type(entries, mix), streams, alignment_of(metadata))
    report(total, total)
    _warn_of_fallbacks(list(choices.values()))


def with_file_type(entries: writer.Entries, mix: str) -> writer.Entries:
    """Return the metadata with the keys that say how a file is quantized."""
    return {
        **entries,
        "general.file_type": writer.uint32(file_type(mix)),
        "general.quantization_version": writer.uint32(gguf.GGML_QUANT_VERSION),
    }


def alignment_of(metadata: Metadata) -> int:
    """Return the alignment of a file's tensors."""
    return metadata.integer("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)


def _check_change(name: str, old: str, new: str, options: Options) -> None:
    if old == new or old in quant.FLOAT_TYPES:
        return
    if old not in quant.FORMATS:
        raise UnsupportedError(f"the tensor {name!r} is {old}, which gpullm cannot read")
    if not options.allow_requantize:
        raise ModelError(
            f"the tensor {name!r} is already {old}, and requantizing it compounds the error; "
            "start from an F16 or BF16 file, or pass --allow-requantize"
        )


def _recoded(
    name: str, data: np.ndarray, old: str, new: str, encode: Callable[[np.ndarray], np.ndarray], encoder: HostEncoder
) -> np.ndarray:
    if old == new:
        if not _is_finite(data, old):
            raise ModelError(f"the tensor {name!r} has a weight that is NaN or infinite")
        return data
    values = encoder.decode(data, old)
    encoded = encode(values)
    if not _is_finite(encoded, new):  # as any non-finite weight also causes
        if not np.isfinite(values).all():
            raise ModelError(f"the tensor {name!r} has a weight that is NaN or infinite")
        raise ModelError(f"the tensor {name!r} has a weight of {np.abs(values).max():.3g}, too large for {new}")
    return encoded


def _is_finite(data: np.ndarray, dtype: str) -> bool:
    if dtype in ENCODINGS:
        return has_finite_scales(data, dtype)
    if dtype in ("F16", "BF16"):  # as integers, which NumPy is much quicker with
        return bool((data.view(np.uint16) & 0x7FFF).max() < (0x7C00 if dtype == "F16" else 0x7F80))
    return dtype not in quant.FORMATS or bool(np.isfinite(quant.decode(data, dtype)).all())


def _warn_of_fallbacks(choices: Sequence[TypeChoice]) -> None:
    if fallbacks := Counter(choice for choice in choices if choice.dtype != choice.wanted):
        logger.warning(
            "%d of %d matrices have a row length that is not a multiple of the block size, "
            "so they use a fallback type: %s",
            fallbacks.total(),
            len(choices),
            ", ".join(f"{count} {dtype} for {wanted}" for (dtype, wanted), count in fallbacks.most_common()),
        )
