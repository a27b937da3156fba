"""The encoders, and T5."""

from dataclasses import dataclass, replace
from functools import partial

from bench.shapes import Gemma2, Shape, biased
from tests.models.rows import (
    HIDDEN_SIZE,
    Row,
    WithLayerNorms,
    narrow,
    sized,
    ungated_ffn,
)


@dataclass(frozen=True)
class NomicBert(WithLayerNorms):
    architecture = "nomic-bert"

    tied: bool = True
    token_types: int = 2

    def keys(self):
        return super().keys() | {"attention.causal": False}

    def tokenizer(self):
        """Return a WordPiece vocabulary with each ASCII character, both at the start of a word and within one."""
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens += [start + chr(code) for start in ("▁", "") for code in range(33, 127)]
        roles = ("padding", "unknown", "bos", "seperator", "mask")  # as GGUF spells them
        return {
            "model": "bert",
            "tokens": tokens + [f"▁w{index}" for index in range(len(tokens), self.vocabulary)],
            "token_type": [3] * len(roles) + [1] * (self.vocabulary - len(roles)),
            "token_type_count": self.token_types,
            **{f"{role}_token_id": token for token, role in enumerate(roles)},
        }

    def ends(self):
        return biased(self.vectors("token_embd_norm")) | {"token_types": (self.token_types, self.width)}

    def block(self, index):
        return biased(self.vectors("attn_output_norm", "layer_output_norm")) | self.fused_attention() | self.ffn()


class Bert(NomicBert):
    architecture = "bert"

    def ends(self):
        return super().ends() | {"position_embd": (self.context, self.width)}

    def block(self, index):
        return biased(self.vectors("attn_output_norm", "layer_output_norm") | self.attention() | ungated_ffn(self))


class ModernBert(NomicBert):
    architecture = "modern-bert"

    def ends(self):
        return self.vectors("token_embd_norm", "output_norm")

    def block(self, index):
        norms = self.vectors("ffn_norm", *["attn_norm"] * (index > 0))
        return norms | self.fused_attention() | ungated_ffn(self) | {"ffn_up": (2 * self.feed_forward, self.width)}


class GemmaEmbedding(Gemma2):
    architecture = "gemma-embedding"

    def block(self, index):
        return super().block(index) | self.head_norms()


@dataclass(frozen=True)
class T5(Shape):
    architecture = "t5"

    decoder_layers: int = 1
    is_gated: bool = True
    buckets: int = 32

    def gain(self, name):
        """Put the attention scale into the Q matrices, since the model applies none itself."""
        return self.head_size**-0.5 if "attn_q" in name else super().gain(name)

    def keys(self):
        return super().keys() | {
            "decoder_block_count": self.decoder_layers,
            "decoder_start_token_id": 0,
            "attention.relative_buckets_count": self.buckets,
        }

    def tokenizer(self):
        return super().tokenizer() | {"add_bos_token": False, "add_eos_token": True}

    def ends(self):
        """Return the final norms and also the blocks, whose names are not the usual ones."""
        attention = {name.removesuffix("utput"): sizes for name, sizes in self.attention().items()}
        attention |= self.vectors("attn_norm")
        encoder = attention | self.vectors("ffn_norm") | (self.ffn() if self.is_gated else ungated_ffn(self))
        decoder = encoder | {f"cross_{name}": sizes for name, sizes in attention.items()}
        shapes = {}
        for stem, block, count in (("enc", encoder, self.layers), ("dec", decoder, self.decoder_layers)):
            shapes |= {f"{stem}.blk.{at}.{name}": sizes for at in range(count) for name, sizes in block.items()}
            shapes |= {f"{stem}.blk.0.attn_rel_b": (self.buckets, self.heads), **self.vectors(f"{stem}.output_norm")}
        return shapes

    def block(self, index):
        return {}


_bert = sized(Bert, kv_heads=4)
_t5 = partial(narrow, T5, kv_heads=2)
_AS_LLAMA_CPP = {"hidden_activation": "gelu_new"}  # which it runs whatever the file says
_CLASSIFIER = {
    "cls.weight": (HIDDEN_SIZE, HIDDEN_SIZE),
    "cls.bias": (HIDDEN_SIZE,),
    "cls.output.weight": (1, HIDDEN_SIZE),
}

ROWS = {
    "bert": Row(_bert, _AS_LLAMA_CPP | {"pooling_type": 1}, task="vectors"),
    # llama.cpp gives both texts of a pair the first token type, so they can be compared only where there is one.
    "bert-reranker": Row(
        replace(_bert, token_types=1),
        _AS_LLAMA_CPP | {"pooling_type": 4},
        _CLASSIFIER | {"cls.output.bias": (1,)},
        "scores",
    ),
    "nomic-bert": Row(sized(NomicBert, kv_heads=4), {"pooling_type": 1, "rope.freq_base": 1e3}, {}, "vectors"),
    # Their windows reach 2 tokens to each side, since the texts are short.
    "modern-bert": Row(
        sized(ModernBert, kv_heads=4, window=4),
        {"pooling_type": 4, "rope.freq_base": 1e3, "rope.freq_base_swa": 10.0},
        {"cls.norm.weight": (HIDDEN_SIZE,), "cls.weight": (HIDDEN_SIZE, HIDDEN_SIZE)}
        | {"cls.output.weight": (1, HIDDEN_SIZE), "cls.output.bias": (1,)},
        "scores",
    ),
    "gemma-embedding": Row(
        narrow(GemmaEmbedding, tied=True, window=4),
        {"pooling_type": 1, "attention.sliding_window_pattern": 2, "rope.freq_base": 1e6}
        | {
            "dense_2_feat_in": HIDDEN_SIZE,
            "dense_2_feat_out": 96,
            "dense_3_feat_in": 96,
            "dense_3_feat_out": HIDDEN_SIZE,
        },
        {"dense_2.weight": (96, HIDDEN_SIZE), "dense_3.weight": (HIDDEN_SIZE, 96)},
        "vectors",
    ),
    "t5": Row(_t5(decoder_layers=2)),
    "t5-relu": Row(
        _t5(3, decoder_layers=1, is_gated=False, tied=True, buckets=8),
        {"gpullm.converter_version": 2},  # which says that the scale is in the last norm, as llama.cpp takes it to be
        extras={"enc.blk.2.attn_rel_b.weight": (8, 2), "dec.blk.0.cross_attn_rel_b.weight": (8, 2)},
    ),
}
