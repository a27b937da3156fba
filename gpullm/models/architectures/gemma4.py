"""Gemma 4, for text: dense, with experts, or small and with an embedding for each layer."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, constant, ops
from gpullm.models.architectures.gemma2 import Gemma2
from gpullm.models.layers import Layer, split_heads
from gpullm.models.model import run_blocks
from gpullm.models.rope import FACTORS
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class Gemma4(Gemma2):
    """Layers that see everything have wider heads, and the last layers may read the caches of earlier ones."""

    defaults = {"attention.scale": 1, "rope.freq_base_swa": 10000}
    scales_local_rope = False

    def prepare(self) -> None:
        if FACTORS not in self.weights:  # by which the wider heads turn only their first pairs
            raise ModelError(f"the tensor {FACTORS} is missing")
        sharing = self.settings.integer("attention.shared_kv_layers", 0, minimum=0, maximum=self.layers - 1)
        self.caching = self.layers - sharing
        for index in range(self.caching, self.layers):  # some files keep the weights that those layers were born with
            self.weights.skip(f"blk.{index}.attn_k", f"blk.{index}.attn_v")

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        size = self.settings.integer("embedding_length_per_layer_input", 0, minimum=0)
        inputs = self.layer_inputs(x, replace(top, index=0), size) if size else None
        return run_blocks(partial(self.block, inputs=inputs), x, top, self.layers)

    def layer_inputs(self, x: Tensor, first: Scope, size: int) -> Tensor:
        """`[tokens, layers, size]`, half from a second embedding and half from the first. Vectors count as padding."""
        table = replace(first, index=EMBEDDING).matrix("per_layer_token_embd", self.vocabulary, self.layers * size)
        tokens = constant(np.zeros(1, np.int32)) if first.batch.vectors else first.batch.tokens
        looked_up = split_heads(ops.scale(ops.get_rows(table, tokens), size**0.5), size)
        projected = ops.scale(first.linear(x, "per_layer_model_proj", self.layers * size), self.hidden_size**-0.5)
        return ops.scale(first.rms_norm(split_heads(projected, size), "per_layer_proj_norm") + looked_up, 2**-0.5)

    def block(self, x: Tensor, layer: Layer, inputs: Tensor | None = None) -> Tensor:
        x = super().block(x, layer)
        if inputs:
            gated = ops.geglu(layer.linear(x, "inp_gate", inputs.width), inputs[:, layer.index])
            x = x + layer.rms_norm(layer.linear(gated, "proj"), "post_norm")
        return x * layer.table("layer_output_scale.weight", 1) if layer.has("layer_output_scale") else x

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        projected = layer.qkv(x) if layer.has("attn_v") or layer.has("attn_qkv") else ()
        q = layer.rms_norm(projected[0] if projected else layer.project(x, "attn_q", layer.heads), "attn_q_norm")
        if layer.index >= self.caching:
            return layer.attend_again(self.cache_for(layer), q, rope=self.rope(layer))
        k, v = projected[1:] or [layer.project(x, "attn_k", layer.kv_heads)] * 2
        k, v = layer.rms_norm(k, "attn_k_norm"), ops.rms_norm(v, epsilon=layer.epsilon)
        return layer.attend(q, k, v, rope=self.rope(layer))

    def cache_for(self, layer: Layer) -> int:
        """The last layer of its kind that has one."""
        for earlier in (Layer.of(layer, index) for index in reversed(range(self.caching))):
            if (earlier.window, earlier.kv_heads) == (layer.window, layer.kv_heads):
                return earlier.index
        raise ModelError(f"{self.settings.name('attention.shared_kv_layers')} leaves layer {layer.index} no cache")

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        dense = super().feed_forward(x, layer)
        if not layer.has("ffn_gate_inp"):
            return dense
        # The router's `scale` is the weight of a norm in front of it.
        routed = ops.rms_norm(x, epsilon=layer.epsilon) * layer.table("ffn_gate_inp.scale", self.hidden_size)
        scores = layer.linear(routed, "ffn_gate_inp", self.settings.integer("expert_count"), is_scaled=False)
        sparse = layer.mixture(
            layer.rms_norm(x, "pre_ffw_norm_2"), ops.geglu, ops.scale(scores, self.hidden_size**-0.5)
        )
        return layer.rms_norm(dense, "post_ffw_norm_1") + layer.rms_norm(sparse, "post_ffw_norm_2")


MODEL = Gemma4
