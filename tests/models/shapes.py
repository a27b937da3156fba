"""The tensor shapes and metadata of the architectures that only tests write. `bench.shapes` has the others."""

from dataclasses import dataclass

import numpy as np

from bench.shapes import Gemma2, Qwen3, Qwen3Moe, Qwen35, Shape, biased


def _ungated_ffn(shape):
    return {"ffn_up": (shape.feed_forward, shape.width), "ffn_down": (shape.width, shape.feed_forward)}


class Mistral3(Shape):
    architecture = "mistral3"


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


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"

    def keys(self):
        sizes = dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), self.feed_forward)
        return super().keys() | sizes | {"feed_forward_length": None}

    def ffn(self):
        return super().ffn() | self.gated(self.feed_forward, "_shexp") | self.vectors("ffn_gate_inp_shexp")


class Gemma3(Gemma2):
    architecture = "gemma3"

    def block(self, index):
        return super().block(index) | self.head_norms()


@dataclass(frozen=True)
class Gemma4(Shape):
    """The sizes of a Gemma 4.

    `head_size` and `kv_heads` are those of the sliding-window layers. The others have heads of twice the size.
    """

    architecture = "gemma4"

    period: int = 6
    sharing_layers: int = 0  # they have a feed-forward of twice the size
    layer_input: int = 0
    wide_key_heads: int = 0  # with a number of their own, those layers also use their keys as their values

    def gain(self, name):
        """Put the attention scale into the K norm, since the model applies none itself."""
        return self.head_size**-0.5 if "attn_k_norm" in name else super().gain(name)

    def keys(self):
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

    def ends(self):
        shapes = super().ends() | {"rope_freqs": (self.head_size,)}
        if inputs := self.layers * self.layer_input:
            shapes |= {"per_layer_token_embd": (self.vocabulary, inputs), "per_layer_model_proj": (inputs, self.width)}
            shapes["per_layer_proj_norm"] = (self.layer_input,)
        return shapes

    def block(self, index):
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

    def _is_local(self, index):
        return (index + 1) % self.period > 0

    def _key_heads(self, index):
        return self.kv_heads if self._is_local(index) else self.wide_key_heads or self.kv_heads

    def _feed_forward(self, index):
        return self.feed_forward * (1 if index < self.layers - self.sharing_layers else 2)


class Phi3(Shape):
    architecture = "phi3"

    def block(self, index):
        rows = self.width + 2 * self.width // self.heads * self.kv_heads
        fused = {"attn_qkv": (rows, self.width), "ffn_up": (2 * self.feed_forward, self.width)}
        return (
            self.vectors("attn_norm", "ffn_norm")
            | _ungated_ffn(self)
            | fused
            | {"attn_output": (self.width, self.width)}
        )


class GptOss(Qwen3Moe):
    architecture = "gpt-oss"

    def block(self, index):
        norms = self.vectors("attn_norm", "post_attention_norm")
        return norms | biased(self.attention() | self.ffn()) | {"attn_sinks": (self.heads,)}


class WithLayerNorms(Shape):
    def keys(self):
        return super().keys() | {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-5}

    def fused_attention(self):
        return {"attn_qkv": (3 * self.width, self.width), "attn_output": (self.width, self.width)}


class Gpt2(WithLayerNorms):
    architecture = "gpt2"

    def ends(self):
        return biased(super().ends()) | {"position_embd": (self.context, self.width)}

    def block(self, index):
        return biased(self.vectors("attn_norm", "ffn_norm") | self.fused_attention() | _ungated_ffn(self))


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
        return biased(self.vectors("attn_output_norm", "layer_output_norm") | self.attention() | _ungated_ffn(self))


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
        encoder = attention | self.vectors("ffn_norm") | (self.ffn() if self.is_gated else _ungated_ffn(self))
        decoder = encoder | {f"cross_{name}": sizes for name, sizes in attention.items()}
        shapes = {}
        for stem, block, count in (("enc", encoder, self.layers), ("dec", decoder, self.decoder_layers)):
            shapes |= {f"{stem}.blk.{at}.{name}": sizes for at in range(count) for name, sizes in block.items()}
            shapes |= {f"{stem}.blk.0.attn_rel_b": (self.buckets, self.heads), **self.vectors(f"{stem}.output_norm")}
        return shapes

    def block(self, index):
        return {}


@dataclass(frozen=True)
class Rwkv6(WithLayerNorms):
    architecture = "rwkv6"

    state_size: int = 64
    is_fused: bool = True

    def gain(self, name):
        """Damp the recurrent state's output, as `Shape` does for state-space layers."""
        return 0.4 if "time_mix_output" in name else super().gain(name)

    def keys(self):
        return super().keys() | {"wkv.head_size": self.state_size, "time_mix_extra_dim": 32, "time_decay_extra_dim": 64}

    def ends(self):
        return biased(self.vectors("token_embd_norm", "output_norm"))

    def block(self, index):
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
