"""BERT, RoBERTa, XLM-R and MPNet, as embedders and as cross-encoders: MiniLM, BGE, E5 and others."""

from functools import partial

from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, ops
from gpullm.models.distances import MAX_DISTANCE, relative_position_bias, suited
from gpullm.models.layers import Layer
from gpullm.models.model import Model, run_blocks
from gpullm.models.scope import Scope

_ACTIVATIONS = {"gelu": ops.gelu_erf, "gelu_new": ops.gelu, "gelu_pytorch_tanh": ops.gelu}


class Bert(Model):
    """A bidirectional encoder with learned positions and a layer norm after each half of a block."""

    defaults = {"attention.causal": False}

    def prepare(self) -> None:
        """Limit the context to the position table, and refuse a classifier that has no pooler."""
        self.longest_context = self.trained_context
        if "cls.output.weight" in self.weights and "cls.weight" not in self.weights:
            raise UnsupportedError(
                "the classifier lacks its pooler, which llama.cpp's converter drops, so its scores would be wrong; "
                "load the checkpoint itself, or convert it with `gpullm convert`"
            )

    def embed(self, front: Scope) -> Tensor:
        """Add the position and token type embeddings, and normalize the sum."""
        x = self.with_positions(super().embed(front), front)
        if front.has("token_types"):
            kinds = self.weights.rows("token_types.weight")
            types = front.table("token_types.weight", kinds, self.hidden_size)
            # RoBERTa has one type for both texts of a pair.
            x = x + (ops.get_rows(types, front.batch.token_types) if kinds > 1 else types)
        return front.layer_norm(x, "token_embd_norm")

    def with_positions(self, x: Tensor, front: Scope) -> Tensor:
        """Add the learned position embeddings."""
        return x + self.learned_positions(front)

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        """Run all blocks. In MPNet they share a relative position bias, which is T5's."""
        if not (first := Layer.of(top, 0)).has("attn_rel_b"):
            return super().stack(x, top)
        bias = relative_position_bias(first, top.batch.distances(MAX_DISTANCE), bidirectional=True)
        return run_blocks(partial(self.block, bias=bias), x, top, self.layers)

    def block(self, x: Tensor, layer: Layer, bias: Tensor | None = None) -> Tensor:
        x = layer.layer_norm(
            x + layer.linear(self.attention(x, layer, suited(bias, layer)), "attn_output"), "attn_output_norm"
        )
        return layer.layer_norm(x + self.feed_forward(x, layer), "layer_output_norm")

    def attention(self, x: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
        """Return the self-attention's result before its output projection."""
        return layer.attend(*layer.qkv(x), rope=None, bias=bias)

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the feed-forward. These models are trained with the exact GELU, which llama.cpp approximates."""
        return layer.ffn(x, self.settings.choice("hidden_activation", _ACTIVATIONS, "gelu"))

    def scores(self, x: Tensor, top: Scope) -> Tensor | None:
        """Return the classifier's logits for each pair of texts, from its pooled CLS token, or None for an embedder."""
        return top.head(ops.tanh(top.linear(x, "cls")) if top.has("cls") else x, "cls.output")


MODEL = Bert
