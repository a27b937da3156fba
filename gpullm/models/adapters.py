"""LoRA adapters and control vectors, from llama.cpp's GGUF files. A model's own weights never change."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, fingerprint, weights_digest
from gpullm.graph import Tensor, ops
from gpullm.models.weights import EMBEDDING, Weights

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter or a control vector, from `LLM.load_adapter`. Its memory is freed when it is dropped."""

    path: Path
    scale: float


class Adaptation:
    """What an adapter adds to a graph."""

    def __init__(self, file: GgufFile, scale: float, architecture: str) -> None:
        metadata, self.path, self.scale, self._entries = file.metadata, file.paths[0].absolute(), scale, file.tensors
        made_for = metadata.text("general.architecture")
        if made_for != "controlvector":
            if metadata.text("general.type", "model") != "adapter":
                raise ModelError("this file is neither a LoRA adapter nor a control vector")
            kind = "alora" if "adapter.alora.invocation_tokens" in metadata else metadata.text("adapter.type")
            if kind != "lora":
                raise UnsupportedError(f"adapters of the type {kind!r} are not supported")
            if made_for != architecture:
                raise ModelError(f"the adapter is for {made_for}, and the model is {architecture}")
        if not file.tensors:
            raise ModelError("the adapter has no tensors")
        self._alpha = metadata.real("adapter.lora.alpha", 0)
        self._weights = Weights(file, implied_by="the model")
        self.number = next(_numbers)  # names it in the prefix index, which must not keep it alive
        self.fingerprint = f"{fingerprint(file, metadata)} {scale!r}"
        self.digest = weights_digest(file)

    def embedding(self, x: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
        if not (rank := self._rank("token_embd")):
            return x
        down = self._weights.matrix("token_embd.weight.lora_a", vocabulary, rank, layer=EMBEDDING)
        up = self._weights.matrix("token_embd.weight.lora_b", x.width, rank, layer=EMBEDDING)
        return x + ops.mul_mat(up, self._scaled(ops.get_rows(down, tokens)))

    def product(
        self, x: Tensor, stem: str, outputs: tuple[int, ...], layer: int, multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor | None:
        """What to add to `multiply(matrix, x)`, if anything. The matrix, or stack of them, is `[*outputs, width]`."""
        if not (rank := self._rank(stem)):
            return None
        down = self._weights.matrix(f"{stem}.weight.lora_a", *outputs[:-1], rank, x.width, layer=layer)
        up = self._weights.matrix(f"{stem}.weight.lora_b", *outputs, rank, layer=layer)
        return multiply(up, self._scaled(multiply(down, x)))

    def norm_change(self, name: str, base: Tensor, layer: int) -> Tensor | None:
        """Return what to add to a norm's weight or bias. An adapter that was taken from a fine-tune has them whole."""
        if name not in self._weights:
            return None
        return ops.scale(self._weights.table(name, base.width, layer=layer) - base, self.scale)

    def residual(self, x: Tensor, layer: int) -> Tensor:
        """After a block."""
        if (name := f"direction.{layer}") not in self._weights:
            return x
        return x + ops.scale(self._weights.table(name, x.width, layer=layer), self.scale)

    def refuse_unused(self) -> None:
        """After a graph was built with this."""
        if strays := self._weights.unused():
            raise ModelError(f"the tensor {strays[0]!r} changes nothing that this model has")

    def _rank(self, stem: str) -> int:
        if entry := self._entries.get(f"{stem}.weight.lora_b"):
            return entry.shape[-1]
        if f"{stem}.weight.lora_a" in self._entries:
            raise ModelError(f"the tensor {stem}.weight.lora_b is missing")
        return 0

    def _scaled(self, narrow: Tensor) -> Tensor:
        return ops.scale(narrow, self.scale * (self._alpha / narrow.width if self._alpha else 1))
