"""The weights under one name prefix, and the norms and linear layers that use them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpullm.graph import Tensor, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.models.adapters import AdapterSlot
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.settings import Settings
from gpullm.models.weights import Weights


class Route(NamedTuple):
    """The experts that an MoE router chose for each token."""

    experts: int
    ids: Tensor  # `[tokens, used]`


@dataclass(frozen=True)
class WeightScope:
    """The weights of a block, an embedding or the heads, while a graph is built. Names are GGUF's, less the prefix."""

    settings: Settings
    weights: Weights
    adapters: Sequence[AdapterSlot]
    index: int  # the layer, which decides the weights' device
    prefix: str = ""

    @property
    def hidden_size(self) -> int:
        """The size of the residual stream."""
        return self.settings.integer("embedding_length")

    @property
    def epsilon(self) -> float:
        """The epsilon of the RMS norms."""
        return self.settings.positive("attention.layer_norm_rms_epsilon")

    def has(self, name: str, suffix: str = "weight") -> bool:
        """Return whether the file has this tensor."""
        return f"{self.prefix}{name}.{suffix}" in self.weights

    def matrix(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        """Return `{name}.weight` in its stored format, as `Weights.matrix` does."""
        return self.weights.matrix(f"{self.prefix}{name}.weight", *shape, layer=self.index, rows=rows)

    def table(self, name: str, *shape: int, index: Any = ..., transposed: bool = False) -> Tensor:
        """Return a small tensor in F32, as `Weights.table` does. `name` includes any suffix, since some have none."""
        return self.weights.table(self.prefix + name, *shape, layer=self.index, index=index, transposed=transposed)

    def values(self, name: str, *shape: int) -> np.ndarray:
        """Return a small tensor's values on the host, for a table that is `derived` from them."""
        return self.weights.values(self.prefix + name, *shape)

    def derived(self, name: str, compute: Callable[[], np.ndarray]) -> Tensor:
        """Return a table that is computed on the host, as `Weights.derived` does."""
        return self.weights.derived(self.prefix + name, compute, layer=self.index)

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        """Apply the RMS norm called `name`."""
        return self.affine(ops.rms_norm(x, epsilon=self.epsilon), name)

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        """Apply the layer norm called `name`."""
        return self.affine(ops.norm(x, epsilon=self.settings.positive("attention.layer_norm_epsilon")), name)

    def affine(self, x: Tensor, name: str) -> Tensor:
        """Multiply by a norm's weight and add its bias, if any. Adapters may change both."""

        def adapted(suffix: str) -> Tensor:
            base = self.table(f"{name}.{suffix}", x.width)
            changes = (one.norm_change(x, f"{self.prefix}{name}.{suffix}", base, self.index) for one in self.adapters)
            return sum(filter(None, changes), base)

        x = x * adapted("weight")
        return x + adapted("bias") if self.has(name, "bias") else x

    def biased(self, x: Tensor, name: str) -> Tensor:
        """Add `{name}.bias` if the file has it."""
        return x + self.table(f"{name}.bias", x.width) if self.has(name, "bias") else x

    def linear(
        self,
        x: Tensor,
        name: str,
        outputs: int | None = None,
        *,
        rows: range | None = None,
        route: Route | None = None,
        is_scaled: bool = True,
    ) -> Tensor:
        """Apply a linear layer, with its LoRAs, and with its scale and bias if the file has them.

        `outputs` defaults to the hidden size. NVFP4 and F8_E4M3 matrices come with a scale. Only the outputs in `rows`
        are computed. With a `route`, the tensor is a stack of experts, and the result is `[tokens, used, outputs]`.
        """
        outputs = outputs or self.hidden_size
        stack, kept = (route.experts,) if route else (), slice(rows.start, rows.stop) if rows else slice(None)

        def chosen(suffix: str, width: int, columns: slice) -> Tensor:
            table = self.table(f"{name}.{suffix}", *stack, width, index=(..., columns))
            return stored_rows(table, route.ids) if route else table

        matrix = self.matrix(name, *stack, outputs, x.width, rows=rows)
        rotated = self.weights.rotation.rotated(x, f"{self.prefix}{name}.weight")  # LoRAs are in the model's own basis
        y = ops.mul_mat_id(matrix, rotated, route.ids) if route else ops.mul_mat(matrix, rotated)
        scale = chosen("scale", 1, slice(None)) if is_scaled and self.has(name, "scale") else None
        # Gemma 4 has learned a scale for each expert's output. That is no part of the matrix, so it covers a LoRA too.
        is_learned = (
            self.settings.architecture == "gemma4"
            and matrix.dtype not in ("NVFP4", "F8_E4M3")
            and name == "ffn_down_exps"
        )
        y = y * scale if scale and not is_learned else y
        y = self.adapted(y, x, name, outputs, kept=kept, route=route)
        y = y * scale if scale and is_learned else y
        return y + chosen("bias", outputs, kept) if self.has(name, "bias") else y

    def adapted(
        self, y: Tensor, x: Tensor, name: str, outputs: int, *, kept: slice = slice(None), route: Route | None = None
    ) -> Tensor:
        """Return the `kept` outputs `y` of a matmul of `x`, with the changes of the LoRAs of that name."""
        shape, ids = ((route.experts, outputs), route.ids) if route else ((outputs,), None)
        for adapter in self.adapters:
            if change := adapter.matmul(x, self.prefix + name, shape, self.index, ids):
                y += change[..., kept]
        return y

    def head(self, x: Tensor, name: str) -> Tensor | None:
        """Apply an output projection with as many outputs as its matrix has rows, or return None if there is none."""
        return self.linear(x, name, self.weights.rows(f"{self.prefix}{name}.weight")) if self.has(name) else None

    def linears(self, x: Tensor, fused: str, outputs: Mapping[str, int], route: Route | None = None) -> list[Tensor]:
        """Apply several linear layers to one input. A file may store them separately, or as the matrix `fused`.

        A LoRA may have the separate names in either case.
        """
        if not self.has(fused):
            return [self.linear(x, name, size, route=route) for name, size in outputs.items()]
        parts = zip(self.split_linear(x, fused, *outputs.values(), route=route), outputs, strict=True)
        return [self.adapted(y, x, name, y.width, route=route) for y, name in parts]

    def split_linear(self, x: Tensor, name: str, *outputs: int, route: Route | None = None) -> list[Tensor]:
        """Apply a fused linear layer, and return its output as contiguous parts of these sizes."""
        parts = [range(sum(outputs[:at]), sum(outputs[: at + 1])) for at in range(len(outputs))]
        return [self.linear(x, name, sum(outputs), rows=rows, route=route) for rows in parts]


@dataclass(frozen=True, kw_only=True)
class Scope(WeightScope):
    """A part of a text model, with the batch of tokens that it runs on."""

    batch: ForwardBatch
