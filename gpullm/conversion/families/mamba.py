"""The converter for Mamba."""

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor


class Mamba(Family):
    """The converter for Mamba as transformers saves it. `A_log` is stored as `-exp(A_log)`."""

    architecture = "mamba"
    model_types = {"mamba": {"tie_word_embeddings": True, "time_step_rank": "auto"}}
    fixed = {**Family.fixed, "expand": [2], "use_bias": [False], "use_conv_bias": [True]}

    def settings(self) -> Keys:
        integer, hidden_size = self.config.integer, self.config.integer("hidden_size")
        rank = -(-hidden_size // 16) if self.config["time_step_rank"] == "auto" else integer("time_step_rank")
        return {
            "block_count": self.layers,
            "context_length": 1 << 20,  # it has no limit, but the key is required, as are the two zeros
            "embedding_length": hidden_size,
            "feed_forward_length": 0,
            "attention.head_count": 0,
            "attention.layer_norm_rms_epsilon": self.config.positive("layer_norm_epsilon"),
            "ssm.conv_kernel": integer("conv_kernel"),
            "ssm.inner_size": 2 * hidden_size,
            "ssm.state_size": integer("state_size"),
            "ssm.time_step_rank": rank,
            "ssm.dt_b_c_rms": False,
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "ssm_a":
            tensor = tensor.mapped(lambda logarithm: -np.exp(logarithm))
        return {name: tensor.squeezed() if name == "ssm_conv1d.weight" else tensor}
