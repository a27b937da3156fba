"""The converter for Qwen3.8-Flash-Next."""

import math
import re
from functools import cached_property

import numpy as np

from gpullm.conversion.families.qwen35 import Qwen35Moe, fuse_rows
from gpullm.conversion.family import Keys
from gpullm.conversion.fp8 import FP8
from gpullm.conversion.lazy_tensor import LazyTensor, beside, joined
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Checkpoint, ModelFolder

_DEFAULTS = {
    **{"head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 2, "output_gate_type": "silu"},
    **{"hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8},
}
_MIXER = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_MIXERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}
_HASH = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_TABLE_PART = re.compile(r"\.ngram_embedding(?:\.shard_([0-9]+))?\.weight$")


class Qwen4Exp(Qwen35Moe):
    """The converter for Qwen3.8-Flash-Next. Its n-gram table comes in hundreds of shards, which are joined lazily."""

    architecture = "qwen4exp"
    names_like = "qwen35moe"
    model_types = dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _DEFAULTS)
    fixed = {
        **Qwen35Moe.fixed,
        **{"norm_topk_prob": [True], "output_gate_type": ["sigmoid"], "indexer_kv_heads": [1]},
    }
    own_names = {
        **{f"{mixer}.{part}": f"{stem}_{name}" for mixer, stem in _MIXERS.items() for part, name in _MIXER.items()},
        **{f"self_attn.indexer.{kind}_layernorm": f"indexer.{kind}_norm" for kind in "qk"},
        **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        **{"ple.key_proj": "ple_key", "ple.value_proj": "ple_value", "self_attn.indexer.index_qk_proj": "indexer.qk"},
        **{"fc_embedding": "nextn.e_proj", "fc_hidden": "nextn.h_proj"},
    }
    redundant = rf"{Qwen35Moe.redundant}|\.ple_embedding\."  # whose tensors become keys, and the one table

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        # transformers writes another name for the layers that the published checkpoint calls full.
        if "layer_types" in self.config:
            types = [kind.replace("indexed_", "full_") for kind in self.config.texts("layer_types")]
            self.config = Metadata({**self.config, "layer_types": types})

    @cached_property
    def ngram_layers(self) -> list[int]:
        """The layers that add n-gram embeddings, of which GGUF has room for one."""
        if len(layers := sorted({number - 1 for number in self.config.get("ple_layer_ids", ())})) > 1:
            raise UnsupportedError(f"cannot convert a {self.architecture} with n-gram tables in {len(layers)} layers")
        return layers

    def settings(self) -> Keys:
        integer, keys = self.config.integer, super().settings()
        block_size = integer("indexer_compress_ratio")
        return keys | {
            "hyper_connection.count": integer("hc_count"),
            "hyper_connection.low_rank": integer("hc_lowrank"),
            "attention.indexer.head_count": integer("indexer_n_heads"),
            "attention.indexer.key_length": integer("indexer_head_dim"),
            "attention.indexer.top_k": integer("indexer_budget"),
            "attention.compress_ratios": [0 if flag else block_size for flag in keys["attention.recurrent_layers"]],
            **self._ngram_keys,
        }

    @cached_property
    def _ngram_keys(self) -> Keys:
        if not self.ngram_layers:
            return {}
        integer = self.config.integer
        heads = (integer("ngram_size", minimum=2) - 1) * integer("heads_per_ngram")
        keys: Keys = {
            "ple.layers": self.ngram_layers,
            "ple.ngram_size": integer("ngram_size"),
            "ple.heads_per_ngram": integer("heads_per_ngram"),
            "ple.conv_kernel": integer("ple_conv_kernel_size"),
            "ple.eos_token_id": int(np.ravel(self.config["eos_token_id"])[0]),
            "ple.image_token_id": self.optional("image_token_id"),
            "embedding_length_per_layer_input": integer("ple_embed_dim", integer("hidden_size")) // heads,
        }
        if isinstance(self.folder, Checkpoint):
            keys |= {key: _hash_constants(self.folder, name) for name, key in _HASH.items()}
        return keys

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "indexer.qk.weight":
            size = self.config.integer("indexer_head_dim")
            tensor.require(tensor.outputs > size, f"more than {size} rows")
            q, k = np.split(np.arange(tensor.outputs), [-size])
            return {"indexer.q_proj.weight": tensor.take(q), "indexer.k_proj.weight": tensor.take(k)}
        if name.startswith("ple_norm_"):
            return {name: tensor.mapped(lambda weight: weight + 1)}
        return super().adapt(name, tensor.squeezed() if name == "ple_conv1d.weight" else tensor)

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        """Add the n-gram table, fuse the matrices that have the same input, and arrange the MTP head."""
        super().finish(tensors)
        if self.ngram_layers:
            tensors["per_layer_token_embd.weight"] = self._table()
        self.fuse_delta_inputs(tensors)
        for stem in ("hc_attn", "hc_ffn"):
            fuse_rows(tensors, f"{stem}_down_inject", f"{stem}_down", f"{stem}_inject")
        for name in list(tensors):
            if ".output_hc_" in name:
                tensors[name.replace("output_hc_", "nextn.hc_head_")] = tensors.pop(name)
            elif name.endswith(".nextn.e_proj.weight"):
                if (other := name.replace("e_proj", "h_proj")) not in tensors:
                    raise ModelError(f"there is no fc_hidden beside {tensors[name].origin}")
                tensors[name.replace("e_proj", "eh_proj")] = beside(tensors.pop(name), tensors.pop(other))

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        if not (_TABLE_PART.search(name) and checkpoint.dtypes[name] == FP8):
            return super().stored(checkpoint, name)
        scale = _TABLE_PART.sub(".ngram_embedding.weight_scale", name)  # one number for all shards
        checkpoint.require(scale, "F32", "F16", "BF16")
        if math.prod(checkpoint.shapes[scale]) != 1:
            raise ModelError(f"{scale} must be one number")
        with checkpoint.reading(scale, 0, 1) as stored:
            factor = stored.astype(np.float32)
        return LazyTensor.stored(checkpoint, name).mapped(lambda values: values * factor)

    def _table(self) -> LazyTensor:
        assert isinstance(self.folder, Checkpoint)
        shards = {int(found[1] or 0): name for name in self.folder.shapes if (found := _TABLE_PART.search(name))}
        if not shards or sorted(shards) != list(range(len(shards))):
            raise ModelError(f"shard {min(set(range(len(shards) + 1)) - set(shards))} of the n-gram table is missing")
        table, keys = joined([self.stored(self.folder, shards[at]) for at in range(len(shards))]), self._ngram_keys
        rows, size = (
            max(keys["ple.head_offsets"] + keys["ple.head_vocab_sizes"]),
            keys["embedding_length_per_layer_input"],
        )
        table.require(table.rows >= rows and table.shape[1] == size, f"at least {rows} rows of {size} in all shards")
        return table


def _hash_constants(checkpoint: Checkpoint, name: str) -> np.ndarray:
    stored = next((full for full in checkpoint.shapes if full.endswith(f".ple_embedding.{name}")), name)
    checkpoint.require(stored, "I64")
    with checkpoint.reading(stored, 0, checkpoint.shapes[stored][0]) as values:
        return values.astype(np.uint64)
