"""Quantization of a GGUF model to another mix of types, with the same metadata."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from gpullm import quant
from gpullm.conversion.mixes import tower_type
from gpullm.conversion.recoding import Options, SourceTensor, alignment_of, with_file_type, write_mix
from gpullm.errors import UnsupportedError
from gpullm.files import GgufFile, writer
from gpullm.progress import Progress
from gpullm.quant.feedback import Importance

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_CALIBRATION_KEYS = "quantize.imatrix."


class Source:
    """A GGUF model that is about to be quantized into `output`."""

    def __init__(self, model: Path, output: Path, mix: str | None) -> None:
        self.file, self._output = GgufFile(model), output
        if output.exists() and any(map(output.samefile, self.file.paths)):
            raise ValueError(f"{output} is the input, which would be lost; choose another name for the output")
        if self.file.metadata.get("general.architecture") == "clip" and (not mix or mix != tower_type(mix)):
            raise UnsupportedError(
                f"{model} is an mmproj file, which can be Q8_0, F16, BF16 or F32, but not {mix or 'a mix of them'}"
            )
        self.entries = {key: x for key, x in self.file.entries().items() if key not in _SPLIT_KEYS}
        self.tensors = {
            name: SourceTensor(entry.dtype, entry.shape, partial(self._read_rows, name))
            for name, entry in self.file.tensors.items()
        }

    def record_calibration(self, dataset: str, chunks: int, imatrix: Path | None = None) -> None:
        """Set llama.cpp's keys for it in the output. Files get published, so these have no folders in them."""
        keys = {"file": imatrix and imatrix.name, "dataset": re.split(r"[/\\]", dataset)[-1], "chunks_count": chunks}
        self.entries = {key: value for key, value in self.entries.items() if not key.startswith(_CALIBRATION_KEYS)}
        self.entries |= {_CALIBRATION_KEYS + key: writer.encoded(value) for key, value in keys.items() if value}

    def header_bytes(self) -> int:
        """Return the size of the output without its tensors, which is the same in any mix."""
        streams = [writer.TensorStream(name, x.dtype, x.shape, ()) for name, x in self.tensors.items()]
        return len(writer.header(with_file_type(self.entries, "F32"), streams, alignment_of(self.file.metadata)))

    def tensor_bytes(self, name: str, dtype: str) -> int:
        """Return what a tensor adds to the output's size in this type."""
        return writer.padded_bytes(dtype, self.tensors[name].shape, alignment_of(self.file.metadata))

    def write(self, mix: str, options: Options, progress: Progress, importance: Importance | None = None) -> None:
        """Write the output."""
        report = partial(progress, f"Quantizing to {mix}")
        write_mix(self._output, mix, self.file.metadata, self.entries, self.tensors, options, report, importance)

    def _read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        entry = self.file.tensors[name]
        row_bytes = quant.storage_bytes(entry.dtype, entry.shape[-1:])
        with self.file.reading(name, start * row_bytes, stop * row_bytes) as data:
            return data.reshape(-1, row_bytes).copy()
