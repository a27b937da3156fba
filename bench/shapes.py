"""The tensors and the metadata of each architecture's files, given their sizes. `bench.synthetic` fills them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

Tensors = dict[str, tuple[int, ...]]
"""By GGUF name, where `.weight` may be left out."""

Keys = dict[str, Any]


def biased(tensors: Tensors) -> Tensors:
    return tensors | {f"{name}.bias": sizes[:-1] or sizes for name, sizes in tensors.items()}


@dataclass(frozen=True)
class Shape:
    """A Llama. With experts, `feed_forward` is the size of each."""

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

    def tensors(self) -> Tensors:
        shapes = {"token_embd": (self.vocabulary, self.width), **self.ends()}
        shapes |= {f"blk.{at}.{name}": sizes for at in range(self.layers) for name, sizes in self.block(at).items()}
        if not self.tied:
            shapes["output"] = self.vocabulary, self.width
        whole = (".bias", ".scale", ".ssm_a", ".ssm_d")
        return {name if name.endswith(whole) else f"{name}.weight": sizes for name, sizes in shapes.items()}

    def metadata(self) -> Keys:
        keys = {f"{self.architecture}.{key}": value for key, value in self.keys().items() if value is not None}
        tokenizer = {f"tokenizer.ggml.{key}": value for key, value in self.tokenizer().items()}
        return {"general.architecture": self.architecture, **keys, **tokenizer}

    def gain(self, name: str) -> float:
        """At 1 a product is as large as its input, so that a fault in any layer shows in the logits."""
        if "ssm_out" in name or "time_mix_output" in name:  # random states are chaotic, and magnify all rounding
            return 0.4
        return self.width**0.5 if name == "token_embd.weight" and not self.tied else 1.0

    def keys(self) -> Keys:
        return {
            "block_count": self.layers,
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
        """SentencePiece, with a token for each byte."""
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        return {
            "model": "llama",
            "tokens": tokens + [f"▁w{index}" for index in range(len(tokens), self.vocabulary)],
            "token_type": [2, 3, 3] + [6] * 256 + [1] * (self.vocabulary - len(tokens)),
        }

    def ends(self) -> Tensors:
        return self.vectors("output_norm")

    def block(self, index: int) -> Tensors:
        return self.vectors("attn_norm") | self.attention() | self.vectors("ffn_norm") | self.ffn()

    def attention(self, size: int = 0, kv_heads: int = 0) -> Tensors:
        size = size or self.head_size or self.width // self.heads
        queries, keys = self.heads * size, ((kv_heads or self.kv_heads) * size, self.width)
        return {"attn_q": (queries, self.width), "attn_k": keys, "attn_v": keys, "attn_output": (self.width, queries)}

    def head_norms(self, size: int = 0) -> Tensors:
        return dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size or self.head_size,))

    def ffn(self) -> Tensors:
        if not self.experts:
            return self.gated(self.feed_forward)
        return self.gated(self.feed_forward, "_exps", self.experts) | {"ffn_gate_inp": (self.experts, self.width)}

    def gated(self, size: int, kind: str = "", *stack: int) -> Tensors:
        up, down = (*stack, size, self.width), (*stack, self.width, size)
        return {f"ffn_gate{kind}": up, f"ffn_up{kind}": up, f"ffn_down{kind}": down}

    def plain(self) -> Tensors:
        return {"ffn_up": (self.feed_forward, self.width), "ffn_down": (self.width, self.feed_forward)}

    def vectors(self, *names: str) -> Tensors:
        return dict.fromkeys(names, (self.width,))


class Mistral3(Shape):
    architecture = "mistral3"


class Qwen2(Shape):
    architecture = "qwen2"

    def block(self, index: int) -> Tensors:
        return super().block(index) | biased({name: self.attention()[name] for name in ("attn_q", "attn_k", "attn_v")})


class Qwen3(Shape):
    architecture = "qwen3"

    def block(self, index: int) -> Tensors:
        return super().block(index) | self.head_norms()


class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"

    def keys(self) -> Keys:
        return super().keys() | {"expert_feed_forward_length": self.feed_forward}


@dataclass(frozen=True)
class Qwen35(Shape):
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


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"

    def keys(self) -> Keys:
        sizes = dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), self.feed_forward)
        return super().keys() | sizes | {"feed_forward_length": None}

    def ffn(self) -> Tensors:
        return super().ffn() | self.gated(self.feed_forward, "_shexp") | self.vectors("ffn_gate_inp_shexp")


class Gemma2(Shape):
    architecture = "gemma2"

    def block(self, index: int) -> Tensors:
        return super().block(index) | self.vectors("post_attention_norm", "post_ffw_norm")


class Gemma3(Gemma2):
    architecture = "gemma3"

    def block(self, index: int) -> Tensors:
        return super().block(index) | self.head_norms()


@dataclass(frozen=True)
class Gemma4(Shape):
    """`head_size` and `kv_heads` are those of layers with a window. The others have heads that are twice as long."""

    architecture = "gemma4"

    period: int = 6
    sharing_layers: int = 0  # they have a feed-forward of twice the size
    layer_input: int = 0
    wide_key_heads: int = 0  # with a number of their own, those layers also use their keys as their values

    def gain(self, name: str) -> float:
        """The model leaves the scale of its scores to its weights."""
        return self.head_size**-0.5 if "attn_k_norm" in name else super().gain(name)

    def keys(self) -> Keys:
        layers = range(self.layers)
        lengths = "attention.key_length", "attention.value_length", "rope.dimension_count"
        sizes = {key + kind: times * self.head_size for key in lengths for kind, times in (("", 2), ("_swa", 1))}
        return (super().keys() | sizes) | {
            "attention.head_count_kv": np.array([self._key_heads(at) for at in layers]),
            "attention.sliding_window_pattern": [self._is_local(at) for at in layers],
            "attention.shared_kv_layers": self.sharing_layers,
            "embedding_length_per_layer_input": self.layer_input,
            "feed_forward_length": np.array([self._feed_forward(at) for at in layers]),
            "expert_feed_forward_length": self.feed_forward if self.experts else None,
        }

    def ends(self) -> Tensors:
        shapes = super().ends() | {"rope_freqs": (self.head_size,)}
        if inputs := self.layers * self.layer_input:
            shapes |= {"per_layer_token_embd": (self.vocabulary, inputs), "per_layer_model_proj": (inputs, self.width)}
            shapes["per_layer_proj_norm"] = (self.layer_input,)
        return shapes

    def block(self, index: int) -> Tensors:
        size = self.head_size * (1 if self._is_local(index) else 2)
        shapes = self.attention(size, self._key_heads(index)) | self.head_norms(size)
        if self.wide_key_heads and not self._is_local(index):
            del shapes["attn_v"]
        shapes |= self.vectors("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        shapes |= self.gated(self._feed_forward(index)) | {"layer_output_scale": (1,)}
        if self.experts:
            shapes |= self.vectors("ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2") | {
                "ffn_gate_inp": (self.experts, self.width),
                "ffn_gate_up_exps": (self.experts, 2 * self.feed_forward, self.width),
                "ffn_down_exps": (self.experts, self.width, self.feed_forward),
                "ffn_down_exps.scale": (self.experts,),
            }
        if self.layer_input:
            shapes |= {"inp_gate": (self.layer_input, self.width), "proj": (self.width, self.layer_input)}
            shapes |= self.vectors("post_norm")
        return shapes

    def _is_local(self, index: int) -> bool:
        return (index + 1) % self.period > 0

    def _key_heads(self, index: int) -> int:
        return self.kv_heads if self._is_local(index) else self.wide_key_heads or self.kv_heads

    def _feed_forward(self, index: int) -> int:
        return self.feed_forward * (1 if index < self.layers - self.sharing_layers else 2)


class Phi3(Shape):
    architecture = "phi3"

    def block(self, index: int) -> Tensors:
        rows = self.width + 2 * self.width // self.heads * self.kv_heads
        fused = {"attn_qkv": (rows, self.width), "ffn_up": (2 * self.feed_forward, self.width)}
        return self.vectors("attn_norm", "ffn_norm") | self.plain() | fused | {"attn_output": (self.width, self.width)}


class GptOss(Qwen3Moe):
    architecture = "gpt-oss"

    def block(self, index: int) -> Tensors:
        norms = self.vectors("attn_norm", "post_attention_norm")
        return norms | biased(self.attention() | self.ffn()) | {"attn_sinks": (self.heads,)}


class WithLayerNorms(Shape):
    def keys(self) -> Keys:
        return super().keys() | {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-5}

    def fused_attention(self) -> Tensors:
        return {"attn_qkv": (3 * self.width, self.width), "attn_output": (self.width, self.width)}


class Gpt2(WithLayerNorms):
    architecture = "gpt2"

    def ends(self) -> Tensors:
        return biased(super().ends()) | {"position_embd": (self.context, self.width)}

    def block(self, index: int) -> Tensors:
        return biased(self.vectors("attn_norm", "ffn_norm") | self.fused_attention() | self.plain())


@dataclass(frozen=True)
class NomicBert(WithLayerNorms):
    architecture = "nomic-bert"

    tied: bool = True
    token_types: int = 2

    def keys(self) -> Keys:
        return super().keys() | {"attention.causal": False}

    def tokenizer(self) -> Keys:
        """WordPiece, with the characters of ASCII at the start of a word and within one."""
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

    def ends(self) -> Tensors:
        return biased(self.vectors("token_embd_norm")) | {"token_types": (self.token_types, self.width)}

    def block(self, index: int) -> Tensors:
        return biased(self.vectors("attn_output_norm", "layer_output_norm")) | self.fused_attention() | self.ffn()


class Bert(NomicBert):
    architecture = "bert"

    def ends(self) -> Tensors:
        return super().ends() | {"position_embd": (self.context, self.width)}

    def block(self, index: int) -> Tensors:
        return biased(self.vectors("attn_output_norm", "layer_output_norm") | self.attention() | self.plain())


@dataclass(frozen=True)
class T5(Shape):
    architecture = "t5"

    decoder_layers: int = 1
    is_gated: bool = True
    buckets: int = 32

    def gain(self, name: str) -> float:
        """The model leaves the scale of its scores to its weights."""
        return self.head_size**-0.5 if "attn_q" in name else super().gain(name)

    def keys(self) -> Keys:
        return super().keys() | {
            "decoder_block_count": self.decoder_layers,
            "decoder_start_token_id": 0,
            "attention.relative_buckets_count": self.buckets,
        }

    def tokenizer(self) -> Keys:
        return super().tokenizer() | {"add_bos_token": False, "add_eos_token": True}

    def ends(self) -> Tensors:
        """With the blocks, whose names are not the usual ones."""
        attention = {name.removesuffix("utput"): sizes for name, sizes in self.attention().items()}
        attention |= self.vectors("attn_norm")
        encoder = attention | self.vectors("ffn_norm") | (self.ffn() if self.is_gated else self.plain())
        decoder = encoder | {f"cross_{name}": sizes for name, sizes in attention.items()}
        shapes: Tensors = {}
        for stem, block, count in (("enc", encoder, self.layers), ("dec", decoder, self.decoder_layers)):
            shapes |= {f"{stem}.blk.{at}.{name}": sizes for at in range(count) for name, sizes in block.items()}
            shapes |= {f"{stem}.blk.0.attn_rel_b": (self.buckets, self.heads), **self.vectors(f"{stem}.output_norm")}
        return shapes

    def block(self, index: int) -> Tensors:
        return {}


class Mamba(Shape):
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
class Rwkv6(WithLayerNorms):
    architecture = "rwkv6"

    state_size: int = 64
    is_fused: bool = True

    def keys(self) -> Keys:
        return super().keys() | {"wkv.head_size": self.state_size, "time_mix_extra_dim": 32, "time_decay_extra_dim": 64}

    def ends(self) -> Tensors:
        return biased(self.vectors("token_embd_norm", "output_norm"))

    def block(self, index: int) -> Tensors:
        width, products = self.width, ("key", "value", "receptance", "gate", "output")
        apart = self.vectors(*(f"time_mix_lerp_{name}" for name in "wkvrg"))
        return {
            **biased(self.vectors("attn_norm", "attn_norm_2", "time_mix_ln")),
            **self.vectors("time_mix_lerp_x", "time_mix_decay", "channel_mix_lerp_k", "channel_mix_lerp_r"),
            **({"time_mix_lerp_fused": (5, 1, 1, width)} if self.is_fused else apart),
            **{f"time_mix_{name}": (width, width) for name in products},
            "time_mix_first": (width // self.state_size, self.state_size),
            "time_mix_w1": (5 * 32, width),
            "time_mix_w2": (5, width, 32),
            "time_mix_decay_w1": (64, width),
            "time_mix_decay_w2": (width, 64),
            "channel_mix_key": (self.feed_forward, width),
            "channel_mix_value": (width, self.feed_forward),
            "channel_mix_receptance": (width, width),
        }


SHAPES = {
    "tiny": Shape(2, 128, 160, heads=2, kv_heads=1, vocabulary=333, context=1024),
    "llama-3.2-1b": Shape(16, 2048, 8192, heads=32, kv_heads=8, vocabulary=128256, context=8192, tied=True),
    "llama-2-7b": Shape(32, 4096, 11008, heads=32, kv_heads=32, vocabulary=32000, context=4096),
    "llama-3-8b": Shape(32, 4096, 14336, heads=32, kv_heads=8, vocabulary=128256, context=8192),
    "qwen3.5-0.8b": Qwen35(24, 1024, 3584, 8, 2, vocabulary=248320, context=8192, tied=True, head_size=256),
    # There is no real one so small. It has Qwen3-30B-A3B's vocabulary and size of head, and as many experts in use.
    "qwen3moe-1b": Qwen3Moe(12, 1024, 512, 16, 4, 151936, 8192, tied=True, experts=48, used_experts=8, head_size=128),
    "qwen3-30b-a3b": Qwen3Moe(48, 2048, 768, 32, 4, 151936, 8192, experts=128, used_experts=8, head_size=128),
}
