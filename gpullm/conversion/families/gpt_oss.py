"""The converter for gpt-oss."""

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import UnsupportedError
from gpullm.files.checkpoint import Checkpoint


class GptOss(Family):
    """The converter for a model whose experts come as floats or in MXFP4."""

    architecture = "gpt-oss"
    model_types = {"gpt_oss": {"head_dim": 64, "num_key_value_heads": 8, "rope_theta": 150_000.0}}
    fixed = {"swiglu_limit": [7], "swiglu_alpha": [1.702]}
    quantizations = ("mxfp4",)
    rope_scalings = ("yarn",)
    renames = {r"sinks$": "sinks.weight", r"_proj_bias$": "_proj.bias", r"_proj_blocks$": "_proj"}
    transposed = r"\.experts\.\w+_proj$"
    redundant = r"_proj_scales$"  # read with their blocks

    def settings(self) -> Keys:
        if self.layers_of_type("sliding_attention", 2) != [index % 2 == 0 for index in range(self.layers)]:
            raise UnsupportedError("cannot convert a gpt-oss whose layer_types do not alternate")
        return super().settings() | {
            **self.experts(),
            "expert_feed_forward_length": self.config.integer("intermediate_size"),
            "attention.sliding_window": self.config.integer("sliding_window"),
        }

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        return _mxfp4(checkpoint, name) if name.endswith("_proj_blocks") else super().stored(checkpoint, name)

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """Split the experts' gate and up projections, which are interleaved."""
        if not name.startswith("ffn_gate_up_exps."):
            return {name: tensor}
        take, count = (
            (tensor.take_columns, tensor.shape[-1]) if name.endswith(".bias") else (tensor.take, tensor.outputs)
        )
        tensor.require(count % 2 == 0, "as many gates as ups")
        halves = ("gate", "up")
        return {name.replace("gate_up", half): take(np.arange(start, count, 2)) for start, half in enumerate(halves)}


def _mxfp4(checkpoint: Checkpoint, name: str) -> LazyTensor:
    """Return MXFP4 weights repacked in GGUF's layout.

    A checkpoint's byte holds two neighbours. GGUF's holds values `i` and `i + 16`, in a block led by its scale.
    """
    scales_name = name.removesuffix("blocks") + "scales"
    for tensor in (name, scales_name):
        checkpoint.require(tensor, "U8")
    blocks, scales = LazyTensor.stored(checkpoint, name), LazyTensor.stored(checkpoint, scales_name)
    blocks.require(blocks.shape == (*scales.shape, 16), "16 bytes for each scale")
    in_row = scales.shape[-1]

    def read(rows: np.ndarray) -> np.ndarray:
        pairs = blocks.read((rows[:, None] * in_row + np.arange(in_row)).ravel())
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 2, 16)
        return np.hstack([scales.read(rows).reshape(-1, 1), codes[:, 0] | codes[:, 1] << 4]).reshape(len(rows), -1)

    return LazyTensor(name, "MXFP4", (*scales.shape[:-1], 32 * in_row), read)
