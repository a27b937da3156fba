"""ModernBERT, as embedders and as rerankers: gte-modernbert, Granite Embedding R2, mmBERT and others."""

from gguf import PoolingType

from gpullm.graph import Tensor, ops
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.model import Model
from gpullm.models.scope import Scope

GATES = {"gelu": ops.geglu_erf, "gelu_new": ops.geglu, "gelu_pytorch_tanh": ops.geglu, "silu": ops.swiglu}
CLASSIFIER_ACTIVATIONS = {"gelu": ops.gelu_erf, "silu": ops.silu, "tanh": ops.tanh}


class ModernBert(Model):
    """A pre-norm encoder with RoPE and GeGLU. Two layers in three have a sliding window, centered on its token."""

    defaults = {
        "attention.causal": False,
        "attention.sliding_window_pattern": 3,
        "attention.full_layer_first": True,
        "rope.freq_base_swa": 10000,
    }

    def prepare(self) -> None:
        """Read the activations and the classifier's pooling, which embedders' files state too."""
        settings, mean, first = self.settings, PoolingType.MEAN.value, PoolingType.CLS.value
        self.gate = settings.choice("hidden_activation", GATES, "gelu")
        self.classifier_activation = settings.choice("classifier.activation", CLASSIFIER_ACTIVATIONS, "gelu")
        self.classifies_mean = settings.integer("classifier.pooling_type", mean, maximum=first) == mean
        # llama.cpp's converter writes config.json's `norm_eps` under this name.
        settings.defaults["attention.layer_norm_epsilon"] = settings.positive("attention.layer_norm_rms_epsilon", 1e-5)
        if "cls.output.weight" not in self.weights:
            self.weights.skip("cls.")  # what llama.cpp's converter keeps of the head for pre-training

    def embed(self, front: Scope) -> Tensor:
        """Normalize the embeddings. That is the first block's norm too."""
        return front.layer_norm(super().embed(front), "token_embd_norm")

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        normed = layer.layer_norm(x, "attn_norm") if layer.index or layer.has("attn_norm") else x
        x = x + layer.linear(layer.attend(*layer.qkv(normed), rope=self.rope(layer)), "attn_output")
        return x + layer.fused_ffn(layer.layer_norm(x, "ffn_norm"), self.gate)

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        return top.layer_norm(x, "output_norm")

    def pooled(self, chosen: Tensor, final: Tensor, top: Scope) -> Tensor:
        """Return each text's mean, if that is what the classifier reads in place of the CLS token."""
        if not self.classifies_mean:
            return chosen
        return join_heads(top.batch.text_means(split_heads(final, Layer.of(top, 0).head_size)))

    def scores(self, x: Tensor, top: Scope) -> Tensor | None:
        """Return the classifier's logits for each pair of texts, or None for an embedder."""
        if not top.has("cls.output"):
            return None
        return top.head(top.layer_norm(self.classifier_activation(top.linear(x, "cls")), "cls.norm"), "cls.output")


MODEL = ModernBert
