"""The tensor shapes and metadata of the models that benchmarks use. `bench.synthetic` fills in the weights."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

Tensors = dict[str, tuple[int, ...]]
"""Tensor shapes by GGUF name, where `.weight` may be left out."""

Keys = dict[str, Any]


def biased(tensors: Tensors) -> Tensors:
    """Return the tensors with a bias added for each."""
    return tensors | {f"{name}.bias": sizes[:-1] or sizes for name, sizes in tensors.items()}


@dataclass(frozen=True)
class Shape:
    """The sizes of a Llama, and the base class of other architectures' shapes.

    `width` is the hidden size, and `feed_forward` the intermediate size, of each expert if there are experts.
    """

    architecture: ClassVar[str] = "llama"

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    tied: bool = False
    experts: int = 0
    used_experts: int = 0
    head_size: int = 0  # where that is not `width // heads`
    window: int = 0
    has_mtp: bool = False

    def tensors(self) -> Tensors:
        """Return the shape of every tensor, by its full name."""
        shapes = {"token_embd": (self.vocabulary, self.width), **self.ends()}
        shapes |= {f"blk.{at}.{name}": sizes for at in range(self.layers) for name, sizes in self.block(at).items()}
        if self.has_mtp:
            shapes |= {f"blk.{self.layers}.{name}": sizes for name, sizes in self.mtp_head().items()}
        if not self.tied:
            shapes["output"] = self.vocabulary, self.width
        whole = (".bias", ".scale", ".ssm_a", ".ssm_d")
        return {name if name.endswith(whole) else f"{name}.weight": sizes for name, sizes in shapes.items()}

    def metadata(self) -> Keys:
        """Return all metadata, with full key names."""
        keys = {f"{self.architecture}.{key}": value for key, value in self.keys().items() if value is not None}
        tokenizer = {f"tokenizer.ggml.{key}": value for key, value in self.tokenizer().items()}
        return {"general.architecture": self.architecture, **keys, **tokenizer}

    def gain(self, name: str) -> float:
        """Return the factor on a tensor's random values.

        At 1 a matmul's output is as large as its input, so that a fault in any layer shows in the logits.
        """
        if "ssm_out" in name:  # random states are chaotic, and magnify all rounding
            return 0.4
        return self.width**0.5 if name == "token_embd.weight" and not self.tied else 1.0

    def keys(self) -> Keys:
        """Return the architecture's metadata, without its prefix. A value of None leaves the key out."""
        return {
            "block_count": self.layers + self.has_mtp,
            "nextn_predict_layers": int(self.has_mtp) or None,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.key_length": self.head_size or None,
            "attention.value_length": self.head_size or None,
            "attention.sliding_window": self.window or None,
            "expert_count": self.experts or None,
            "expert_used_count": self.used_experts or None,
        }

    def tokenizer(self) -> Keys:
        """Return the keys under `tokenizer.ggml`: a SentencePiece vocabulary with a token for each byte."""
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        return {
            "model": "llama",
            "tokens": tokens + [f"▁w{index}" for index in range(len(tokens), self.vocabulary)],
            "token_type": [2, 3, 3] + [6] * 256 + [1] * (self.vocabulary - len(tokens)),
        }

    def ends(self) -> Tensors:
        """Return the tensors outside the blocks, other than the token embedding and the LM head."""
        return self.vectors("output_norm")

    def block(self, index: int) -> Tensors:
        """Return one block's tensors, without the `blk.N.` prefix."""
        return self.vectors("attn_norm") | self.attention() | self.vectors("ffn_norm") | self.ffn()

    def mtp_head(self, like: int = -1) -> Tensors:
        """Return the tensors of a multi-token prediction head, whose block is like the one with this index."""
        norms = self.vectors("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        return self.block(like % self.layers) | norms | {"nextn.eh_proj": (self.width, 2 * self.width)}

    def attention(self, size: int = 0, kv_heads: int = 0) -> Tensors:
        """Return the Q, K, V and output projections. The arguments replace the head size and the KV heads."""
        size = size or self.head_size or self.width // self.heads
        queries, keys = self.heads * size, ((kv_heads or self.kv_heads) * size, self.width)
        return {"attn_q": (queries, self.width), "attn_k": keys, "attn_v": keys, "attn_output": (self.width, queries)}

    def head_norms(self, size: int = 0) -> Tensors:
        """Return the QK-norm weights."""
        return dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size or self.head_size,))

    def ffn(self) -> Tensors:
        """Return the dense or MoE feed-forward's tensors."""
        if not self.experts:
            return self.gated(self.feed_forward)
        return self.gated(self.feed_forward, "_exps", self.experts) | {"ffn_gate_inp": (self.experts, self.width)}

    def gated(self, size: int, kind: str = "", *stack: int) -> Tensors:
        """Return the gate, up and down matrices whose names end in `kind`. `stack` is the number of experts."""
        up, down = (*stack, size, self.width), (*stack, self.width, size)
        return {f"ffn_gate{kind}": up, f"ffn_up{kind}": up, f"ffn_down{kind}": down}

    def vectors(self, *names: str) -> Tensors:
        """Return a vector of the hidden size for each name."""
        return dict.fromkeys(names, (self.width,))


