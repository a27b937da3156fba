"""Hadamard-rotated weights, as Prism ML's Ternary Bonsai 2 has them under the keys `prism.hadamard.*`.

Such a file stores a matrix `W` as `W D H`, which has fewer outliers to quantize. `D` flips some signs, and `H` is a
block-diagonal Walsh-Hadamard matrix. Each is its own inverse, so the stored matrix gives `W x` from `H D x`.
"""

from collections.abc import Collection

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.graph import Tensor, constant, ops
from gpullm.graph.ops.hadamard import BLOCK_SIZES, hadamard

STEM = "prism.hadamard"
EMBEDDING_NAME = "token_embd.weight"
CONVENTIONS = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}


class Rotation:
    """The Hadamard transforms of activations that a file's rotated matrices need. Most files have none."""

    def __init__(self, metadata: Metadata, tensors: Collection[str]) -> None:
        self._metadata, self._names, self._applied = metadata, set[str](), set[str]()
        if f"{STEM}.version" not in metadata:
            return
        if (version := metadata.integer(f"{STEM}.version")) > 2:
            raise UnsupportedError(f"{STEM}.version is {version}, and gpullm knows 1 and 2")
        for key, known in CONVENTIONS.items():
            self._choice(key, known)
        if (block_size := metadata.integer(f"{STEM}.block_size")) not in BLOCK_SIZES:
            sizes = f"a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}"
            raise UnsupportedError(f"{STEM}.block_size is {block_size}, and must be {sizes}")
        self._block_size, self._has_signs = block_size, self._choice("sign_mode", "identity", "explicit") == "explicit"
        self._signs = self._read_signs() if self._has_signs else {}
        self._has_grouped_heads = metadata.flag(f"{STEM}.gdn_v_grouped", False)

        matrices, tables = (
            metadata.texts(key) if key in metadata or is_required else ()
            for key, is_required in ((f"{STEM}.weight_names", True), (f"{STEM}.inverse_weight_names", False))
        )
        if EMBEDDING_NAME in matrices or set(tables) - {EMBEDDING_NAME}:
            raise UnsupportedError(f"{STEM}.inverse_weight_names is for {EMBEDDING_NAME}, and for that alone")
        self._names = {*matrices, *tables}
        if missing := self._names.difference(tensors):
            raise ModelError(f"{STEM}.weight_names has {min(missing)[:200]!r}, which is no tensor of this file")
        if metadata.flag(f"{STEM}.tied_output", False) and ("output.weight" in tensors or not tables):
            raise ModelError(f"{STEM}.tied_output needs a rotated {EMBEDDING_NAME}, and no output.weight")

    def rotated(self, x: Tensor, name: str) -> Tensor:
        """Return `x` in the basis of the matrix `name`. Equal nodes merge, so matrices of one input share it."""
        if name not in self._names:
            return x
        if self._has_grouped_heads and name.endswith(".ssm_out.weight"):
            x = self._with_grouped_heads(x)
        return hadamard(x, self._signs_for(name, x.width), self._block_size)

    def restored(self, rows: Tensor) -> Tensor:
        """Return rows of the token embedding in the model's own basis."""
        if EMBEDDING_NAME not in self._names:
            return rows
        signs = self._signs_for(EMBEDDING_NAME, rows.width)
        return hadamard(rows, constant(np.ones(rows.width, np.float32)), self._block_size) * signs

    def refuse_unapplied(self, used: Collection[str]) -> None:
        """Raise if a graph has read a rotated tensor without its transform."""
        if names := self._names.intersection(used) - self._applied:
            raise UnsupportedError(f"{STEM}.weight_names has {min(names)}, which gpullm cannot run rotated")

    def _choice(self, key: str, *known: str) -> str:
        if (found := self._metadata.text(f"{STEM}.{key}")) not in known:
            raise UnsupportedError(f"{STEM}.{key} is {found[:200]!r}, and must be {' or '.join(known)}")
        return found

    def _read_signs(self) -> dict[int, Tensor]:
        """Return the diagonal of `D` for each width of input. The file has them end to end."""
        count = np.size(self._metadata.get(key := f"{STEM}.sign_widths", ()))
        widths = self._metadata.numbers(key, count, 0)
        if not all(type(width) is int and width > 0 for width in widths) or len(set(widths)) < count:
            raise ModelError(f"{key} must have distinct whole numbers above zero")
        values = self._metadata.get(key := f"{STEM}.sign_values", ())
        signs = np.array(self._metadata.numbers(key, np.size(values), 0), np.float32)
        if len(signs) != sum(widths) or (abs(signs) != 1).any():
            raise ModelError(f"{key} must have {sum(widths)} values, each 1 or -1")
        parts = np.split(signs, np.cumsum(widths, dtype=int))
        return {width: constant(part, name="hadamard signs") for width, part in zip(widths, parts, strict=False)}

    def _signs_for(self, name: str, width: int) -> Tensor:
        if width % self._block_size:
            raise ModelError(f"{STEM}.block_size is {self._block_size}, which does not divide the rows of {name}")
        if width not in self._signs:
            if self._has_signs:
                raise ModelError(f"{STEM}.sign_widths lacks {width}, which {name} needs")
            self._signs[width] = constant(np.ones(width, np.float32), name="hadamard signs")
        self._applied.add(name)
        return self._signs[width]

    def _with_grouped_heads(self, x: Tensor) -> Tensor:
        """Return a Gated DeltaNet's output with the value heads of each key head together, as they were rotated."""
        stem = f"{self._metadata.text('general.architecture')}.ssm"
        heads, groups = (self._metadata.integer(f"{stem}.{key}") for key in ("time_step_rank", "group_count"))
        if heads % groups or x.width % heads:
            raise ModelError(f"{STEM}.gdn_v_grouped needs value heads in equal groups")
        cycling = ops.reshape(x, x.shape[0], heads // groups, groups, -1)
        return ops.reshape(ops.permute(cycling, 0, 2, 1, 3), x.shape)
