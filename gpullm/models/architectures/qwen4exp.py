"""Qwen3.8-Flash-Next's text model."""

from functools import partial

from gpullm.errors import ModelError, UnsupportedError
from gpullm.graph import Tensor, ops
from gpullm.models.architectures.qwen35moe import Qwen35Moe
from gpullm.models.hyper_connections import collapse, connect, stream_norm
from gpullm.models.indexer import Indexer
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.mtp import MtpHead
from gpullm.models.ngrams import NgramEmbedding
from gpullm.models.scope import Scope


class StreamsHead(MtpHead):
    """An MTP head that takes all of the model's residual streams, and joins the embedding to each."""

    @property
    def hidden_size(self) -> int:
        return self.model.streams * self.model.hidden_size

    def hidden_state(self, residual: Tensor, top: Scope) -> Tensor:
        return residual

    def normalized(self, hidden: Tensor, layer: Layer) -> Tensor:
        return join_heads(stream_norm(split_heads(hidden, layer.hidden_size), layer, "nextn.hnorm"))

    def block(self, embedded: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        embedded, streams = layer.rms_norm(embedded, "nextn.enorm"), split_heads(hidden, layer.hidden_size)
        joined = (ops.concat([embedded, streams[:, at]], axis=1) for at in range(self.model.streams))
        return self.source.block(ops.concat([layer.linear(x, "nextn.eh_proj") for x in joined], axis=1), layer)

    def finish(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        return x, collapse(split_heads(x, layer.hidden_size), layer, "nextn.hc_head")


class Qwen4Exp(Qwen35Moe):
    """A Qwen 3.5 MoE with four residual streams, block-sparse attention, and hashed n-gram embeddings.

    Between blocks, a token's streams lie side by side in one row.
    """

    mtp = StreamsHead

    def prepare(self) -> None:
        super().prepare()
        self.streams = self.settings.integer("hyper_connection.count", minimum=2, maximum=64)
        self._indexer = Indexer.read(self.settings)
        layers, name = self.settings.integers("ple.layers"), self.settings.name("ple.layers")
        if len(layers) > 1:
            raise UnsupportedError(f"{name} has {len(layers)} layers, and the file can have a table for only one")
        if not set(layers) <= set(range(self.layers)):
            raise ModelError(f"{name} must be below {self.layers}")
        sizes = self.streams * self.hidden_size, self.vocabulary
        self._ngrams = {at: NgramEmbedding(self.settings, self.weights, at, *sizes) for at in layers}

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        return super().stack(ops.concat([x] * self.streams, axis=1), top)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        x = split_heads(x, self.hidden_size)
        if ngrams := self._ngrams.get(layer.index):
            x = ngrams(x, layer)
        mix = self.delta_net if self.is_recurrent(layer) else self.sparse_attention
        x = connect(x, layer, "hc_attn", partial(mix, layer=layer))
        return join_heads(connect(x, layer, "hc_ffn", partial(self.feed_forward, layer=layer)))

    def sparse_attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply Qwen 3.5's attention to the keys that the indexer selects."""
        return self.attention(x, layer, self._indexer(x, layer, self.rope(layer)))

    def delta_gate(self, gate: Tensor, y: Tensor) -> Tensor:
        return ops.sigmoid(gate) * y

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        return collapse(split_heads(x, self.hidden_size), top, "output_hc")


MODEL = Qwen4Exp
