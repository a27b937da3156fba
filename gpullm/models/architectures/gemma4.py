"""Gemma 4's text models: the dense and MoE models, and the small ones with per-layer embeddings."""

from dataclasses import replace
from functools import partial

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.models.architectures.gemma2 import Gemma2
from gpullm.models.layers import Layer, split_heads
from gpullm.models.model import run_blocks
from gpullm.models.rope import FACTORS
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class Gemma4(Gemma2):
    """A Gemma whose full-attention layers have larger heads, and whose last layers may share earlier KV caches."""

    defaults = {"attention.scale": 1, "rope.freq_base_swa": 10000}
    scales_local_rope = False

    def prepare(self) -> None:
        """Find which layers have their own KV cache. Images are causal only in the models with per-layer embeddings."""
        self._input_size = self.settings.integer("embedding_length_per_layer_input", 0, minimum=0)
        self.has_non_causal_images = not self._input_size
        if FACTORS not in self.weights:  # which makes the larger heads rotate only their first pairs
            raise ModelError(f"the tensor {FACTORS} is missing")
        sharing = self.settings.integer("attention.shared_kv_layers", 0, minimum=0, maximum=self.layers - 1)
        self.kv_layers = self.layers - sharing
        for index in range(self.kv_layers, self.layers):  # some files keep those layers' unused K and V
            self.weights.skip(f"blk.{index}.attn_k", f"blk.{index}.attn_v")

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        """Run all blocks, with the per-layer embeddings if the model has them."""
        inputs = self.layer_inputs(x, replace(top, index=0), self._input_size) if self._input_size else None
        return run_blocks(partial(self.block, inputs=inputs), x, top, self.layers)

    def layer_inputs(self, x: Tensor, first: Scope, size: int) -> Tensor:
        """Return the per-layer embeddings, `[tokens, layers, size]`.

        They combine a second embedding table with a projection of the first. Input vectors count as the padding token.
        """
        table = replace(first, index=EMBEDDING).matrix("per_layer_token_embd", self.vocabulary, self.layers * size)
        looked_up = split_heads(ops.scale(ops.get_rows(table, first.batch.tokens), size**0.5), size)
        projected = ops.scale(first.linear(x, "per_layer_model_proj", self.layers * size), self.hidden_size**-0.5)
        return ops.scale(first.rms_norm(split_heads(projected, size), "per_layer_proj_norm") + looked_up, 2**-0.5)

    def block(self, x: Tensor, layer: Layer, inputs: Tensor | None = None) -> Tensor:
        """Run a Gemma 2 block, then add this layer's embedding from `inputs` and apply its output scale."""
        x = super().block(x, layer)
        if inputs:
            gated = ops.geglu(layer.linear(x, "inp_gate", inputs.width), inputs[:, layer.index])
            x = x + layer.rms_norm(layer.linear(gated, "proj"), "post_norm")
        return x * layer.table("layer_output_scale.weight", 1) if layer.has("layer_output_scale") else x

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Attend with normalized Q, K and V. A layer with no V matrix uses its K projection as V too."""
        projected = layer.qkv(x) if layer.has("attn_v") or layer.has("attn_qkv") else ()
        q = layer.rms_norm(projected[0] if projected else layer.project(x, "attn_q", layer.heads), "attn_q_norm")
        if layer.index >= self.kv_layers:
            return layer.attend_again(self.kv_source_layer(layer), q, rope=self.rope(layer))
        k, v = projected[1:] or [layer.project(x, "attn_k", layer.kv_heads)] * 2
        k, v = layer.rms_norm(k, "attn_k_norm"), ops.rms_norm(v, epsilon=layer.epsilon)
        # Unlike Gemma 3's, the layers with full attention stay causal within an image.
        return layer.attend(q, k, v, rope=self.rope(layer), sees_whole_images=bool(layer.window))

    def kv_source_layer(self, layer: Layer) -> int:
        """Return the index of the last layer that has a KV cache, and the same window and KV heads as `layer`."""
        for earlier in (Layer.of(layer, index) for index in reversed(range(self.kv_layers))):
            if (earlier.window, earlier.kv_heads) == (layer.window, layer.kv_heads):
                return earlier.index
        raise ModelError(f"{self.settings.name('attention.shared_kv_layers')} leaves layer {layer.index} no cache")

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the dense feed-forward, and in an MoE model add the experts' output to it."""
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
