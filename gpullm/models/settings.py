"""The metadata keys of a file's architecture, by their short names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.files import Metadata

# Keys that change what a model computes, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    **dict.fromkeys(("attention.output_scale", "attention.value_scale"), (0, 1)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "rope.scaling.alpha", "use_parallel_residual"), (0,)),
    **dict.fromkeys(("final_logit_softcapping", "router_logit_softcapping", "swiglu_clamp", "swiglu_clamp_exp"), (0,)),
    **dict.fromkeys(("moe_every_n_layers", "leading_dense_block_count"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_gating_func", "num_loops"), (0, 1)),
    **dict.fromkeys(("expert_weights_norm", "attention.rope_pattern"), (1,)),
    "classifier.activation": ("tanh",),
    "classifier.pooling_type": (2,),
}


class Settings:
    """The readers are those of `Metadata`. An architecture's own `defaults` come before a caller's."""

    def __init__(self, metadata: Metadata, defaults: Mapping[str, Any]) -> None:
        self._metadata, self.defaults = metadata, dict(defaults)
        self.architecture = metadata.text("general.architecture")

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def integer(self, key: str, default: int | None = None, **limits: int) -> int:
        return self._metadata.integer(self.name(key), self.defaults.get(key, default), **limits)

    def real(self, key: str, default: float | None = None) -> float:
        return self._metadata.real(self.name(key), self.defaults.get(key, default))

    def positive(self, key: str, default: float | None = None) -> float:
        return self._metadata.positive(self.name(key), self.defaults.get(key, default))

    def flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(self.name(key), self.defaults.get(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        return self._metadata.text(self.name(key), self.defaults.get(key, default))

    def flags(self, key: str) -> list[bool] | None:
        """One for each block, if the key is an array."""
        if not isinstance(self._metadata.get(self.name(key)), np.ndarray | list | tuple):
            return None
        return list(map(bool, self._metadata.numbers(self.name(key), self.integer("block_count"), 0)))

    def refuse_unread(self) -> None:
        """A key that nothing asked for may mean that the file computes something that this model does not."""
        unknown = {self.name(key): values for key, values in _NEUTRAL.items()} | {"prism.hadamard.version": ()}
        for key, neutral in unknown.items():
            if key not in self._metadata or key in self._metadata.consulted:
                continue
            found = self._metadata[key]  # a tuple is an array of strings or of arrays
            if isinstance(found, tuple) or any(value not in neutral for value in np.ravel(found).tolist()):
                raise UnsupportedError(f"the metadata key {key} asks for what gpullm's {self.architecture} does not do")
