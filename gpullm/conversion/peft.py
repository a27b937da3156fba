"""The conversion of a PEFT adapter to llama.cpp's LoRA tensors, for a model of which only the GGUF file is at hand.

A LoRA must be renamed, permuted and split as the matrix that it changes was. So each goes through its family's own
converter, as a matrix that is kept in its two factors.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from gpullm import quant
from gpullm.conversion.families import families
from gpullm.conversion.family import EXPERT, Family
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.peft_files import MERGE_HINT, Lora, PeftAdapter
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import ArrayFile, Metadata, ModelFile
from gpullm.files.checkpoint import ModelFolder

# The entries of config.json that a family needs to arrange its matrices, with the GGUF keys that may have them.
_CONFIG_KEYS = {
    "num_hidden_layers": ["block_count"],
    "hidden_size": ["embedding_length"],
    "num_attention_heads": ["attention.head_count"],
    "head_dim": ["attention.key_length"],
    "num_local_experts": ["expert_count"],
    "shared_intermediate_size": ["expert_shared_feed_forward_length", "feed_forward_length"],
    "linear_num_key_heads": ["ssm.group_count"],
    "linear_num_value_heads": ["ssm.time_step_rank"],
    **{f"linear_{kind}_head_dim": ["ssm.state_size"] for kind in ("key", "value")},
    "indexer_head_dim": ["attention.indexer.key_length"],
}
# The architectures that a family writes besides its usual one.
_VARIANTS = {
    "gemma3": ["gemma-embedding"],
    "granitehybrid": ["granite", "granitemoe"],
    "nemotron_h": ["nemotron_h_moe"],
}
_STACK = re.compile(r"(.*\.experts)(\.base_layer)*")  # PEFT wraps a module once for each of its parameters
_TABLES = "token_embd.weight", "output.weight"
_NOT_LINEAR = r"(attn_kv_b|position_embd|token_types|per_layer_token_embd)\.weight"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, kw_only=True)
class _LowRank(LazyTensor):
    """The matrix `up @ down`, or a stack of them. Selecting its rows or columns selects those of one factor."""

    down: np.ndarray
    up: np.ndarray

    @classmethod
    def of(cls, origin: str, down: np.ndarray, up: np.ndarray) -> "_LowRank":
        return cls(origin, "F32", (*up.shape[:-1], down.shape[-1]), _never_read, down=down, up=up)

    def take(self, indexes: np.ndarray) -> "_LowRank":
        return self.of(self.origin, self.down, self.up[..., indexes, :])

    def take_columns(self, indexes: np.ndarray) -> "_LowRank":
        return self.of(self.origin, self.down[..., indexes], self.up)

    def require(self, holds: bool, wanted: str) -> None:
        if not holds:
            raise ModelError(f"the LoRA of {self.origin} is for {list(self.shape)}, but the model has {wanted}")


class _RecoveredFolder(ModelFolder):
    """A checkpoint's config, rebuilt from GGUF metadata. It has only the entries that converting a LoRA needs."""

    def __init__(self, metadata: Metadata, kind: type[Family], model_type: str) -> None:
        self.path, self.name = Path(), metadata.text("general.architecture")
        self.config = {entry: next(iter(accepted), None) for entry, accepted in kind.fixed.items()}
        self.config |= {"model_type": model_type, "num_local_experts": 0}
        for entry, keys in _CONFIG_KEYS.items():
            sizes = (int(np.max(metadata.get(f"{self.name}.{key}", 0))) for key in keys)  # one may be for each layer
            if size := next(filter(None, sizes), 0):
                self.config[entry] = size
        self.config["hybrid_override_pattern"] = "E" if self.config["num_local_experts"] else "-"
        if "head_dim" not in self.config and "num_attention_heads" in self.config:  # and not the family's default
            self.config["head_dim"] = self.config["hidden_size"] // self.config["num_attention_heads"]


