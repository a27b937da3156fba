"""The converter for Qwen3-Next and Qwen3-Coder-Next."""

import numpy as np

from gpullm.conversion.families.qwen35 import DeltaNetHybrid
from gpullm.conversion.family import Keys
from gpullm.conversion.lazy_tensor import LazyTensor


class Qwen3Next(DeltaNetHybrid):
    """The converter for Qwen3-Next, whose Gated DeltaNets have Q, K, V and the gate in one matrix, by key head."""

    architecture = "qwen3next"
    model_types = {"qwen3_next": {"head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 2}}
    fixed = {**DeltaNetHybrid.fixed, "norm_topk_prob": [True], "decoder_sparse_step": [1], "mlp_only_layers": [[]]}

    def settings(self) -> Keys:
        return super().settings() | self.experts()

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name != "ssm_in.weight":
            return super().adapt(name, tensor)
        kv_heads, heads, key_size, value_size = (
            self.config.integer(f"linear_{key}")
            for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        )
        sizes = key_size, key_size, *[heads // kv_heads * value_size] * 2
        tensor.require(tensor.outputs == kv_heads * sum(sizes), f"{kv_heads * sum(sizes)} rows")
        by_key_head = np.arange(tensor.outputs).reshape(kv_heads, -1)
        *qkv, gate = (rows.ravel() for rows in np.split(by_key_head, np.cumsum(sizes[:-1]), axis=1))
        return {"attn_qkv.weight": tensor.take(np.concatenate(qkv)), "attn_gate.weight": tensor.take(gate)}
