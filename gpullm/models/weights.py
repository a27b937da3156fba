"""A file's tensors, as a model asks for them: by GGUF name and expected shape."""

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile
from gpullm.graph import Tensor, constant
from gpullm.quant import FORMATS, decode


class Weights:
    """Gives the same leaf each time, so that all of a model's graphs share their weights."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._leaves: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def get(self, name: str, *shape: int) -> Tensor:
        """A matrix stays in its format. A vector is small, and is widened to F32."""
        if name not in self._leaves:
            if name not in self:
                raise ModelError(f"the tensor {name} is missing")
            entry = self._file.tensors[name]
            if entry.shape != (1,) * (len(entry.shape) - len(shape)) + shape:
                raise ModelError(f"the tensor {name} is {list(entry.shape)}, but the metadata implies {list(shape)}")
            if entry.dtype not in FORMATS:
                raise UnsupportedError(f"the tensor {name} is {entry.dtype}; the formats are {', '.join(FORMATS)}")
            data = self._file.data(name).reshape(*shape[:-1], -1)
            is_vector = len(shape) == 1
            leaf = (
                constant(decode(data, entry.dtype), name=name) if is_vector else constant(data, entry.dtype, name=name)
            )
            self._leaves[name] = leaf
        return self._leaves[name]

    def refuse_unused(self, skipped_prefixes: tuple[str, ...]) -> None:
        """A tensor that nothing asked for means that the file computes something that this model does not."""
        for name in self._file.tensors:
            if name not in self._leaves and not name.startswith(skipped_prefixes):
                raise UnsupportedError(f"the tensor {name!r} is not a part of this architecture as gpullm knows it")
