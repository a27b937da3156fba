"""LoRA adapters and control vectors, under the names of llama.cpp's GGUF files. A model's own weights never change.

Adapters whose tensors have the same names, shapes and formats are stacked like experts. Each token then selects its
own, so one graph serves a batch of requests with different adapters.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpullm import quant
from gpullm.arguments import required_float
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, fingerprint, weights_digest
from gpullm.graph import Tensor, constant, ops, placeholder
from gpullm.graph.ops.indexing import stored_rows
from gpullm.models.weights import EMBEDDING, Weights

_MAX_STACKED_ADAPTERS = 16  # loading one uploads its whole stack again
_MAX_STACKED_EXPERTS = 4096  # which the CUDA kernels can route to
_MAX_VALUE = 1e9

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA or a control vector, from `LLM.load_adapter` or `LLM.control_vector`. Dropping it frees its memory.

    Attributes:
        name: The name of its file or folder, its name on the hub, or `"arrays"`.
        scale: What multiplies its change.
        path: Its file or folder, if it has one.
    """

    name: str
    scale: float
    path: Path | None = field(default=None, repr=False)
    _original: "Adapter | None" = field(default=None, repr=False)  # whose weights it shares, and keeps loaded

    def scaled(self, factor: float) -> "Adapter":
        """Return this adapter at `factor` times its scale. The two share their weights, so this costs no memory."""
        scale = required_float("the scale", self.scale * required_float("factor", factor))
        return Adapter(self.name, scale, self.path, original_of(self))


def original_of(adapter: Adapter) -> Adapter:
    """Return the adapter that was loaded, of which this one may be a `scaled` copy."""
    return adapter._original or adapter


class AdapterWeights:
    """One adapter's tensors. Each is checked and copied to the host's memory when a graph first asks for it."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        metadata, self.file, self._entries = file.metadata, file, file.tensors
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
        self.leaves: dict[str, Tensor] = {}
        self.number = next(_numbers)  # names it in the prefix cache, which must not keep it alive
        self.layout = frozenset((name, entry.dtype, entry.shape) for name, entry in file.tensors.items())
        self.fingerprint = fingerprint(file, metadata)
        self.digest = weights_digest(file)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def rank(self, stem: str) -> int:
        """Return the rank of the LoRA of a matrix, or 0 if it has none."""
        if entry := self._entries.get(f"{stem}.weight.lora_b"):
            return entry.shape[-1]
        if f"{stem}.weight.lora_a" in self._entries:
            raise ModelError(f"the tensor {stem}.weight.lora_b is missing")
        return 0

    def factor(self, rank: int | None) -> float:
        """Return the factor of a LoRA of this rank, or with None of a whole tensor, at a scale of 1."""
        return self._alpha / rank if self._alpha and rank else 1

    def matrix(self, name: str, *shape: int, layer: int) -> Tensor:
        if name not in self.leaves:
            stored = self._weights.matrix(name, *shape, layer=layer)
            assert stored.reader
            with stored.reader(0, stored.nbytes) as data:
                self._keep(constant(data.reshape(*shape[:-1], -1).copy(), stored.dtype, name=name, layer=layer))
        return self.leaves[name]

    def vector(self, name: str, size: int, layer: int) -> Tensor:
        if name not in self.leaves:
            self._keep(constant(self._weights.values(name, 1, size), name=name, layer=layer))
        return self.leaves[name]

    def refuse_unused(self) -> None:
        """Raise if a tensor was not asked for by the graphs that were built with this adapter."""
        if strays := self._weights.unused():
            raise ModelError(f"the tensor {strays[0]!r} changes nothing that this model has")

    def _keep(self, leaf: Tensor) -> None:
        # A token without this adapter multiplies it by zero, so an overflow would harm other requests.
        if not np.abs(quant.decode(leaf.read(), leaf.dtype)).max() <= _MAX_VALUE:
            raise ModelError(f"the tensor {leaf.name} has values that are not finite, or beyond {_MAX_VALUE:.0e}")
        self.leaves[leaf.name] = leaf


class ScaledAdapter(NamedTuple):
    """An adapter's weights, at the scale that one request applies them."""

    weights: AdapterWeights
    scale: float

    @property
    def key(self) -> tuple[int, float]:
        """What tells it from this process's others, and orders it among them."""
        return self.weights.number, self.scale

    @property
    def fingerprint(self) -> str:
        """What names it in files."""
        return f"{self.weights.fingerprint} {self.scale!r}"