class Qwen3(Shape):
    """The sizes of a Qwen 3, which adds QK-norm."""

    architecture = "qwen3"

    def block(self, index: int) -> Tensors:
        return super().block(index) | self.head_norms()


class Qwen3Moe(Qwen3):
    """The sizes of a Qwen 3 MoE model."""

    architecture = "qwen3moe"

    def keys(self) -> Keys:
        return super().keys() | {"expert_feed_forward_length": self.feed_forward}


@dataclass(frozen=True)
class Qwen35(Shape):
    """The sizes of a Qwen 3.5. Every `period`-th layer has attention, and the others are Gated DeltaNets."""

    architecture = "qwen35"

    state_size: int = 128
    state_heads: int = 16
    state_key_heads: int = 16
    period: int = 4

    def keys(self) -> Keys:
        pairs = self.head_size // 8
        return super().keys() | {
            "full_attention_interval": self.period,
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [len(range(axis, pairs, 3)) for axis in range(3)] + [0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.state_key_heads,
            "ssm.time_step_rank": self.state_heads,
            "ssm.inner_size": self.state_heads * self.state_size,
        }

    def mtp_head(self, like: int = -1) -> Tensors:
        return super().mtp_head(self.period - 1)

    def block(self, index: int) -> Tensors:
        shared = self.vectors("attn_norm", "post_attention_norm") | self.ffn()
        if not (index + 1) % self.period:
            gated_queries = {"attn_q": (2 * self.heads * self.head_size, self.width)}
            return shared | self.attention() | gated_queries | self.head_norms()
        values = self.state_heads * self.state_size
        channels = values + 2 * self.state_key_heads * self.state_size
        return shared | {
            "attn_qkv": (channels, self.width),
            "attn_gate": (values, self.width),
            "ssm_conv1d": (channels, 4),
            **dict.fromkeys(("ssm_alpha", "ssm_beta"), (self.state_heads, self.width)),
            **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (self.state_heads,)),
            "ssm_norm": (self.state_size,),
            "ssm_out": (self.width, values),
        }


@dataclass(frozen=True)
class DeepSeek2(Shape):
    """The sizes of a DeepSeek V2, with latent attention. `head_size` is a key's size without its rotated part.

    The first layer is dense, and the others have one shared expert beside the routed ones.
    """

    architecture = "deepseek2"

    head_size: int = 128
    value_size: int = 128
    latent_size: int = 512
    rotated_size: int = 64
    query_rank: int = 0  # of the queries' latent, if they have one
    dense_size: int = 0  # the first layer's intermediate size

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.key_length": self.latent_size + self.rotated_size,
            "attention.value_length": self.latent_size,
            "attention.key_length_mla": self.head_size + self.rotated_size,
            "attention.value_length_mla": self.value_size,
            "attention.kv_lora_rank": self.latent_size,
            "attention.q_lora_rank": self.query_rank,
            "rope.dimension_count": self.rotated_size,
            "feed_forward_length": self.dense_size,
            "leading_dense_block_count": 1,
            "expert_feed_forward_length": self.feed_forward,
            "expert_shared_count": 1,
        }

    def block(self, index: int) -> Tensors:
        ffn = self.ffn() | self.gated(self.feed_forward, "_shexp") if index else self.gated(self.dense_size)
        queries, rank = self.heads * (self.head_size + self.rotated_size), self.query_rank
        through_latent = {"attn_q_a": (rank, self.width), "attn_q_a_norm": (rank,), "attn_q_b": (queries, rank)}
        return {
            **self.vectors("attn_norm", "ffn_norm"),
            **(through_latent if rank else {"attn_q": (queries, self.width)}),
            "attn_kv_a_mqa": (self.latent_size + self.rotated_size, self.width),
            "attn_kv_a_norm": (self.latent_size,),
            "attn_k_b": (self.heads, self.latent_size, self.head_size),
            "attn_v_b": (self.heads, self.value_size, self.latent_size),
            "attn_output": (self.width, self.heads * self.value_size),
            **ffn,
        }


