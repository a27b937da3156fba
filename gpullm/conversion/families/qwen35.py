"""Converters for Qwen 3.5, in which most layers are Gated DeltaNets."""

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor, joined
from gpullm.errors import ModelError

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}


class DeltaNetHybrid(Family):
    """The conversion that all of Qwen's models with Gated DeltaNets share."""

    renames = {r"\.dt_bias$": ".dt_proj.bias"}
    keeps_mtp = True
    cycles_value_heads = True

    def settings(self) -> Keys:
        integer = self.config.integer
        interval = integer("full_attention_interval", 4)
        return super().settings() | {
            "ssm.conv_kernel": integer("linear_conv_kernel_dim"),
            "ssm.state_size": integer("linear_key_head_dim"),
            "ssm.group_count": integer("linear_num_key_heads"),
            "ssm.time_step_rank": integer("linear_num_value_heads"),
            "ssm.inner_size": integer("linear_num_value_heads") * integer("linear_value_head_dim"),
            "attention.head_count_kv": integer("num_key_value_heads"),
            "attention.recurrent_layers": self.layers_of_type("linear_attention", interval) + [False] * self.mtp_layers,
            "full_attention_interval": interval,
            "rope.dimension_count": self.rope.rotary_dim(self.head_size),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "ssm_a":
            tensor = tensor.mapped(lambda logarithm: -np.exp(logarithm))
        elif name == "ssm_conv1d.weight":
            tensor = tensor.squeezed()
        elif name.endswith("norm.weight") and name != "ssm_norm.weight":
            tensor = tensor.mapped(lambda weight: weight + 1)
        return super().adapt(name, tensor)

    def experts(self) -> Keys:
        return super().experts() | {
            "expert_feed_forward_length": self.config.integer("moe_intermediate_size"),
            "expert_shared_feed_forward_length": self.config.integer("shared_expert_intermediate_size"),
        }


class Qwen35Base(DeltaNetHybrid):
    """The conversion that the dense and MoE models share: M-RoPE, and the order of the value heads."""

    def settings(self) -> Keys:
        return super().settings() | {"rope.dimension_sections": self.rope.sections((11, 11, 10))}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        size = self.config.integer("linear_value_head_dim")
        tensor = tensor.squeezed() if name == "ssm_conv1d.weight" else tensor
        if name in ("attn_qkv.weight", "ssm_conv1d.weight", "attn_gate.weight"):
            tensor = tensor.take(self._value_head_order(tensor, tensor.outputs, size))
        elif name in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
            tensor = tensor.take(self._value_head_order(tensor, tensor.outputs, 1))
        elif name == "ssm_out.weight" and not tensor.is_rotated:
            tensor = tensor.take_columns(self._value_head_order(tensor, tensor.shape[-1], size))
        return super().adapt(name, tensor)

    def fuse_delta_inputs(self, tensors: dict[str, LazyTensor]) -> None:
        """Fuse the matrices of each Gated DeltaNet that have the same input."""
        fuse_rows(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        fuse_rows(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")

    def _value_head_order(self, tensor: LazyTensor, length: int, size: int) -> np.ndarray:
        """Return the permutation of an axis that ends with the value heads.

        transformers keeps those of one key head together. GGUF interleaves them, so that value head `i` has key head `i
        % key heads`.
        """
        keys, values = map(self.config.integer, ("linear_num_key_heads", "linear_num_value_heads"))
        start = length - values * size
        tensor.require(start >= 0 and values % keys == 0, f"{values} heads of {size}, in {keys} groups")
        heads = np.arange(start, length).reshape(keys, -1, size).swapaxes(0, 1)
        return np.concatenate([np.arange(start), heads.ravel()])


class Qwen35(Qwen35Base):
    """The converter for the dense models."""

    architecture = "qwen35"
    model_types = dict.fromkeys(("qwen3_5", "qwen3_5_text"), _DEFAULTS)

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        """Fuse the matrices that have the same input, unless the model is rotated: llama.cpp takes those only apart."""
        super().finish(tensors)
        if not self.rotation:
            self.fuse_delta_inputs(tensors)


class Qwen35Moe(Qwen35Base):
    """The converter for the mixture-of-experts models, which also have a shared expert."""

    architecture = "qwen35moe"
    model_types = dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _DEFAULTS)

    @property
    def intermediate_size(self) -> int | None:
        return self.optional("intermediate_size")

    def settings(self) -> Keys:
        return super().settings() | self.experts()


def fuse_rows(tensors: dict[str, LazyTensor], whole: str, *parts: str) -> None:
    """Replace matrices by the one that has all their rows, in each layer that has any of them."""
    endings = [f"{part}.weight" for part in parts]
    for layer in dict.fromkeys(
        name.removesuffix(end) for name in tensors for end in endings if name.endswith(f".{end}")
    ):
        names = [layer + ending for ending in endings]
        if missing := set(names) - set(tensors):
            raise ModelError(f"no tensor gives {min(missing)}")
        tensors[f"{layer}{whole}.weight"] = joined([tensors.pop(name) for name in names])
