"""The translation of config.json's RoPE settings, in their old and new spellings, to GGUF keys."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import UnsupportedError
from gpullm.files import Metadata
from gpullm.graph.ops.rotary import yarn_magnitude

_ALSO_AT_THE_TOP = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class RopeSettings:
    """A checkpoint's RoPE parameters.

    Where layers differ, `given` is for full attention and `sliding` for sliding-window layers.
    """

    def __init__(self, config: Metadata, scalings: Collection[str]) -> None:
        nested = config.get("rope_parameters") or {}
        given = {
            "rope_theta": 10000.0,
            "original_max_position_embeddings": config.get("max_position_embeddings"),
            **{key: config[key] for key in _ALSO_AT_THE_TOP if key in config},
            **nested.get("full_attention", nested),
            **config.get("rope_scaling", {}),
        }
        self.given = Metadata({key: value for key, value in given.items() if value is not None})
        self.sliding = Metadata(nested.get("sliding_attention", {}))
        self.scaling = self.given.text("rope_type", self.given.text("type", "default"))
        self.base = self.given.positive("rope_theta")
        if self.scaling not in scalings:
            raise UnsupportedError(f"cannot convert the rope scaling {self.scaling!r}")
        if (scaling := self.sliding.text("rope_type", "default")) != "default":
            raise UnsupportedError(f"cannot convert the rope scaling {scaling!r} for sliding-window layers")

    @property
    def original_context(self) -> int:
        """The context length before RoPE scaling."""
        return self.given.integer("original_max_position_embeddings")

    def rotary_dim(self, head_size: int) -> int:
        """Return how many of a head's dimensions RoPE rotates."""
        return int(head_size * self.given.positive("partial_rotary_factor", 1))

    def sections(self, default: Sequence[int]) -> list[int]:
        """Return how many pairs M-RoPE rotates by each of GGUF's four coordinates."""
        return [*self.given.get("mrope_section", default), 0, 0, 0][:4]

    def keys(self) -> dict[str, Any]:
        """Return the `rope.*` keys for the base and the scaling."""
        scaling: dict[str, Any] = {}
        if self.scaling in ("linear", "yarn"):
            scaling = {"type": self.scaling, "factor": self.given.positive("factor")}
        if self.scaling == "yarn":
            scaling |= self._yarn()
        return {"rope.freq_base": self.base} | {f"rope.scaling.{key}": value for key, value in scaling.items()}

    def llama3_divisors(self, head_size: int) -> np.ndarray:
        """Return the frequency divisors of Llama 3's RoPE scaling.

        Pairs that rotate few times in the original context are slowed by the factor, those that rotate many times are
        left alone, and those between are blended.
        """
        turns = self.original_context * self.base ** -(np.arange(0, head_size, 2) / head_size) / math.tau
        few, many, factor = map(self.given.positive, ("low_freq_factor", "high_freq_factor", "factor"))
        return 1 / np.interp(turns, [few, many], [1 / factor, 1])

    def _yarn(self) -> dict[str, Any]:
        given = self.given
        keys: dict[str, Any] = {"original_context_length": self.original_context}
        if given.get("mscale") and given.get("mscale_all_dim"):
            above, below = (yarn_magnitude(given["factor"], given.real(key)) for key in ("mscale", "mscale_all_dim"))
            keys["yarn_attn_factor"] = above / below
        for entry, key in (
            ("attn_factor", "yarn_attn_factor"),
            ("attention_factor", "yarn_attn_factor"),
            ("extrapolation_factor", "yarn_ext_factor"),
            ("beta_fast", "yarn_beta_fast"),
            ("beta_slow", "yarn_beta_slow"),
        ):
            if entry in given:
                keys[key] = given.real(entry)
        if "truncate" in given:
            keys["yarn_truncate"] = given.flag("truncate", True)
        return keys


def interleaved(tensor: LazyTensor, head_size: int) -> LazyTensor:
    """Permute a Q or K projection, so that the rows that transformers rotates together are side by side.

    Those are the rows `i` and `i + head_size / 2` of a head.
    """
    tensor.require(head_size % 2 == 0 and tensor.outputs % head_size == 0, f"heads of {head_size}")
    return tensor.take(np.arange(tensor.outputs).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel())
