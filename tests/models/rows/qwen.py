"""The Qwen models."""

from functools import partial

from bench.shapes import Qwen3, Qwen3Moe, Qwen4Exp, Qwen35, Qwen35Moe, Shape, biased
from tests.models.rows import (
    EXPERTS,
    HIDDEN_SIZE,
    YARN,
    Row,
    narrow,
    sized,
)


class Qwen2(Shape):
    architecture = "qwen2"

    def block(self, index):
        return super().block(index) | biased({name: self.attention()[name] for name in ("attn_q", "attn_k", "attn_v")})


class Qwen3Vl(Qwen3):
    architecture = "qwen3vl"

    def keys(self):
        return super().keys() | {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1}


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    architecture = "qwen3vlmoe"


class Qwen3Next(Qwen35Moe):
    """Its first layer has the fused input matrix of the first published files."""

    architecture = "qwen3next"

    def keys(self):
        return super().keys() | {"rope.dimension_sections": None}

    def block(self, index):
        tensors = super().block(index)
        if tensors.pop("ssm_alpha", None):
            tensors["ssm_ba"] = 2 * tensors.pop("ssm_beta")[0], self.width
        if index == 0:
            tensors["ssm_in"] = tensors.pop("attn_qkv")[0] + tensors.pop("attn_gate")[0], self.width
        return tensors


hybrid = partial(sized, head_size=32, state_size=32, state_heads=4, state_key_heads=2)

# Past 11 tokens, the indexer has to choose.
SPARSE = {"rank": 32, "indexer_size": 32, "budget": 8, "ngram_layer": 0, "ngram_heads": 4, "ngram_rows": 101}

ROWS = {
    "qwen2": Row(sized(Qwen2), YARN),
    "qwen3": Row(narrow(Qwen3)),
    "qwen3-embedder": Row(
        narrow(Qwen3, tied=True),
        {"pooling_type": 3, "embedding_length_out": 96},
        {"dense_2.weight": (96, HIDDEN_SIZE), "dense_2.bias": (96,)},
        "vectors",
    ),
    "qwen3-reranker": Row(
        narrow(Qwen3, tied=True),
        {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
        {"cls.output.weight": (2, HIDDEN_SIZE)},
        "scores",
    ),
    "qwen3moe": Row(narrow(Qwen3Moe, **EXPERTS)),
    "qwen3vl": Row(narrow(Qwen3Vl)),
    "qwen3vlmoe": Row(narrow(Qwen3VlMoe, **EXPERTS)),
    "qwen35": Row(hybrid(Qwen35, 4)),
    "qwen35moe": Row(hybrid(Qwen35Moe, 3, period=2, **EXPERTS)),
    "qwen4exp": Row(hybrid(Qwen4Exp, 2, period=2, **EXPERTS, **SPARSE)),
    "qwen3next": Row(hybrid(Qwen3Next, 3, period=2, **EXPERTS)),
}
