"""Quantization of a GGUF model to another mix of types, with the same metadata."""

from functools import partial
from pathlib import Path

import numpy as np

from gpullm import quant
from gpullm.conversion.mixes import tower_type
from gpullm.conversion.recoding import Options, SourceTensor, write_mix
from gpullm.errors import UnsupportedError
from gpullm.files import GgufFile
from gpullm.progress import Progress

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


def quantize(model: Path, output: Path, mix: str, options: Options, progress: Progress) -> None:
    """Write a GGUF model in another mix. `model` may be any shard of a split one, and the output is one file."""
    file = GgufFile(model)
    if output.exists() and any(map(output.samefile, file.paths)):
        raise ValueError(f"{output} is the input, which would be lost; choose another name for the output")
    if file.metadata.get("general.architecture") == "clip" and mix != tower_type(mix):
        raise UnsupportedError(f"{model} is an mmproj file, which can be Q8_0, F16, BF16 or F32, but not {mix}")
    entries = {key: value for key, value in file.entries().items() if key not in _SPLIT_KEYS}
    sources = {
        name: SourceTensor(entry.dtype, entry.shape, partial(_read_rows, file, name))
        for name, entry in file.tensors.items()
    }
    write_mix(output, mix, file.metadata, entries, sources, options, partial(progress, f"Quantizing to {mix}"))


def _read_rows(file: GgufFile, name: str, start: int, stop: int) -> np.ndarray:
    entry = file.tensors[name]
    row_bytes = quant.storage_bytes(entry.dtype, entry.shape[-1:])
    with file.reading(name, start * row_bytes, stop * row_bytes) as data:
        return data.reshape(-1, row_bytes).copy()
