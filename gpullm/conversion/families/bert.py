"""Converters for BERT and the encoders that descend from it, as embedders and as rerankers."""

from collections.abc import Collection
from functools import cached_property
from typing import ClassVar

import numpy as np
from gguf import PoolingType

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import Checkpoint
from gpullm.models.architectures.modern_bert import CLASSIFIER_ACTIVATIONS, GATES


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
    head: ClassVar[Collection[str]] = ("cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias")
    """The tensors that a reranker must have."""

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
            for name in [name for name in tensors if name.startswith("cls.")]:
                del tensors[name]
        elif self.pooling != PoolingType.RANK or not set(self.head) <= set(tensors):
            raise ModelError(
                "a reranker has a pooler, a classifier, and ForSequenceClassification in its architectures"
            )


class Roberta(Bert):
    """The converter for RoBERTa and XLM-R, whose positions are counted from after the padding token's id.

    Their classifier has a dense layer of its own in the place of the pooler.
    """

    model_types = {"roberta": {}, "xlm-roberta": {}, "camembert": {}}
    renames = {r"^roberta\.": "", r"^classifier\.dense\.": "cls.", r"^classifier\.out_proj\.": "cls.output."}
    redundant = rf"{Bert.redundant}|pooler\."
    skipped = {r"^lm_head\.": "the head for pre-training"}

    @property
    def first_position(self) -> int:
        """The row of the position table that a text's first token has."""
        return self.config.integer("pad_token_id", 1, minimum=0) + 1

    def settings(self) -> Keys:
        positions = self.config.integer("max_position_embeddings", minimum=self.first_position + 1)
        return super().settings() | {"context_length": positions - self.first_position}

    def tokenizer(self) -> Keys:
        return super().tokenizer() | {"ggml.token_type_count": 1}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "position_embd.weight":
            tensor.require(tensor.rows == (count := self.config.integer("max_position_embeddings")), f"{count} rows")
            tensor = tensor.take(np.arange(self.first_position, count))
        elif name == "token_types.weight":  # their tokenizers give both texts of a pair the first type
            tensor = tensor.take(np.arange(1))
        return {name: tensor}


class MpNet(Roberta):
    """The converter for MPNet: a RoBERTa with T5's relative position bias, which llama.cpp's `bert` cannot load."""

    model_types = {"mpnet": {}}
    fixed = {**Roberta.fixed, "relative_attention_num_buckets": [32]}  # which transformers takes it to be
    renames = {
        **Roberta.renames,
        r"^mpnet\.": "",
        r"attention\.attn\.q\.": "attention.self.query.",
        r"attention\.attn\.k\.": "attention.self.key.",
        r"attention\.attn\.v\.": "attention.self.value.",
        r"attention\.attn\.o\.": "attention.output.dense.",
        r"attention\.LayerNorm": "attention.output.LayerNorm",
    }
    redundant = rf"{Roberta.redundant}|relative_attention_bias"  # which `tensors` adds
    first_position = 2  # whatever config.json says

    def settings(self) -> Keys:
        return super().settings() | {"attention.relative_buckets_count": 32}

    def tensors(self, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
        name = "encoder.relative_attention_bias.weight"
        bias = self.stored(checkpoint, name if name in checkpoint.shapes else f"mpnet.{name}")
        return super().tensors(checkpoint) | {"blk.0.attn_rel_b.weight": bias}


class ModernBert(Bert):
    """The converter for ModernBERT. Its classifier shares the first layers of the head for pre-training."""

    architecture = "modern-bert"
    model_types = {
        "modernbert": {
            **{"rope_theta": 160_000.0, "local_rope_theta": 10_000.0, "local_attention": 128, "norm_eps": 1e-5},
            **{"hidden_activation": "gelu", "classifier_activation": "gelu", "classifier_pooling": "cls"},
        }
    }
    fixed = {
        "hidden_activation": list(GATES),
        "classifier_activation": list(CLASSIFIER_ACTIVATIONS),
        "classifier_pooling": ["cls", "mean"],
    }
    aliases = {"global_rope_theta": "rope_theta"}
    rope_scalings = ("default",)
    renames = {r"^model\.": "", r"^classifier\.": "cls.output."}
    skipped = {r"^decoder\.": "the head for pre-training"}
    head = ("cls.weight", "cls.norm.weight", "cls.output.weight", "cls.output.bias")

    def settings(self) -> Keys:
        config, period = self.config, self.config.integer("global_attn_every_n_layers", 3)
        sliding = [index % period > 0 for index in range(self.layers)]
        is_periodic = "layer_types" not in config or self.layers_of_type("sliding_attention", period) == sliding
        return super().settings() | {
            **self.rope.keys(),
            "rope.freq_base_swa": self.rope.sliding.positive("rope_theta", config.positive("local_rope_theta")),
            "attention.layer_norm_epsilon": config.positive("norm_eps"),
            "attention.sliding_window": config.integer("local_attention"),
            "attention.sliding_window_pattern": period if is_periodic else self.layers_of_type("sliding_attention", 1),
            "hidden_activation": config.text("hidden_activation"),
            "classifier.activation": config.text("classifier_activation"),
            "classifier.pooling_type": PoolingType[config.text("classifier_pooling").upper()].value,
        }

    def tokenizer(self) -> Keys:
        return self.vocabulary.keys()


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
    loaded_names = {
        **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
        **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
        "self_attn.o_proj": "attn_output",
    }

    def settings(self) -> Keys:
        if self.pooling == PoolingType.RANK:
            raise UnsupportedError("GGUF's nomic-bert has no classifier")
        return super().settings() | self.rope.keys()