def convert_lora(adapter: PeftAdapter, model: ModelFile) -> ArrayFile:
    """Return an adapter as llama.cpp's file would have it, with each LoRA's factor in its B. `model` may be closed."""
    family, arrays = _family(model, adapter), dict[str, np.ndarray]()
    for module, values in adapter.whole.items():
        _require_copy(module, values, "".join(_gguf_name(family, f"{module}.weight")), model)
    # PEFT also wraps modules that training never reaches, such as a vision tower's, and those keep a factor of zeros.
    trained = {module: lora for module, lora in adapter.loras.items() if lora.down.any() and lora.up.any()}
    loras = trained or {module: lora for module, lora in adapter.loras.items() if _is_known(family, module)}
    for original, matrix in _matrices(loras or adapter.loras, adapter, family, model):
        stem, name = _gguf_name(family, original)
        if not name:
            raise ModelError(f"there is a LoRA of {matrix.origin}, which is no known part of this language model")
        for part_name, part in _parts(family, name, matrix, is_arranged=bool(_loaded_name(family, original))):
            if (key := f"{stem}{part_name}.lora_a") in arrays:
                raise ModelError(f"there are two LoRAs of {stem}{part_name}")
            arrays[key] = part.down.T if part_name == "token_embd.weight" else part.down
            arrays[f"{stem}{part_name}.lora_b"] = part.up
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    return ArrayFile(keys | {"general.architecture": model.metadata.text("general.architecture")}, arrays)


def _family(model: ModelFile, adapter: PeftAdapter) -> Family:
    """Return the converter for the model's architecture that knows the most of the adapter's modules."""
    architecture = model.metadata.text("general.architecture")
    candidates = [
        kind(_RecoveredFolder(model.metadata, kind, model_type))
        for kind, model_type in {kind: model_type for model_type, kind in families().items()}.items()
        if architecture in (kind.architecture, *_VARIANTS.get(kind.architecture, ()))
    ]
    if not candidates:
        raise UnsupportedError(
            f"gpullm does not know PEFT's names for a {architecture}; convert the adapter with llama.cpp's "
            "convert_lora_to_gguf.py"
        )
    modules = {re.sub(r"\.[0-9]+\.", ".0.", module) for module in adapter.loras}
    return max(candidates, key=lambda family: sum(_is_known(family, module) for module in modules))


def _gguf_name(family: Family, original: str) -> tuple[str, str]:
    """Return what `Family.gguf_name` does, also for the modules that no checkpoint has, such as a tied LM head."""
    if loaded := _loaded_name(family, original):
        return loaded
    return ("", "output.weight") if original == "lm_head.weight" else family.gguf_name(original)


def _loaded_name(family: Family, original: str) -> tuple[str, str] | None:
    found = re.search(r"layers\.([0-9]{1,9})\.(.*?)(\.weight)?$", original)
    name = found and family.loaded_names.get(found[2])
    return (f"blk.{int(found[1])}.", f"{name}.weight") if found and name else None


def _is_known(family: Family, module: str) -> bool:
    return bool(_STACK.fullmatch(module) or _gguf_name(family, EXPERT.sub(r"\1\3", module) + ".weight")[1])


def _matrices(
    loras: Mapping[str, Lora], adapter: PeftAdapter, family: Family, model: ModelFile
) -> Iterator[tuple[str, _LowRank]]:
    """Yield each changed tensor's name in a checkpoint, and its change. A layer's experts are stacked."""
    singles, stacks = defaultdict[str, dict[int, Lora]](dict), defaultdict[str, list[Lora]](list)
    for module, lora in loras.items():
        if stack := _STACK.fullmatch(module):
            stacks[stack[1]].append(lora)
            continue
        lora = Lora(lora.down, lora.up * np.float32(adapter.factor(module, len(lora.down))))
        if expert := EXPERT.fullmatch(module):
            singles[expert[1] + expert[3]][int(expert[2])] = lora
        else:
            yield f"{module}.weight", _LowRank.of(module, *lora)
    for module, experts in singles.items():
        yield f"{module}.weight", _stacked(module, experts, family.config.integer("num_local_experts", minimum=0))
    for module, parameters in stacks.items():
        for name, matrix in _unpacked(module, parameters, adapter, family, model):
            yield name, replace(matrix, up=matrix.up * np.float32(adapter.factor(name, matrix.up.shape[-1])))


def _stacked(module: str, experts: Mapping[int, Lora], count: int) -> _LowRank:
    """Stack the LoRAs of experts that are modules of their own. Zeros make up for a lower rank, or for none."""
    sizes = {(len(up), down.shape[1]) for down, up in experts.values()}
    if max(experts) >= count or len(sizes) > 1:
        raise ModelError(f"the LoRAs of {module} do not fit the model's {count} experts")
    (outputs, inputs), rank = sizes.pop(), max(len(down) for down, _ in experts.values())
    downs, ups = np.zeros((count, rank, inputs), np.float32), np.zeros((count, outputs, rank), np.float32)
    for index, (down, up) in experts.items():
        downs[index, : len(down)], ups[index, :, : len(down)] = down, up
    return _LowRank.of(module, downs, ups)


