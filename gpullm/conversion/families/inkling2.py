"""Converters for Inkling 2's text models, with and without a loop."""

from functools import cached_property

import gguf
import ml_dtypes
import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor, joined
from gpullm.conversion.vocabulary import TokenizerConverter
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Checkpoint

_DEFAULTS = {
    **{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-6},
    **{"sliding_window_size": 1024, "d_rel": 16, "rel_extent": 1024, "log_scaling_alpha": 0.1, "conv_kernel_size": 4},
    **{"qk_l2_clip_threshold": 512**0.5, "rel_l2_clip_threshold": 8.0, "n_layers_per_attn_res_block": 6},
    **{"route_scale": 8.0, "mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0, "final_logit_softcapping": 30.0},
}
_INTEGERS = {
    "vocab_size": "vocab_size",
    "vocab_size_unpadded": "unpadded_vocab_size",
    "attention.sliding_window": "sliding_window_size",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "shortconv.l_cache": "conv_kernel_size",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
}
_REALS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "expert_weights_scale": "route_scale",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "final_logit_softcapping": "final_logit_softcapping",
}
_LOOP = {  # each key's entry in the published `loop_config`, and the one that transformers saves
    "loop.start": ("core_start", "loop_layer_index_start"),
    "loop.end": ("core_end", "loop_layer_index_end"),
    "loop.count": ("num_passes", "loop_num_passes"),
    "loop.gate_rank": ("gate_rank", "loop_gate_rank"),
}
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


