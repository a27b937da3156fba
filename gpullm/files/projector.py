"""A vision projector on disk: llama.cpp's mmproj file, or the vision tower inside a model of Ollama's."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path

import numpy as np

from gpullm import quant
from gpullm.errors import ModelError
from gpullm.files.header import TensorEntry
from gpullm.files.metadata import Metadata
from gpullm.files.ollama_vision import Tower, has_tower
from gpullm.files.reader import GgufFile


class ProjectorFile(GgufFile):
    """A vision projector, with the keys, tensor names and layouts that llama.cpp's converter writes."""

    def __init__(self, path: Path, *, is_mapped: bool = True) -> None:
        super().__init__(path, is_mapped=is_mapped)
        self._tower: Tower | None = None
        try:
            self._translate()
        except ModelError as error:
            self.close()
            raise ModelError(f"{path}: {error}") from None

    def data(self, name: str) -> np.ndarray:
        return self._tower.data(self._tower.tensors[name]) if self._tower else super().data(name)

    @contextmanager
    def reading(self, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
        if self._tower and callable(self._tower.tensors[name].source):
            yield self.data(name).ravel()[start:stop]
        else:
            with super().reading(name, start, stop) as data:
                yield data

    def _translate(self) -> None:
        if has_tower(self):
            self._tower = tower = Tower(copy(self))  # which keeps the stored names
            self.part = "vision"
            self.metadata, self.tensors = (
                Metadata(tower.keys),
                {
                    name: self.tensors[source]
                    if isinstance(source, str)
                    else TensorEntry(name, dtype, shape, 0, quant.storage_bytes(dtype, shape))
                    for name, (dtype, shape, source) in tower.tensors.items()
                },
            )
        elif (architecture := self.metadata.text("general.architecture", "")) != "clip":
            raise ModelError(
                f"not a vision projector (an mmproj file), but a file of the architecture {architecture!r:.80}, "
                "without a vision tower that gpullm reads"
            )
        elif not self.metadata.flag("clip.has_vision_encoder", True):
            raise ModelError("this projector has no vision encoder")
