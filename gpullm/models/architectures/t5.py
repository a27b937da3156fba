"""T5, Flan-T5 and related models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.models.adapters import AdapterSlot
from gpullm.models.decoder import Decoder
from gpullm.models.distances import MAX_DISTANCE, relative_position_bias, suited
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.layers import Layer
from gpullm.models.model import Forward, run_blocks
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class T5(Decoder):
    """An encoder-decoder with cross-attention. Positions enter only through a learned relative position bias."""

    defaults = {"attention.scale": 1}

    def prepare(self) -> None:
        """Read the decoder's settings, and decide whether its output needs scaling."""
        if not self.is_causal:
            raise ModelError(f"{self.settings.name('attention.causal')} is false, but a decoder is causal")
        self.encoder_layers = self.layers
        self.layers = self.settings.integer("decoder_block_count", self.layers, maximum=4096)
        self.start_token = self.settings.integer("decoder_start_token_id", 0, minimum=0, maximum=self.vocabulary - 1)
        self.weights.skip("dec.blk.0.cross_attn_rel_b.")  # the first checkpoints have it, and never read it
        # The first T5 ties its output to its embedding, and scales it. Our converter puts that scale in the last norm.
        # T5 1.1 has a gated feed-forward and no scale, even where transformers has tied its matrices.
        is_first = "dec.blk.0.ffn_gate.weight" not in self.weights
        self.scales_output = (
            is_first and "gpullm.converter_version" not in self.metadata and self._output_equals_embedding()
        )

    def encode(self, batch: ForwardBatch, adapters: Sequence[AdapterSlot] = ()) -> Forward:
        top = Scope(self.settings, self.weights, adapters, batch=batch, index=self.layers)
        x = self.embed(replace(top, index=EMBEDDING))
        hidden_states = self.run(self.encoder_block, x, top, self.encoder_layers, "enc.blk")
        source = top.rms_norm(hidden_states[-1], "enc.output_norm")
        for layer in (Layer.of(top, index, "dec.blk") for index in range(self.layers)):
            k, v = (layer.project(source, name, layer.kv_heads) for name in ("cross_attn_k", "cross_attn_v"))
            layer.store_cross(k, v)
        return Forward(hidden_states, source, None, None)

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        return self.run(self.block, x, top, self.layers, "dec.blk")

    def run(self, block: Callable[..., Tensor], x: Tensor, top: Scope, count: int, stem: str) -> list[Tensor]:
        """Run the encoder's or the decoder's blocks, and return the residual stream after each.

        Layers with no position bias use the first layer's. An encoder layer goes on the device of its decoder layer.
        """
        bias = partial(
            relative_position_bias, distances=top.batch.distances(MAX_DISTANCE), bidirectional=stem == "enc.blk"
        )
        first = bias(Layer.of(top, 0, stem))

        def biased_block(x: Tensor, layer: Layer) -> Tensor:
            placed = replace(layer, index=min(layer.index, self.layers - 1))
            return block(x, placed, bias(placed) if layer.index and layer.has("attn_rel_b") else first)

        return run_blocks(biased_block, x, top, count, stem)

    def encoder_block(self, x: Tensor, layer: Layer, bias: Tensor) -> Tensor:
        """Return the residual stream after one encoder block."""
        return self.feed_forward(self.attention(x, layer, bias), layer)

    def block(self, x: Tensor, layer: Layer, bias: Tensor | None = None) -> Tensor:
        x = self.attention(x, layer, bias)
        q = layer.project(layer.rms_norm(x, "cross_attn_norm"), "cross_attn_q", layer.heads)
        return self.feed_forward(x + layer.linear(layer.attend_cross(q), "cross_attn_o"), layer)

    def attention(self, x: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
        """Add self-attention to the residual stream."""
        q, k, v = layer.qkv(layer.rms_norm(x, "attn_norm"))
        return x + layer.linear(layer.attend(q, k, v, rope=None, bias=suited(bias, layer)), "attn_o")

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Add the feed-forward to the residual stream: GeGLU if the file has a gate, or else ReLU."""
        normed = layer.rms_norm(x, "ffn_norm")
        return x + (layer.gated_ffn(normed, ops.geglu) if layer.has("ffn_gate") else layer.ffn(normed, ops.relu))

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        x = top.rms_norm(x, "dec.output_norm")
        return ops.scale(x, self.hidden_size**-0.5) if self.scales_output else x

    def _output_equals_embedding(self) -> bool:
        """Return whether the LM head is the embedding. A file may store it twice, and in two formats."""
        if self.is_tied:
            return True
        shape, rows = (self.vocabulary, self.hidden_size), range(min(self.vocabulary, 64))
        embedding, output = (
            self.weights.some_rows(f"{name}.weight", *shape, rows=rows) for name in ("token_embd", "output")
        )
        with np.errstate(all="ignore"):
            return bool(np.linalg.norm(output - embedding) < 0.5 * np.linalg.norm(embedding))


MODEL = T5