class Inkling2(Family):
    """The converter for checkpoints in their makers' layout, which transformers also saves.

    Experts in NVFP4 or MXFP8 are dequantized.
    """

    architecture = "inkling2"
    model_types = dict.fromkeys(("inkling2", "inkling2_text"), _DEFAULTS | {"log_scaling_n_floor": 128_000})
    fixed = {
        **{key: [False] for key in ("q_bias", "o_bias", "n_shared_experts")},
        **{key: [True] for key in ("use_value_norm_no_gamma", "attn_res_normalize_values")},
        "scoring_func": ["sigmoid"],
    }
    aliases = {"sconv_kernel_size": "conv_kernel_size", "model_max_length": "max_position_embeddings"}
    quantizations = ("mxfp8",)
    renames = {
        r"^(model\.)?(llm\.)?": "",
        r"attn_res\.(attn|mlp)_queries\.([0-9]+)": r"layers.\2.\1_query",
        r"(_query|_queries|\.proj)$": r"\1.weight",
        r"\.static_w$|(?<=clip)\.scale$|(?<!proj)_weight$": ".weight",
        r"\.weight_proj$": "_proj.weight",
    }
    own_names = {
        **{"embed": "token_embd", "embed_norm": "token_embd_norm", "unembed": "output", "norm": "output_norm"},
        **{"attn_res.output_query": "output_res_query", "attn_query": "next_query", "mlp_query": "ffn_res_query"},
        **{
            "attn_norm": "attn_norm",
            "mlp_norm": "ffn_norm",
            **{f"{x}_input_norm": f"attn_{x}_inp_norm" for x in "qkv"},
        },
        **{"attn.wq_du": "attn_q", "attn.wk_dv": "attn_k", "attn.wv_dv": "attn_v", "attn.wo_ud": "attn_output"},
        **{"attn.gate_attn": "attn_gate", "attn.attn_sink_proj": "attn_sink_proj", "attn.q_l2_clip": "attn_q_clip"},
        **{"attn.wr_du": "attn_rel", "attn.rel_l2_clip": "attn_rel_clip", "attn.rel_logits_proj.proj": "attn_rel_bias"},
        **{f"attn.{x}_sconv{part}": f"attn_{x}_conv{part}" for x in "kv" for part in ("", "_proj")},
        **{"attn_sconv": "attn_post_conv", "mlp_sconv": "ffn_post_conv", "mlp.gate": "ffn_gate_inp"},
        **{"mlp.experts.w13": "ffn_gate_up_exps", "mlp.experts.w2": "ffn_down_exps"},
    }
    loaded_names = {
        **{f"self_attn.{x}_proj.linear": f"attn_{x}" for x in "qkv"},
        **{"self_attn.o_proj.linear": "attn_output", "self_attn.o_proj.gate_proj": "attn_gate"},
        **{"self_attn.sink_proj": "attn_sink_proj", "self_attn.relative_position_bias.linear": "attn_rel"},
        **{f"self_attn.{x}_proj.sconv.weight_proj": f"attn_{x}_conv_proj" for x in "kv"},
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    }
    takes_embedding_lora = False  # its module includes a norm
    transposed = r"\.static_w$|\.rel_logits_proj\.proj$"
    redundant = r"_weight_(scale|amax|outer_scale_denominator)$"  # read with their weights
    skipped = {r"mtp\.|markov_head|nextn_predict": "the multi-token prediction layers"}

    @property
    def intermediate_size(self) -> int | None:
        return self.optional("intermediate_size")

    @cached_property
    def sliding(self) -> list[bool]:
        """Whether each layer has sliding-window attention."""
        if "layer_types" not in self.config:
            local = self.config.get("local_layer_ids", [index for index in range(self.layers) if (index + 1) % 6])
            return [index in local for index in range(self.layers)]
        if len(types := self.config.texts("layer_types")) != self.layers or set(types) - {"hybrid", "hybrid_sliding"}:
            raise ModelError(f"layer_types must say hybrid or hybrid_sliding for each of {self.layers} layers")
        return [kind == "hybrid_sliding" for kind in types]

    @cached_property
    def vocabulary(self) -> TokenizerConverter:
        size = self.config.integer("unpadded_vocab_size", maximum=self.config.integer("vocab_size"))
        return TokenizerConverter(self.folder, self.config.overridden({"vocab_size": size}))

    def settings(self) -> Keys:
        integer = self.config.integer

        def by_layer(entry: str) -> list[int]:
            return [integer(f"swa_{entry}", integer(entry)) if local else integer(entry) for local in self.sliding]

        return self.sizes() | {
            **{key: integer(entry) for key, entry in _INTEGERS.items()},
            **{key: self.config.real(entry) for key, entry in _REALS.items()},
            **{f"attention.{kind}_length_swa": integer("swa_head_dim", self.head_size) for kind in ("key", "value")},
            "attention.head_count": by_layer("num_attention_heads"),
            "attention.head_count_kv": by_layer("num_key_value_heads"),
            "attention.sliding_window_pattern": self.sliding,
            "expert_feed_forward_length": self.optional("moe_intermediate_size") or integer("intermediate_size"),
            "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
            "rope.dimension_count": 0,
        }

    def tokenizer(self) -> Keys:
        """Name the variant of GPT-4o's pre-tokenizer that takes a whole word from the vocabulary without merging."""
        keys = super().tokenizer()
        return keys | {"ggml.pre": "inkling2"} if keys["ggml.pre"] == "gpt-4o" else keys

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        if name.endswith(("w13_weight", "w2_weight")) and f"{name}_scale" in checkpoint.shapes:
            return (_nvfp4 if f"{name}_amax" in checkpoint.shapes else _mxfp8)(checkpoint, name)
        return super().stored(checkpoint, name)

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "ffn_gate_up_exps.weight":  # whose rows alternate
            tensor.require(tensor.outputs % 2 == 0, "as many gates as ups")
            tensor = tensor.take(np.arange(tensor.outputs).reshape(-1, 2).T.ravel())
        elif tensor.origin.endswith(".static_w"):  # whose first tap is for the token itself
            tensor = tensor.take_columns(np.arange(tensor.shape[-1])[::-1])
        elif name.endswith("_conv.weight"):
            tensor = tensor.squeezed()
        return {"exp_probs_b.bias" if name == "ffn_gate_inp.bias" else name: tensor}

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        """Move each attention's query to the layer that uses it, since the first layer has none."""
        super().finish(tensors)
        for index in range(1, self.layers):
            tensors[f"blk.{index}.attn_res_query.weight"] = _taken(tensors, f"blk.{index - 1}.next_query.weight")


