"""The text models of Llama 4 Scout and Maverick."""

from functools import cache

import numpy as np

from gpullm.graph import Tensor, constant, ops
from gpullm.models.architectures.llama import Llama
from gpullm.models.architectures.mistral3 import with_temperature
from gpullm.models.experts import SIGMOID
from gpullm.models.layers import Layer
from gpullm.models.rope import NoPe

EXPERTS_WITHOUT_QK_NORM = 128
"""No key says that Maverick has none, so its number of experts does."""


class Llama4(Llama):
    """An MoE Llama whose RoPE layers attend within chunks, and whose every fourth layer sees all with NoPE.

    An expert's weight multiplies its input. `attention.sliding_window` is the length of a chunk, or 0 for none.
    """

    defaults = {
        **{"attention.sliding_window": 8192, "attention.sliding_window_pattern": 4},
        **{"attention.temperature_scale": 0.1, "attention.temperature_length": 8192},
        **{"expert_gating_func": SIGMOID, "expert_weights_norm": False},
    }

    def prepare(self) -> None:
        """Make the weight of the QK-norm, which changes nothing, one leaf for all graphs."""
        self._ones = cache(lambda size: constant(np.ones(size, np.float32), name="ones"))

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        growth = self.settings.real("attention.temperature_scale")
        if not self.has_rope(layer):
            q = with_temperature(q, layer, growth, self.settings.integer("attention.temperature_length"), first=1)
            return layer.attend(q, k, v, rope=NoPe())
        if layer.experts != EXPERTS_WITHOUT_QK_NORM:
            # The norm follows RoPE, which changes no length. Before it, and with a weight, it joins RoPE's kernel.
            ones = self._ones(layer.head_size)
            q, k = (ops.rms_norm(heads, epsilon=layer.epsilon) * ones for heads in (q, k))
        return layer.attend(q, k, v, rope=self.rope(layer), is_chunked=True)

    def has_rope(self, layer: Layer) -> bool:
        """Return whether a layer has RoPE. Older files do not say, and in them it goes with the chunks."""
        if flags := self.settings.flags("attention.rope_pattern"):
            return flags[layer.index]
        return bool(layer.window) or not self.settings.integer("attention.sliding_window", minimum=0)

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        step = self.settings.integer("interleave_moe_layer_step", minimum=0)
        if not step or (layer.index + 1) % step:
            return layer.gated_ffn(x, ops.swiglu)
        router = layer.router(x)
        results = layer.gated(router.weigh_inputs(x), ops.swiglu, "_exps", layer.expert_size, router.route)
        return router.add_up(results) + layer.shared_expert(x, ops.swiglu)


MODEL = Llama4