class AdapterStack:
    """Adapters of one layout, with each of their tensors joined along its first axis. It never changes."""

    def __init__(self, members: Sequence[AdapterWeights]) -> None:
        self.members = tuple(members)
        self._leaves: dict[str, Tensor] = {}

    def has_room_for(self, adapter: AdapterWeights) -> bool:
        experts = max(shape[0] if len(shape) == 3 else 1 for _, _, shape in adapter.layout)
        is_full = len(self.members) >= min(_MAX_STACKED_ADAPTERS, _MAX_STACKED_EXPERTS // experts)
        return adapter.layout == self.members[0].layout and not is_full

    def stacked(self, leaf_of: Callable[[AdapterWeights], Tensor], *, adds_axis: bool = False) -> Tensor:
        """Return the leaf that joins one tensor of every member: along its first axis, or along a new one."""
        first, *others = leaves = list(map(leaf_of, self.members))
        if others and first.name not in self._leaves:
            count = len(leaves)
            shape = (count, *first.shape) if adds_axis else (count * first.shape[0], *first.shape[1:])
            reader, options = partial(_read_joined, leaves), {"stacks_dense_adapters": adds_axis}
            self._leaves[first.name] = replace(first, shape=shape, reader=reader, options=options)
        return self._leaves.get(first.name, first)

    def numbered(self, size: int) -> Tensor:
        """Return I32 `[size, members]`: the indexes of each member's rows or experts, once they are joined."""
        if (name := f"indexes of {size}") not in self._leaves:
            indexes = np.arange(len(self.members) * size, dtype=np.int32)
            self._leaves[name] = constant(indexes.reshape(-1, size).T, name=name)
        return self._leaves[name]


class AdapterSlot:
    """What a graph adds for one adapter of a stack, which each token selects for itself, or for none."""

    def __init__(self, stack: AdapterStack, tokens: Tensor, output_rows: Tensor) -> None:
        self.stack, self._first, self._output_rows = stack, stack.members[0], output_rows
        self._per_token = partial(placeholder, shape=(tokens.shape[0], 1), length=tokens.length)
        self._ids = self._per_token("I32", name="adapter ids")
        self._factors: dict[int | None, Tensor] = {}  # by rank

    def inputs(self, choices: Sequence[ScaledAdapter | None], lengths: Sequence[int]) -> dict[Tensor, np.ndarray]:
        """Return the values of its inputs, for runs of tokens that each have a member of the stack, or none."""
        ids = [self.stack.members.index(one.weights) if one else 0 for one in choices]
        inputs: dict[Tensor, np.ndarray] = {self._ids: np.array(ids, np.int32).repeat(lengths)}
        for rank, tensor in self._factors.items():
            factors = [one.scale * one.weights.factor(rank) if one else 0 for one in choices]
            inputs[tensor] = np.array(factors, np.float32).repeat(lengths)
        return inputs

    def embedding(self, x: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
        """Return the tokens' embeddings with the LoRA's change."""
        if not (rank := self._first.rank("token_embd")):
            return x
        down = self.stack.stacked(lambda one: one.matrix("token_embd.weight.lora_a", vocabulary, rank, layer=EMBEDDING))
        if len(self.stack.members) > 1:
            tokens = ops.reshape(self._joined_ids(x, ops.reshape(tokens, -1, 1), vocabulary), -1)
        narrow = self._scaled(ops.get_rows(down, tokens), rank)
        return x + self._matmul(narrow, "token_embd.weight.lora_b", (x.width,), EMBEDDING, None)

    def matmul(self, x: Tensor, stem: str, outputs: tuple[int, ...], layer: int, ids: Tensor | None) -> Tensor | None:
        """Return what to add to a matmul by `[*outputs, x.width]`, if anything. For experts, `ids` are the chosen."""
        if not (rank := self._first.rank(stem)):
            return None
        narrow = self._matmul(x, f"{stem}.weight.lora_a", (*outputs[:-1], rank), layer, ids)
        return self._matmul(self._scaled(narrow, rank), f"{stem}.weight.lora_b", outputs, layer, ids)

    def norm_change(self, x: Tensor, name: str, base: Tensor, layer: int) -> Tensor | None:
        """Return what to add to a norm's weight or bias. An adapter that was taken from a fine-tune has them whole."""
        if name not in self._first:
            return None
        change = (self._vector(x, name, layer) - base) * self._factor(x, None)
        return ops.reshape(change, x.shape[0], *[1] * (len(x.shape) - 2), x.width)

    def residual(self, x: Tensor, layer: int) -> Tensor:
        """Return the residual stream after a block, with the control vector's direction."""
        if (name := f"direction.{layer}") not in self._first:
            return x
        return x + self._vector(x, name, layer) * self._factor(x, None)

    def _matmul(self, x: Tensor, name: str, outputs: tuple[int, ...], layer: int, ids: Tensor | None) -> Tensor:
        matrix = self.stack.stacked(lambda one: one.matrix(name, *outputs, x.width, layer=layer), adds_axis=not ids)
        if len(self.stack.members) == 1:
            return ops.mul_mat_id(matrix, x, ids) if ids else ops.mul_mat(matrix, x)
        if ids:
            return ops.mul_mat_id(matrix, x, self._joined_ids(x, ids, outputs[0]))
        return ops.reshape(ops.mul_mat_id(matrix, x, self._rows_of(x, self._ids)), x.shape[0], -1)

    def _vector(self, x: Tensor, name: str, layer: int) -> Tensor:
        """Return `[tokens, x.width]`, from each token's adapter."""
        vectors = self.stack.stacked(lambda one: one.vector(name, x.width, layer))
        return stored_rows(vectors, ops.reshape(self._rows_of(x, self._ids), -1))

    def _joined_ids(self, x: Tensor, ids: Tensor, size: int) -> Tensor:
        """Return each token's indexes into its own adapter's rows or experts, as indexes into the stack's."""
        choices = stored_rows(self.stack.numbered(size), ids)  # for each of the ids, its index in every member
        own = ops.cont(ops.transpose(choices))
        return ops.reshape(ops.get_rows(own, self._rows_of(x, self._ids)), ids.shape)

    def _scaled(self, narrow: Tensor, rank: int) -> Tensor:
        return narrow * ops.reshape(self._factor(narrow, rank), -1, *[1] * (len(narrow.shape) - 1))

    def _factor(self, x: Tensor, rank: int | None) -> Tensor:
        if rank not in self._factors:
            self._factors[rank] = self._per_token("F32", name="adapter factors")
        return self._rows_of(x, self._factors[rank])

    def _rows_of(self, x: Tensor, per_token: Tensor) -> Tensor:
        """Return an input for the rows that `x` has, which after the last block are only the output rows."""
        return per_token if x.length is per_token.length else stored_rows(per_token, self._output_rows)


def _read_joined(leaves: Sequence[Tensor], start: int, stop: int) -> AbstractContextManager[np.ndarray]:
    size = leaves[0].nbytes
    parts = [
        leaves[at].read().reshape(-1)[max(0, start - at * size) : stop - at * size]
        for at in range(start // size, -(-stop // size))
    ]
    return nullcontext(np.concatenate(parts))