class Qwen35Moe(Qwen35):
    """The sizes of a Qwen 3.5 MoE model, whose shared expert is as large as the others."""

    architecture = "qwen35moe"

    def keys(self) -> Keys:
        sizes = dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), self.feed_forward)
        return super().keys() | sizes | {"feed_forward_length": None}

    def ffn(self) -> Tensors:
        return super().ffn() | self.gated(self.feed_forward, "_shexp") | self.vectors("ffn_gate_inp_shexp")


@dataclass(frozen=True)
class Qwen4Exp(Qwen35Moe):
    """The sizes of a Qwen3.8-Flash-Next. Each head of its n-gram table has `ngram_rows` rows, or a few more."""

    architecture = "qwen4exp"

    streams: int = 4
    rank: int = 320
    indexer_heads: int = 4
    indexer_size: int = 128
    budget: int = 2048
    ngram_layer: int = 1
    ngram_heads: int = 16  # half for 2-grams, and half for 3-grams
    ngram_rows: int = 20_000_000

    def keys(self) -> Keys:
        rows = self.ngram_rows + np.arange(self.ngram_heads, dtype=np.uint64)
        return super().keys() | {
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": self.indexer_heads,
            "attention.indexer.key_length": self.indexer_size,
            "attention.indexer.top_k": self.budget,
            "attention.compress_ratios": [0 if (at + 1) % self.period else 4 for at in range(self.layers)]
            + [4] * self.has_mtp,
            **{"ple.layers": [self.ngram_layer], "ple.ngram_size": 3, "ple.heads_per_ngram": self.ngram_heads // 2},
            **{"ple.conv_kernel": 4, "ple.eos_token_id": 2, "ple.head_vocab_sizes": rows},
            "ple.head_offsets": rows.cumsum() - rows,
            "ple.layer_multipliers": np.random.default_rng(0).integers(
                2**63 // self.vocabulary, size=3, dtype=np.uint64
            ),
            "embedding_length_per_layer_input": self.width // self.ngram_heads,
        }

    def ends(self) -> Tensors:
        table = self.ngram_heads * (self.ngram_rows + self.ngram_heads), self.width // self.ngram_heads
        return self._mixer("output_hc") | {"per_layer_token_embd": table}

    def block(self, index: int) -> Tensors:
        tensors = {
            name: sizes
            for name, sizes in super().block(index).items()
            if name not in ("attn_norm", "post_attention_norm")
        }
        channels = self.streams * self.width
        for stem in ("hc_attn", "hc_ffn"):
            tensors |= self._mixer(stem) | {f"{stem}_inject": (self.streams, channels)}
        if not (index + 1) % self.period:
            for kind, heads in ("q", self.indexer_heads), ("k", 1):
                tensors[f"indexer.{kind}_proj"] = heads * self.indexer_size, self.width
                tensors[f"indexer.{kind}_norm"] = (self.indexer_size,)
        if index == self.ngram_layer:
            tensors |= {
                "ple_key": (channels, self.width),
                "ple_value": (self.width, self.width),
                "ple_conv1d": (channels, 4),
            }
            tensors |= {f"ple_norm_{kind}": (channels,) for kind in ("key", "query", "conv")}
        return tensors

    def mtp_head(self, like: int = -1) -> Tensors:
        tensors = super().mtp_head() | self._mixer("nextn.hc_head") | {"nextn.hnorm": (self.streams * self.width,)}
        del tensors["nextn.shared_head_norm"]
        return tensors

    def _mixer(self, stem: str) -> Tensors:
        channels = self.streams * self.width
        return {f"{stem}_norm": (channels,), f"{stem}_down": (self.rank, channels), f"{stem}_up": (channels, self.rank)}


class Gemma2(Shape):
    """The sizes of a Gemma 2, which adds a norm after each half of a block."""

    architecture = "gemma2"

    def block(self, index: int) -> Tensors:
        return super().block(index) | self.vectors("post_attention_norm", "post_ffw_norm")


class Mamba(Shape):
    """The sizes of a Mamba, whose state-space sizes follow from `width`."""

    architecture = "mamba"

    def keys(self) -> Keys:
        sizes = {"conv_kernel": 4, "inner_size": 2 * self.width, "state_size": 16, "time_step_rank": self.width // 16}
        return super().keys() | {f"ssm.{key}": size for key, size in sizes.items()}

    def block(self, index: int) -> Tensors:
        channels, rank = 2 * self.width, self.width // 16
        return biased({"ssm_conv1d": (channels, 4), "ssm_dt": (channels, rank)}) | {
            "attn_norm": (self.width,),
            "ssm_in": (2 * channels, self.width),
            "ssm_x": (rank + 32, channels),
            "ssm_a": (channels, 16),
            "ssm_d": (channels,),
            "ssm_out": (self.width, channels),
        }


@dataclass(frozen=True)
class Mamba2(Shape):
    """The sizes of a Mamba-2, and of those layers in a hybrid. They have twice `width` channels."""

    architecture = "mamba2"

    state_size: int = 128
    state_head_size: int = 64
    groups: int = 8

    def keys(self) -> Keys:
        sizes = {"conv_kernel": 4, "inner_size": 2 * self.width, "state_size": self.state_size}
        sizes |= {"time_step_rank": 2 * self.width // self.state_head_size, "group_count": self.groups}
        return super().keys() | {f"ssm.{key}": size for key, size in sizes.items()}

    def block(self, index: int) -> Tensors:
        return self.vectors("attn_norm") | self.state_space()

    def state_space(self) -> Tensors:
        """Return a Mamba-2 layer's tensors."""
        channels = 2 * self.width
        heads, convolved = channels // self.state_head_size, channels + 2 * self.groups * self.state_size
        return biased({"ssm_conv1d": (convolved, 4)}) | {
            "ssm_in": (channels + convolved + heads, self.width),
            "ssm_dt.bias": (heads,),
            **dict.fromkeys(("ssm_a", "ssm_d"), (heads, 1)),
            "ssm_norm": (self.groups, channels // self.groups),
            "ssm_out": (self.width, channels),
        }


@dataclass(frozen=True)
class NemotronH(Mamba2):
    """The sizes of a Nemotron-H. Its layers repeat `pattern`: M is Mamba-2, * attention, and - a feed-forward."""

    architecture = "nemotron_h"

    pattern: str = "M-M-M-M-M*-"

    def keys(self) -> Keys:
        letters = [*(self.pattern * self.layers)[: self.layers], *["*-"] * self.has_mtp]
        return super().keys() | {
            "feed_forward_length": [self.feed_forward * ("-" in letter) for letter in letters],
            "attention.head_count_kv": np.array([self.kv_heads * ("*" in letter) for letter in letters]),
            "attention.layer_norm_epsilon": 1e-5,
            "attention.layer_norm_rms_epsilon": None,
        }

    def block(self, index: int) -> Tensors:
        parts = {"M": self.state_space(), "*": self.attention(), "-": self.ffn()}
        return self.vectors("attn_norm") | parts[self.pattern[index % len(self.pattern)]]

    def mtp_head(self, like: int = -1) -> Tensors:
        return super().mtp_head(self.pattern.index("*")) | self.vectors("post_attention_norm") | self.ffn()

    def ffn(self) -> Tensors:
        return {"ffn_up": (self.feed_forward, self.width), "ffn_down": (self.width, self.feed_forward)}


SHAPES = {
    "tiny": Shape(2, 128, 160, heads=2, kv_heads=1, vocabulary=333, context=1024),
    "llama-3.2-1b": Shape(16, 2048, 8192, heads=32, kv_heads=8, vocabulary=128256, context=8192, tied=True),
    "llama-2-7b": Shape(32, 4096, 11008, heads=32, kv_heads=32, vocabulary=32000, context=4096),
    "llama-3-8b": Shape(32, 4096, 14336, heads=32, kv_heads=8, vocabulary=128256, context=8192),
    "qwen3.5-0.8b": Qwen35(24, 1024, 3584, 8, 2, vocabulary=248320, context=8192, tied=True, head_size=256),
    "qwen3.5-27b": Qwen35(64, 5120, 17408, 24, 4, vocabulary=248320, context=8192, head_size=256, state_heads=48),
    # There is no real one so small. It has Qwen3-30B-A3B's vocabulary and size of head, and as many experts in use.
    "qwen3moe-1b": Qwen3Moe(12, 1024, 512, 16, 4, 151936, 8192, tied=True, experts=48, used_experts=8, head_size=128),
    # Nor is there one of these. It has Nemotron-H-8B's vocabulary, groups, and sizes of head and state.
    "nemotron-h-1b": NemotronH(22, 2048, 8192, 16, 4, vocabulary=131072, context=8192, head_size=128),
    # This has DeepSeek-V2-Lite's vocabulary and heads, and as many experts in use.
    "deepseek2-1b": DeepSeek2(12, 1024, 512, 16, 1, 102400, 8192, experts=40, used_experts=6, dense_size=4096),
    # Nor is there one of these. It has Qwen3.8-Flash-Next's vocabulary and sizes of head, and as many experts in use.
    "qwen4exp-1b": Qwen4Exp(
        12, 1024, 256, 8, 2, 248320, 8192, tied=True, experts=48, used_experts=10, head_size=256, state_key_heads=8,
        rank=128, ngram_rows=125_000,
    ),
    "qwen3-30b-a3b": Qwen3Moe(48, 2048, 768, 32, 4, 151936, 8192, experts=128, used_experts=8, head_size=128),
}  # fmt: skip
