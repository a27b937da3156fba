"""The converter for Mamba-2, and the conversion of its layers within a hybrid."""

import math
from typing import NamedTuple

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor

RENAMES = {r"\.dt_bias$": ".dt_proj.bias"}
FIXED = {"time_step_limit": [[0, math.inf], [0, {"__float__": "Infinity"}]]}  # as old and new files spell it


class StateSpace(NamedTuple):
    """The sizes of a checkpoint's Mamba-2 layers."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    kernel_size: int

    def keys(self) -> Keys:
        """Return the `ssm.*` keys."""
        return {
            "ssm.conv_kernel": self.kernel_size,
            "ssm.inner_size": self.heads * self.head_size,
            "ssm.state_size": self.state_size,
            "ssm.time_step_rank": self.heads,
            "ssm.group_count": self.groups,
        }

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        """Return a tensor as GGUF stores it. `A_log` becomes `-exp(A_log)`, and the norm gets a row for each group."""
        if name == "ssm_a":
            tensor = tensor.mapped(lambda logarithm: -np.exp(logarithm))
        if name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
            rows, size = (self.groups, self.heads * self.head_size) if "norm" in name else (self.heads, self.heads)
            tensor.require(tensor.shape == (size,) and size % rows == 0, f"{size} values in {rows} equal parts")
            return tensor.unflattened(rows, size // rows)
        return tensor.squeezed() if name == "ssm_conv1d.weight" else tensor


class Mamba2(Family):
    """The converter for Mamba-2 and Codestral Mamba, as transformers saves them."""

    architecture = "mamba2"
    model_types = {
        "mamba2": {
            **{"num_heads": 128, "head_dim": 64, "n_groups": 8, "state_size": 128, "conv_kernel": 4},
            "layer_norm_epsilon": 1e-5,
        }
    }
    fixed = {**Family.fixed, **FIXED, "use_bias": [False], "use_conv_bias": [True], "rms_norm": [True]}
    renames = {**RENAMES, r"^model\.(backbone|lm_head)": r"\1"}

    @property
    def state_space(self) -> StateSpace:
        """The sizes of the layers."""
        return StateSpace(*map(self.config.integer, ("num_heads", "head_dim", "n_groups", "state_size", "conv_kernel")))

    def settings(self) -> Keys:
        return {
            "block_count": self.layers,
            "context_length": 1 << 20,  # it has no limit, but the key is required, as are the two zeros
            "embedding_length": self.config.integer("hidden_size"),
            "feed_forward_length": 0,
            "attention.head_count": 0,
            "attention.layer_norm_rms_epsilon": self.config.positive("layer_norm_epsilon"),
            **self.state_space.keys(),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return {name: self.state_space.adapt(name, tensor)}
