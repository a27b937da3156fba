"""A file's tensors, as a model asks for them: by GGUF name and expected shape."""

import copy
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, Self

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile
from gpullm.graph import Tensor, constant, ops
from gpullm.quant import FORMATS, decode

EMBEDDING = -1
"""The layer of the token embedding. Blocks count from zero, and the output's layer comes after the last."""


class ProductChange(Protocol):
    """What a LoRA adapter does to a product with one of the model's matrices."""

    def product(
        self, y: Tensor, x: Tensor, stem: str, matrix: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor: ...


class Weights:
    """Gives the same leaf each time, so that all of a model's graphs share their weights."""

    def __init__(self, file: GgufFile, implied_by: str = "the metadata") -> None:
        self._file, self._implied_by = file, implied_by
        self._leaves: dict[str, Tensor] = {}
        self._changes: Sequence[ProductChange] = ()

    def adapted(self, changes: Sequence[ProductChange]) -> Self:
        """The same leaves, with adapters on their products."""
        view = copy.copy(self)
        view._changes = changes
        return view

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def get(self, name: str, *shape: int, layer: int | None = None) -> Tensor:
        """A matrix stays in its format, and in the file until its upload. A vector is small, and is widened to F32."""
        if name not in self._leaves:
            if name not in self:
                raise ModelError(f"the tensor {name} is missing")
            entry = self._file.tensors[name]
            if entry.shape != (1,) * (len(entry.shape) - len(shape)) + shape:
                raise ModelError(
                    f"the tensor {name} is {list(entry.shape)}, but {self._implied_by} implies {list(shape)}"
                )
            if entry.dtype not in FORMATS:
                raise UnsupportedError(f"the tensor {name} is {entry.dtype}; the formats are {', '.join(FORMATS)}")
            leaf = Tensor(
                "constant", entry.dtype, shape, name=name, reader=partial(self._file.reading, name), layer=layer
            )
            if len(shape) == 1:
                leaf = constant(decode(leaf.read(), entry.dtype), name=name, layer=layer)
            self._leaves[name] = leaf
        return self._leaves[name]

    def linear(self, x: Tensor, stem: str, outputs: int, *, layer: int) -> Tensor:
        """With a scale and a bias if the file has them. NVFP4 and F8_E4M3 matrices come with a scale."""
        matrix = self.get(f"{stem}.weight", outputs, x.width, layer=layer)
        y = ops.mul_mat(matrix, x)
        if f"{stem}.scale" in self:
            y *= self.get(f"{stem}.scale", 1, layer=layer)
        for change in self._changes:
            y = change.product(y, x, stem, matrix, ops.mul_mat)
        return y + self.get(f"{stem}.bias", outputs, layer=layer) if f"{stem}.bias" in self else y

    def experts(self, x: Tensor, ids: Tensor, stem: str, count: int, outputs: int, *, layer: int) -> Tensor:
        """Each token through its chosen ones of `count` matrices."""
        stack = self.get(f"{stem}.weight", count, outputs, x.width, layer=layer)
        y = ops.mul_mat_id(stack, x, ids)
        if f"{stem}.scale" in self:
            y *= ops.get_rows(ops.reshape(self.get(f"{stem}.scale", count, layer=layer), count, 1), ids)
        for change in self._changes:
            y = change.product(y, x, stem, stack, partial(ops.mul_mat_id, ids=ids))
        return y

    def unused(self) -> list[str]:
        return [name for name in self._file.tensors if name not in self._leaves]

    def refuse_unused(self, skipped_prefixes: tuple[str, ...]) -> None:
        """A tensor that nothing asked for means that the file computes something that this model does not."""
        for name in self.unused():
            # An input scale is for hardware that rounds activations to the weights' format, which nothing here does.
            is_hint = re.sub(r"\.input_scale$", ".weight", name) in self._leaves
            if not is_hint and not name.startswith(skipped_prefixes):
                raise UnsupportedError(f"the tensor {name!r} is not a part of this architecture as gpullm knows it")