def _unpacked(
    module: str, loras: list[Lora], adapter: PeftAdapter, family: Family, model: ModelFile
) -> list[tuple[str, _LowRank]]:
    """Return the changes of a layer's stacks of experts, which PEFT has as `target_parameters`.

    PEFT does not save which parameter a LoRA is for, nor whether it is transposed, so the shapes must tell.
    """
    stem = family.gguf_name(f"{module}.down_proj")[0]
    if not (entry := model.tensors.get(f"{stem}ffn_down_exps.weight")):
        raise ModelError(f"there is a LoRA of {module}, and the model has no stack of experts there")
    count, hidden_size, size = entry.shape
    is_gated = any(f"{stem}ffn_{kind}_exps.weight" in model.tensors for kind in ("gate", "gate_up"))
    names = {(hidden_size, size): "down_proj", ((1 + is_gated) * size, hidden_size): "gate_" * is_gated + "up_proj"}
    is_likely = adapter.has_stored_orientation and not re.search(family.transposed, f"{module}.down_proj")
    for is_transposed in (is_likely, not is_likely):
        shapes = [(len(up), down.shape[1])[:: -1 if is_transposed else 1] for down, up in loras]
        if len(names) == 2 and all(shape in names for shape in shapes) and not any(len(x.down) % count for x in loras):
            break
    else:
        raise ModelError(f"the LoRAs of {module} do not fit the model's {count} experts of {[hidden_size, size]}")
    matrices = []
    for (down, up), shape in zip(loras, shapes, strict=True):
        # A's rows are ordered by expert, and B's columns by rank.
        down, up = down.reshape(count, -1, down.shape[1]), up.reshape(len(up), -1, count).transpose(2, 0, 1)
        name = f"{module}.{names[shape[0], shape[1]]}"
        matrices.append((name, _LowRank.of(name, *((up.mT, down.mT) if is_transposed else (down, up)))))
    return matrices


def _parts(family: Family, name: str, matrix: _LowRank, *, is_arranged: bool) -> Iterator[tuple[str, _LowRank]]:
    """Yield the LoRAs of the GGUF matrices that a matrix becomes. Those of fused experts are split too."""
    refusal = UnsupportedError(
        f"a LoRA of {matrix.origin} is not supported, since that module does not run as a linear layer; "
        f"leave it out of target_modules, or {MERGE_HINT}"
    )
    if re.fullmatch(_NOT_LINEAR, name) or (name == "token_embd.weight" and not family.takes_embedding_lora):
        raise refusal
    try:
        adapted = {name: matrix} if is_arranged else family.adapt(name, matrix)
    except IndexError:
        raise ModelError(f"the LoRA of {matrix.origin} is for {list(matrix.shape)}, which the model has not") from None
    for whole_name, whole in adapted.items():
        for part_name, part in Family.adapt(family, whole_name, whole).items():
            if isinstance(part, _LowRank):  # and no constant that the family adds
                if part.read is not _never_read:
                    raise refusal
                yield part_name, part


def _require_copy(module: str, values: np.ndarray, name: str, model: ModelFile) -> None:
    """Raise unless a weight that PEFT has saved whole is the model's own embedding or output, but for rounding."""
    refusal = f"the adapter replaces the weight of {module}, which is not supported; {MERGE_HINT}"
    if name not in _TABLES:
        raise UnsupportedError(refusal)
    entry = model.tensors[name := name if name in model.tensors else _TABLES[0]]  # the two may be tied
    if values.shape != entry.shape:
        raise UnsupportedError(f"{refusal}. It is {list(values.shape)}, and the model's is {list(entry.shape)}")
    row_bytes = entry.size // len(values)
    tolerance = 0.01 if entry.dtype in quant.FLOAT_TYPES else 0.05 if row_bytes >= entry.shape[1] else 0.5
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    limits = tolerance * (lengths + 0.01 * lengths.mean())  # since a row that was never trained may round to zero
    with closing(ModelFile(model.paths[0])) as file:
        for start in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(start, stop := min(start + _ROWS_AT_ONCE, len(values)))
            with file.reading(name, start * row_bytes, stop * row_bytes) as data:
                errors = np.linalg.norm(quant.decode(data.reshape(-1, row_bytes), entry.dtype) - values[rows], axis=1)
            if (differs := errors > limits[rows]).any():
                raise UnsupportedError(f"{refusal}. Its row {start + differs.argmax()} differs from the model's")


def _never_read(rows: np.ndarray) -> NoReturn:
    raise AssertionError("a LoRA stays in its factors")
