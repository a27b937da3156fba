"""Converters for BERT and Nomic BERT, as embedders and as rerankers."""

from functools import cached_property

from gguf import PoolingType

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError, UnsupportedError

_HEAD = ("cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias")


class Bert(Family):
    """The converter for BERT.

    A classifier reads the pooler's output, so it keeps the pooler as `cls`. An embedder drops it.
    """

    architecture = "bert"
    model_types = {"bert": {}}
    fixed = {"hidden_act": ["gelu"], "position_embedding_type": ["absolute"], "is_decoder": [False]}
    renames = {
        r"^(nomic_)?bert\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^pooler\.dense\.": "cls.",
        r"^classifier\.": "cls.output.",
    }
    redundant = r"embeddings\.(position|token_type)_ids$"
    skipped = {r"^cls\.": "the heads for pre-training"}

    @cached_property
    def pooling(self) -> PoolingType | None:
        if self.saved_class.endswith(("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")):
            raise UnsupportedError(
                f"cannot convert the head of a {self.saved_class}; embedders and rerankers are converted"
            )
        return PoolingType.RANK if self.saved_class.endswith("ForSequenceClassification") else super().pooling

    def settings(self) -> Keys:
        named = self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        labels = [str(named[str(index)]) for index in range(len(named))] if self.pooling == PoolingType.RANK else None
        return self.sizes() | {
            "attention.layer_norm_epsilon": self.config.positive("layer_norm_eps", 1e-12),
            "attention.causal": False,
            "classifier.output_labels": labels,
        }

    def tokenizer(self) -> Keys:
        return super().tokenizer() | {"ggml.token_type_count": self.config.integer("type_vocab_size", 2)}

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        if self.pooling != PoolingType.RANK and "cls.output.weight" not in tensors:
            for name in _HEAD:
                tensors.pop(name, None)
        elif self.pooling != PoolingType.RANK or not set(_HEAD) <= set(tensors):
            raise ModelError(
                "a reranker has a pooler, a classifier, and ForSequenceClassification in its architectures"
            )


class NomicBert(Bert):
    """The converter for Nomic BERT, which has RoPE and SwiGLU, and no classifier."""

    architecture = "nomic-bert"
    model_types = {"nomic_bert": {"rope_theta": 1000.0, "max_position_embeddings": 2048}}
    fixed = {
        "hidden_act": ["silu"],
        "activation_function": ["swiglu"],
        "moe_every_n_layers": [0],
        "rotary_emb_fraction": [1],
        **{key: [False] for key in ("causal", "prenorm", "rotary_emb_interleaved")},
    }
    aliases = {
        "n_layer": "num_hidden_layers",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "layer_norm_epsilon": "layer_norm_eps",
        "max_trained_positions": "max_position_embeddings",
        "rotary_emb_base": "rope_theta",
    }

    def settings(self) -> Keys:
        if self.pooling == PoolingType.RANK:
            raise UnsupportedError("GGUF's nomic-bert has no classifier")
        return super().settings() | self.rope.keys()
