"""The base class of the converters."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import gguf
import numpy as np

from gpullm.conversion.fp8 import FP8, FP8_SCALES, dequantized, is_fp8
from gpullm.conversion.lazy_tensor import LazyTensor, joined
from gpullm.conversion.rope import RopeSettings
from gpullm.conversion.rotation import RotationManifest
from gpullm.conversion.sentence_transformers import SentenceModules
from gpullm.conversion.vocabulary import TokenizerConverter
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Checkpoint, ModelFolder

logger = logging.getLogger(__name__)

Keys = dict[str, Any]
"""GGUF metadata. An `int` is stored as uint32 and a `float` as float32, and None is left out."""

_VISION_TOWER = r"visual\.|vision|multi_modal_projector|\.connector\."  # which goes into a file of its own
EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)(\..*)")
# transformers 5 keeps a layer's experts in one tensor, which `gguf` knows for only some architectures.
_STACK = re.compile(r"\.experts\.(gate_up|gate|up|down)_proj(\.weight|\.bias|\.scale)?$")
_SELECTION_BIAS = {r"e_score_correction_bias$": "e_score_correction.bias"}  # as `gguf` knows a router's
_MAX_LAYERS = 4096
_MTP = re.compile(r"(?:model\.)?mtp\.(?:layers\.([0-9]+)\.)?(.*)")
# What an MTP layer has beside a block's tensors, by DeepSeek's names and by Qwen's.
_MTP_PARTS = {
    **dict.fromkeys(("eh_proj", "fc"), "eh_proj"),
    **dict.fromkeys(("enorm", "pre_fc_norm_embedding"), "enorm"),
    **dict.fromkeys(("hnorm", "pre_fc_norm_hidden"), "hnorm"),
    **dict.fromkeys(("shared_head.norm", "norm"), "shared_head_norm"),
    "shared_head.head": "shared_head_head",
    "embed_tokens": "embed_tokens",
}


class Family:
    """A converter from one family of checkpoints to a GGUF architecture. The base converts a plain RoPE decoder."""

    architecture: str
    model_types: ClassVar[Mapping[str, Mapping[str, Any]]]
    """Each `model_type` of config.json, with what transformers assumes for the entries that are left out."""
    wraps: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The same for a type that is another family's when it stands alone, and this one's as a `text_config`."""
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {"hidden_act": ["silu"]}
    """Entries for which GGUF has no key, with the values that the architecture implies."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names of config.json entries, mapped to the usual ones."""
    rope_scalings: ClassVar[Collection[str]] = ("default", "linear", "yarn")
    quantizations: ClassVar[Collection[str]] = ()
    keeps_mtp: ClassVar[bool] = False
    """Whether multi-token prediction (MTP) layers become the last blocks, if the checkpoint has any."""
    cycles_value_heads: ClassVar[bool] = False
    """Whether GGUF has a Gated DeltaNet's value heads in another order than the checkpoint."""
    own_names: ClassVar[Mapping[str, str]] = {}
    """GGUF's names for the modules that the `gguf` package does not know, by their names within a layer or the model.

    An architecture that is newer than that package has these, and the names of the one that it is `names_like`.
    """
    names_like: ClassVar[str] = "llama"
    loaded_names: ClassVar[Mapping[str, str]] = {}
    """GGUF's names for a layer's modules that transformers renames as it loads them, and so has in a PEFT adapter.

    Their rows are in GGUF's order already.
    """
    takes_embedding_lora: ClassVar[bool] = True
    """Whether PEFT's LoRA of the embedding module amounts to a change of its matrix."""

    # These are regular expressions, for the checkpoint's names of tensors.
    renames: ClassVar[Mapping[str, str]] = {}
    """Substitutions that give a name that the `gguf` package knows."""
    transposed: ClassVar[str] = "^$"
    redundant: ClassVar[str] = r"rotary_emb\.inv_freq$"
    skipped: ClassVar[Mapping[str, str]] = {}
    """Tensors that are not converted, with what to call them in the log."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        given = {key: value for key, value in folder.config.items() if key != "text_config"}
        given |= folder.config.get("text_config") or {}
        defaults = {**self.model_types, **self.wraps}.get(given["model_type"])
        if defaults is None:
            raise UnsupportedError(f"cannot convert a {folder.config['model_type']} around a {given['model_type']}")
        given |= {usual: given[other] for other, usual in self.aliases.items() if other in given}
        self.config = Metadata({key: value for key, value in {**defaults, **given}.items() if value is not None})
        self.layers = self.config.integer("num_hidden_layers", maximum=_MAX_LAYERS)
        self.saved_class = str((folder.config.get("architectures") or [""])[0])
        self.is_tied = any(config.get("tie_word_embeddings") for config in (folder.config, self.config))
        quantization = self.config.get("quantization_config")
        self._fp8 = quantization if quantization and is_fp8(quantization) else None
        if quantization and not self._fp8 and (method := quantization.get("quant_method")) not in self.quantizations:
            how = f" by {method}" if method else ""
            raise UnsupportedError(f"cannot convert weights that are quantized{how}; start from the model in BF16")
        for key, accepted in {"is_causal": [True], "add_cross_attention": [False], **self.fixed}.items():
            if key in self.config and self.config[key] not in accepted:
                raise UnsupportedError(f"cannot convert a {self.architecture} whose {key} is {self.config[key]!r}")

    @property
    def head_size(self) -> int:
        """The size of an attention head."""
        hidden_size, heads = map(self.config.integer, ("hidden_size", "num_attention_heads"))
        return self.config.integer("head_dim", hidden_size // heads, maximum=1 << 16)

    @property
    def intermediate_size(self) -> int | None:
        """The hidden size of the MLP, if there is a dense one."""
        return self.config.integer("intermediate_size")

    @cached_property
    def mtp_layers(self) -> int:
        """The number of MTP layers. The tensors say that, since a fine-tune's config.json often outlives them."""
        names = self.folder.shapes if self.keeps_mtp and isinstance(self.folder, Checkpoint) else ()
        found = (re.search(r"(?:^|\.)layers\.([0-9]+)\.", self._as_layer(name)) for name in names)
        return len(
            {int(layer[1]) for layer in found if layer and not re.search(_VISION_TOWER, layer.string)}
            - {*range(self.layers)}
        )

    @cached_property
    def rope(self) -> RopeSettings:
        """The RoPE settings of config.json."""
        return RopeSettings(self.config, self.rope_scalings)

    @cached_property
    def rotation(self) -> RotationManifest:
        """The list of the tensors that come Hadamard-rotated."""
        return RotationManifest(self.folder)

    @cached_property
    def modules(self) -> SentenceModules:
        """What sentence-transformers has added to the checkpoint."""
        return SentenceModules(self.folder)

    @cached_property
    def pooling(self) -> gguf.PoolingType | None:
        """The pooling of an embedder or reranker, or None for a generative model."""
        return self.modules.pooling

    @cached_property
    def vocabulary(self) -> TokenizerConverter:
        """The converter of the checkpoint's tokenizer."""
        return TokenizerConverter(self.folder, self.config)

    def sizes(self) -> Keys:
        """Return the keys for the model's dimensions, and its pooling type."""
        return {
            "block_count": self.layers + self.mtp_layers,
            "nextn_predict_layers": self.mtp_layers or None,
            "context_length": self.config.integer("max_position_embeddings"),
            "embedding_length": self.config.integer("hidden_size"),
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.config.integer("num_attention_heads"),
            "attention.head_count_kv": self.optional("num_key_value_heads"),
            "attention.key_length": self.optional("head_dim"),
            "attention.value_length": self.optional("head_dim"),
            "pooling_type": self.pooling and self.pooling.value,
        }

    def experts(self) -> Keys:
        """Return the keys for the number of experts, in all and per token."""
        return {
            "expert_count": self.optional("num_local_experts") or self.config.integer("num_experts"),
            "expert_used_count": self.config.integer("num_experts_per_tok"),
        }

    def settings(self) -> Keys:
        """Return the keys that begin with the architecture's name, without that prefix."""
        epsilon = self.config.positive("rms_norm_eps")
        return self.sizes() | self.rope.keys() | {"attention.layer_norm_rms_epsilon": epsilon}

    def tokenizer(self) -> Keys:
        """Return the keys that begin with `tokenizer.`, without that prefix."""
        return self.vocabulary.keys()

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """Return the tensors that one tensor becomes. `name` and the result's names are GGUF's, without `blk.N.`."""
        if name != "ffn_gate_up_exps.weight":
            return {name: tensor}
        tensor.require(tensor.outputs % 2 == 0, "an even number of rows")
        gate, up = np.arange(tensor.outputs).reshape(2, -1)
        return {"ffn_gate_exps.weight": tensor.take(gate), "ffn_up_exps.weight": tensor.take(up)}

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        """Apply, in place, the checks and changes that involve more than one tensor."""
        if "output.weight" not in tensors and not self.is_tied and not self.pooling:
            raise ModelError("there is no lm_head.weight, and config.json does not tie it")

    def optional(self, key: str) -> int | None:
        """Return an integer of config.json, or None if it is absent."""
        return self.config.integer(key) if key in self.config else None

    def layers_of_type(self, kind: str, period: int) -> list[bool]:
        """Return whether each layer has this type.

        If config.json lists no types, all have it but the last of each period.
        """
        if "layer_types" not in self.config:
            return [(index + 1) % period > 0 for index in range(self.layers)]
        types = self.config.texts("layer_types")
        if len(types) != self.layers or not set(types) <= {kind, "full_attention"}:
            raise ModelError(f"layer_types must say {kind} or full_attention for each of {self.layers} layers")
        return [found == kind for found in types]

    def gguf_name(self, original: str) -> tuple[str, str]:
        """Return a tensor's name in GGUF before `adapt`, split after the layer number. An unknown one's is empty."""
        original = original.replace("language_model.", "")
        for pattern, replacement in {**self.renames, **_SELECTION_BIAS}.items():
            original = re.sub(pattern, replacement, original)
        return self._mtp_name(original) or self._own_name(original) or _gguf_name(self._known_names, original)

    def tensors(self, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
        """Return the converted tensors by their GGUF names. Their data is read later."""
        tensors = dict[str, LazyTensor]()
        for original, tensor in self._wanted(checkpoint).items():
            stem, name = self.gguf_name(original)
            if not name:
                raise ModelError(f"a {self.architecture} has no tensor like {tensor.origin}")
            for new_name, new_tensor in self.adapt(name, tensor).items():
                if (first := tensors.setdefault(stem + new_name, new_tensor)) is not new_tensor:
                    raise ModelError(f"{first.origin} and {tensor.origin} are both {stem + new_name}")
        if "token_embd.weight" not in tensors:
            raise ModelError("there are no token embeddings among the tensors")
        layers = {found[1] for name in tensors if (found := re.match(r"(?:enc\.)?blk\.([0-9]+)", name))}
        if len(layers) != self.layers + self.mtp_layers * any(".nextn." in name for name in tensors):
            raise ModelError(f"there are tensors for {len(layers)} layers, but config.json has {self.layers}")
        embedding, output = tensors["token_embd.weight"], tensors.get("output.weight")
        embedding.require(embedding.rows == (size := self.config.integer("vocab_size")), f"{size} rows")
        if output and self.is_tied and _are_equal(embedding, output):
            del tensors["output.weight"]
        self.finish(tensors)
        return tensors | self.modules.tensors(embedding.shape[-1])

    @cached_property
    def _known_names(self) -> gguf.TensorNameMap:
        architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
        return gguf.get_tensor_name_map(architectures.get(self.architecture, architectures[self.names_like]), 1)

    def _wanted(self, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
        """Return the language model's tensors, named as if it stood alone, with each layer's experts stacked."""
        skipped = {"audio": "the audio tower", **self.skipped}
        tensors, stacks = {}, defaultdict[str, dict[int, LazyTensor]](dict)
        for stored in checkpoint.shapes:
            if re.search("|".join([self.redundant, _VISION_TOWER, *skipped, *[FP8_SCALES] * bool(self._fp8)]), stored):
                continue
            name = self._as_layer(stored).replace("language_model.", "")
            tensor = replace(self.stored(checkpoint, stored), is_rotated=self.rotation.rotates(stored))
            if expert := EXPERT.fullmatch(name):
                stacks[expert[1] + expert[3]][int(expert[2])] = tensor
            else:
                tensors[name] = tensor
        for name, stack in stacks.items():
            if sorted(stack) != list(range(len(stack))) or len(stack) != self.settings().get("expert_count"):
                raise ModelError(f"{name} exists for {len(stack)} experts, which does not match config.json")
            tensors[name] = joined([stack[index] for index in range(len(stack))], stacked=True)
        for pattern, what in skipped.items():
            if count := sum(bool(re.search(pattern, name)) for name in checkpoint.shapes):
                logger.warning("%s: leaving out %s (%d tensors)", self.folder.name, what, count)
        return tensors

    def _as_layer(self, name: str) -> str:
        """Return a tensor's name, with those under `mtp.` as the layers after the last."""
        found = _MTP.fullmatch(name) if self.keeps_mtp else None
        return f"model.layers.{self.layers + int(found[1] or 0)}.{found[2]}" if found else name

    def _mtp_name(self, name: str) -> tuple[str, str] | None:
        """Return what `_gguf_name` does for a tensor that only an MTP layer has, and otherwise None."""
        found = re.search(r"layers\.([0-9]+)\.(.*)\.weight$", name)
        if found and int(found[1]) >= self.layers and found[2] in _MTP_PARTS:
            return f"blk.{int(found[1])}.", f"nextn.{_MTP_PARTS[found[2]]}.weight"
        return None

    def _own_name(self, name: str) -> tuple[str, str] | None:
        """Return what `_gguf_name` does for a tensor of a module in `own_names`, and otherwise None."""
        found = re.fullmatch(r"(?:model\.)?(?:layers\.([0-9]+)\.)?(.*?)(\.weight|\.bias|)", name)
        if found and found[2] in self.own_names:
            return f"blk.{int(found[1])}." if found[1] else "", self.own_names[found[2]] + found[3]
        return None

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        """Return one tensor of the checkpoint, transposed if the family stores it so, and dequantized if FP8."""
        transposed = bool(re.search(self.transposed, name))
        if self._fp8 and checkpoint.dtypes.get(name) == FP8:
            return dequantized(checkpoint, name, self._fp8, transposed=transposed)
        checkpoint.require(name, "F32", "F16", "BF16")
        return LazyTensor.stored(checkpoint, name, transposed=transposed)


def _gguf_name(known: gguf.TensorNameMap, original: str) -> tuple[str, str]:
    """Return a tensor's GGUF name, split after the layer number.

    `known` covers only layer 0, since it takes seconds to build for many.
    """
    layer = re.search(r"\.([0-9]+)\.", original)
    if layer and (stack := _STACK.search(original)):
        return f"blk.{int(layer[1])}.", f"ffn_{stack[1]}_exps{stack[2] or '.weight'}"
    first = original.replace(layer[0], ".0.", 1) if layer else original
    suffixes = (".weight", ".bias", ".scale")
    name = known.get_name(first, suffixes) or known.get_name(f"model.{first}", suffixes) or ""
    before, _, after = name.rpartition("blk.0.")
    return f"{before}blk.{int(layer[1])}." if layer else "", after


def _are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    runs = np.array_split(np.arange(one.rows), -(-one.rows // 256))
    return one.shape == other.shape and all(one.read(rows).tobytes() == other.read(rows).tobytes() for rows in runs)