class Inkling2Loop(Inkling2):
    """The converter for the models whose middle layers run several times."""

    architecture = "inkling2_loop"
    model_types = dict.fromkeys(("inkling2_loop", "inkling2_loop_text"), _DEFAULTS | {"log_scaling_n_floor": 8192})
    own_names = {
        **Inkling2.own_names,
        **{f"middle_cycle_cross_pass_{kind}": kind for kind in ("queries", "kv_queries")},
        **{
            f"controllers.{theirs}.{part}": f"loop_{ours}_ctrl_{part}"
            for theirs, ours in {"attn": "q", "k": "k", "v": "v", "mlp": "ffn"}.items()
            for part in ("down", "gain", "forget")
        },
    }
    loaded_names = {
        **Inkling2.loaded_names,
        **{
            f"{theirs}_message_gate.{module}_proj": f"loop_{ours}_ctrl_{part}"
            for theirs, ours in {"q": "q", "k": "k", "v": "v", "mlp": "ffn"}.items()
            for module, part in {"down": "down", "message_gate": "gain", "forget_gate": "forget"}.items()
        },
    }

    @cached_property
    def loop(self) -> Keys:
        """The keys under `loop.`."""
        given = Metadata(self.config.get("loop_config", {}))
        if others := set(given) - {"is_varloop", *(entry for entry, _ in _LOOP.values())}:
            raise UnsupportedError(f"cannot convert a loop_config with {min(others)}")
        keys = {key: given.integer(entry, self.optional(saved)) for key, (entry, saved) in _LOOP.items()}
        return keys | {"loop.varying": given.flag("is_varloop", keys["loop.count"] == 1)}

    def settings(self) -> Keys:
        return super().settings() | self.loop

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        """Give each looped layer its four message queries. One tensor has those of Q and the MLP, and one the rest."""
        super().finish(tensors)
        core = range(self.loop["loop.start"], self.loop["loop.end"])
        halves, count = [_taken(tensors, f"{kind}.weight") for kind in ("queries", "kv_queries")], 2 * len(core)
        for half in halves:
            half.require(half.rows == count, "two queries for each looped layer")
        for at, index in enumerate(core):
            rows = 2 * at + np.array([0, count, count + 1, 1])
            tensors[f"blk.{index}.loop_msg_query.weight"] = joined(halves).gather(rows)


def _taken(tensors: dict[str, LazyTensor], name: str) -> LazyTensor:
    if name not in tensors:
        raise ModelError(f"no tensor gives {name}")
    return tensors.pop(name)


def _part(checkpoint: Checkpoint, name: str, dtype: str) -> LazyTensor:
    checkpoint.require(name, dtype)
    return LazyTensor.stored(checkpoint, name)


def _mxfp8(checkpoint: Checkpoint, name: str) -> LazyTensor:
    """Return the values of float8 weights, of which every 32 share a power of two."""
    codes, scales = _part(checkpoint, name, "F8_E4M3"), _part(checkpoint, f"{name}_scale", "U8")
    codes.require(codes.shape == (*scales.shape[:-1], 32 * scales.shape[-1]), "32 values for each scale")

    def read(rows: np.ndarray) -> np.ndarray:
        factors = scales.read(rows).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        return np.asarray(codes.read(rows).astype(np.float32) * factors.repeat(32, axis=1))

    return LazyTensor(name, "F32", codes.shape, read)


def _nvfp4(checkpoint: Checkpoint, name: str) -> LazyTensor:
    """Return the values of 4-bit weights, of which every 16 share a float8 scale, and each expert has one more."""
    pairs, scales = _part(checkpoint, name, "U8"), _part(checkpoint, f"{name}_scale", "F8_E4M3")
    above, below = (_part(checkpoint, f"{name}_{kind}", "F32") for kind in ("amax", "outer_scale_denominator"))
    pairs.require(pairs.shape == (*scales.shape[:-1], 8 * scales.shape[-1]), "8 bytes for each scale")
    above.require((above.shape, below.shape) == (pairs.shape[:1], (1,)), "one for each expert, with one denominator")

    def read(rows: np.ndarray) -> np.ndarray:
        packed, (factors,) = pairs.read(rows), above.read(np.array([0])) / below.read(np.array([0]))
        values = _E2M1[np.stack([packed & 15, packed >> 4], axis=-1)].reshape(len(rows), -1)
        values *= scales.read(rows).astype(np.float32).repeat(16, axis=1)
        return np.asarray(values * factors[rows // pairs.outputs, None])

    return LazyTensor(name, "F32", (*pairs.shape[:-1], 2 * pairs.shape[-1]), read)
