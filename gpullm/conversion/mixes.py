"""Quantization mixes: which type each tensor gets. The rules are llama.cpp's, so a name like Q4_K_M means the same."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import gguf

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.files import Metadata
from gpullm.quant.grids import GRID_ENCODINGS


class MatrixPosition(NamedTuple):
    """The position of a matrix, `ordinal`, among the `total` that have its role."""

    ordinal: int
    total: int
    has_gqa: bool  # whether the model has at least four query heads for each KV head
    experts: int
    earlier: int  # matrices of its role, which is not `ordinal` where a layer has several


Condition = Callable[[MatrixPosition], bool]
TypeRules = Mapping[str, Condition]
"""Types with their conditions. The first that holds applies."""

_NO_RULES: TypeRules = {}


class Mix(NamedTuple):
    """A type for most matrices, and the exceptions for some roles."""

    base: str
    values: TypeRules = _NO_RULES
    down: TypeRules = _NO_RULES
    attention_output: TypeRules = _NO_RULES
    queries: TypeRules = _NO_RULES
    keys: TypeRules = _NO_RULES
    gate: TypeRules = _NO_RULES
    up: TypeRules = _NO_RULES
    embedding: TypeRules = _NO_RULES  # unless it is tied to the output
    output: str = "Q6_K"
    dense: str | None = None  # the type of all but the experts, which leaves no room for rules


def _always(position: MatrixPosition) -> bool:
    return True


def _has_gqa(position: MatrixPosition) -> bool:
    return position.has_gqa


def _first(count: int) -> Condition:
    return lambda position: position.ordinal < count


def _first_fraction(parts: int) -> Condition:
    return lambda position: position.ordinal < position.total // parts


def _middle(position: MatrixPosition) -> bool:
    return position.total // 8 <= position.ordinal < 7 * position.total // 8


def _ends_and_every_third(position: MatrixPosition) -> bool:
    return not _middle(position) or (position.ordinal - position.total // 8) % 3 == 2


def _two_bit(base: str, richer: str, attention_output: TypeRules = _NO_RULES) -> Mix:
    values = {"Q4_K": lambda position: position.has_gqa or position.experts >= 4, richer: _always}
    down = {richer: lambda position: position.earlier < position.total // 8}
    return Mix(base, values, down, attention_output, embedding={richer: _always}, output="Q5_K")


MIXES = {
    **{dtype: Mix(dtype) for dtype in quant.FLOAT_TYPES},
    "Q8_0": Mix("Q8_0", output="Q8_0"),
    **{dtype: Mix(dtype) for dtype in ("Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0")},
    "Q5_K_M": Mix("Q5_K", {"Q6_K": _ends_and_every_third}, {"Q6_K": _ends_and_every_third}),
    "Q5_K_S": Mix("Q5_K"),
    "Q4_K_M": Mix("Q4_K", {"Q6_K": _ends_and_every_third}, {"Q6_K": _ends_and_every_third}),
    "Q4_K_S": Mix("Q4_K", {"Q5_K": _first(4)}, {"Q5_K": _first_fraction(8)}),
    "IQ4_NL": Mix("IQ4_NL", {"Q5_K": _has_gqa}, {"Q5_K": _first_fraction(8)}),
    "IQ4_XS": Mix("IQ4_XS", {"Q5_K": _has_gqa}, {"Q5_K": _first_fraction(8)}),
    "Q3_K_L": Mix("Q3_K", {"Q5_K": _always}, {"Q5_K": _always}, {"Q5_K": _always}),
    "Q3_K_M": Mix(
        "Q3_K", {"Q5_K": _first(2), "Q4_K": _always}, {"Q5_K": _first_fraction(16), "Q4_K": _always}, {"Q4_K": _always}
    ),
    "Q3_K_S": Mix("Q3_K"),
    "Q2_K": Mix("Q2_K", {"Q4_K": _has_gqa, "Q3_K": _always}, {"Q3_K": _always}, {"Q3_K": _always}),
    "MXFP4_MOE": Mix("MXFP4", dense="Q8_0"),
}

CALIBRATED_MIXES = {
    **MIXES,
    "Q5_0": Mix("Q5_0", down={"Q5_1": _first_fraction(8)}),
    "Q4_0": Mix("Q4_0", down={"Q4_1": _first_fraction(8)}),
    "IQ4_NL": MIXES["IQ4_NL"]._replace(down={}),
    "IQ4_XS": MIXES["IQ4_XS"]._replace(down={}),
    "IQ3_M": Mix("IQ3_S", {"Q4_K": _always}, {"Q4_K": _first_fraction(8)}, {"Q4_K": _always}),
    "IQ3_S": Mix("IQ3_S", {"Q4_K": _has_gqa}),
    "IQ3_XS": Mix("IQ3_S", {"Q4_K": _has_gqa})._replace(
        queries={"IQ3_XXS": _always}, keys={"IQ3_XXS": _always}, gate={"IQ3_XXS": _middle}, up={"IQ3_XXS": _middle}
    ),
    "IQ3_XXS": Mix("IQ3_XXS", {"Q4_K": _has_gqa}, attention_output={"IQ3_S": _always}, output="Q5_K")._replace(
        queries={"IQ2_S": _always}, keys={"IQ2_S": _always}, embedding={"IQ3_S": _always}
    ),
    "IQ2_M": _two_bit("IQ2_S", "IQ3_S", {"IQ3_S": _always}),
    "IQ2_S": _two_bit("IQ2_XS", "IQ3_S", {"IQ3_S": _always}),
    "IQ2_XS": _two_bit("IQ2_XS", "Q2_K"),
    "IQ2_XXS": _two_bit("IQ2_XXS", "Q2_K"),
}
"""The mixes as they are with calibration or an importance matrix, and those that need one."""

_ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}

_FOR_FALCON = {
    "Q4_K_M": MIXES["Q4_K_M"]._replace(down={"Q6_K": _first_fraction(16), "Q5_K": _ends_and_every_third}),
    "Q4_K_S": MIXES["Q4_K_S"]._replace(down={}),
    "Q3_K_L": MIXES["Q3_K_L"]._replace(down={"Q4_K": _always}, attention_output={"Q4_K": _always}),
    "Q3_K_M": Mix("Q3_K", MIXES["Q3_K_M"].values, {"Q5_K": _first_fraction(16), "Q4_K": _ends_and_every_third}),
    **{name: CALIBRATED_MIXES[name]._replace(attention_output={}) for name in ("Q2_K", "IQ3_M", "IQ3_XXS")},
}
# With eight experts, attention is so small a part of the model that more bits for it cost little.
_RICHER_WITH_EIGHT_EXPERTS = re.compile(r"IQ.*|Q4_K_.|Q3_K_[MS]|Q2_K")
_LAYERS_AT_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}

# For row lengths that are not a multiple of a type's block size. After these comes F16.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "Q3_K": "Q4_0", "Q2_K": "Q4_0"}
_FALLBACKS |= dict.fromkeys(("IQ4_XS", *GRID_ENCODINGS), "IQ4_NL")

_ROLES = {
    "output": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "values": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "keys": r"attn_k\.weight",
    "queries": r"attn_q\.weight",
    "attention_output": r"attn_output\.weight",
    "up": r"ffn_up",
    "gate": r"ffn_gate",
    "down": r"ffn_down",
}
_FEED_FORWARD = "up", "gate", "down"

# Matrices that are tiny, that steer the rest, or that no matmul reads.
_NEVER_QUANTIZED = (
    r"_norm\.weight",
    r"ffn_gate_(inp|tid2eid)\.weight|engram_gate\.weight|indexer\.[kq]_proj\.weight",  # routers and gates
    r"^(position_embd|token_types)\.weight|attn_rel_b\.weight|\.position_embd|\.rel_pos",  # positions
    r"ssm_conv1d|shortconv\.conv\.weight|conv2d_spatial\.weight|conv_dw|^a\.conv1d\.|\.patch_(embd|merger)",  # kernels
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",  # RWKV
    r"(attn_[kv]|_post)_conv\.weight|_(clip|res_query|rel_bias)\.weight|\.loop_",  # Inkling 2
    r"ple_conv1d",  # after n-gram embeddings
    r"altup|laurel|per_layer_model_proj",  # Gemma 3n
    r"sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd|^a\.gen\.wav\.quant\.",  # images and sound
)
# The tensors of a vision or audio tower, which Ollama keeps in the model's file, and those of them that a matmul reads.
_TOWER = re.compile(r"(v|a|mm)\.")
_TOWER_MATRIX = re.compile(r"(v\.(blk|deepstack)\..+|mm\.([0-9]+|model\.fc))\.weight")


class TypeChoice(NamedTuple):
    """The type that a tensor gets, and the one that the mix asked for."""

    dtype: str
    wanted: str  # differs if `dtype` is a fallback


def canonical_mix(text: str, *, is_calibrated: bool = False) -> str:
    """Return the key of `MIXES` or `CALIBRATED_MIXES` for a user's spelling of a type."""
    name, mixes = _ALIASES.get(text.upper(), text.upper()), CALIBRATED_MIXES if is_calibrated else MIXES
    if name in CALIBRATED_MIXES.keys() - mixes.keys():
        raise UnsupportedError(f"cannot write the type {name} without `gpullm quantize --calibrate` or `--imatrix`")
    if name not in mixes:
        raise UnsupportedError(f"cannot write the type {text}; the choices are {', '.join(mixes)}")
    return name


def file_type(mix: str) -> int:
    """Return the value of `general.file_type` for a mix."""
    return gguf.LlamaFileType["ALL_F32" if mix == "F32" else f"MOSTLY_{mix}"].value


def tower_type(mix: str) -> str:
    """Return the type for a vision tower's matrices in a model of this mix. They get no fewer than eight bits."""
    return mix if mix in quant.FLOAT_TYPES else "Q8_0"


def choose_types(
    mix: str,
    shapes: Mapping[str, tuple[int, ...]],
    metadata: Metadata,
    *,
    pure: bool = False,
    is_calibrated: bool = False,
    tensor_types: Sequence[tuple[str, str]] = (),
) -> dict[str, TypeChoice]:
    """Choose a type for each tensor that a mix applies to. With `pure`, they all ask for its base type.

    `tensor_types` are regular expressions with their types. The first that is found in a name overrules the mix.
    """
    names = sorted((name for name in shapes if _is_weight_matrix(name, shapes[name])), key=_file_order)
    named = named_types(names, tensor_types)
    in_tower = dict.fromkeys(filter(is_in_tower, names), tower_type(mix))
    names, rules = [name for name in names if name not in in_tower], (CALIBRATED_MIXES if is_calibrated else MIXES)[mix]
    if pure or mix in quant.FLOAT_TYPES:
        wanted = dict.fromkeys(names, rules.base)
    elif rules.dense:
        wanted = {name: rules.base if re.search(r"_(ch)?exps\.", name) else rules.dense for name in names}
    else:
        wanted = _wanted_types(mix, rules, {name: shapes[name][-1] for name in names}, metadata)
    wanted |= in_tower | named
    return {name: TypeChoice(_with_fallback(dtype, shapes[name][-1]), dtype) for name, dtype in wanted.items()}


def named_types(names: Sequence[str], tensor_types: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the type of the first pattern that each name has. A pattern that decides nothing is an error."""
    named: dict[str, str] = {}
    for pattern, dtype in tensor_types:
        if not (found := [name for name in names if name not in named and re.search(pattern, name)]):
            is_hidden = any(re.search(pattern, name) for name in names)
            reason = "only tensors that an earlier one has" if is_hidden else "no matrix that can be quantized"
            raise ValueError(f"the tensor type's pattern {pattern!r} matches {reason}")
        named |= dict.fromkeys(found, dtype)
    return named


def is_in_tower(name: str) -> bool:
    """Return whether a tensor is a vision or audio tower's."""
    return bool(_TOWER.match(name))


def _wanted_types(mix_name: str, mix: Mix, row_lengths: Mapping[str, int], metadata: Metadata) -> dict[str, str]:
    architecture = metadata.text("general.architecture")
    layers, experts, heads, kv_heads = (
        metadata.integer(f"{architecture}.{key}", 0, minimum=0, at=0)
        for key in ("block_count", "expert_count", "attention.head_count", "attention.head_count_kv")
    )
    if architecture == "falcon":
        mix = _FOR_FALCON.get(mix_name, mix)._replace(output="Q8_0")
    if experts == 8:
        mix = _with_eight_experts(mix_name, mix)
    # Of the Llamas with 80 layers, the one without GQA is the 65B.
    is_70b = layers == _LAYERS_AT_70B.get(architecture) and (architecture != "llama" or 0 < kv_heads < heads)
    has_richer_values = is_70b and not mix_name.startswith("IQ2")

    roles = {name: next((role for role in _ROLES if re.search(_ROLES[role], name)), "") for name in row_lengths}
    output_role = "output" if "output.weight" in roles else "embedding"
    totals, seen, wanted = {**Counter(roles.values()), **dict.fromkeys(_FEED_FORWARD, layers)}, Counter[str](), {}
    for name, role in roles.items():
        # A layer with experts may have several matrices of one role.
        index = _file_order(name)[0] if role in _FEED_FORWARD and experts > 1 else seen[role]
        position = MatrixPosition(index, totals[role], 0 < 4 * kv_heads <= heads, experts, seen[role])
        if role == output_role:
            dtype = "Q8_0" if mix.output == "Q5_K" and row_lengths[name] % 256 else mix.output
        else:
            dtype = next((dtype for dtype, holds in getattr(mix, role, {}).items() if holds(position)), mix.base)
        wanted[name] = "Q5_K" if has_richer_values and role == "values" and dtype in ("Q3_K", "Q4_K") else dtype
        seen[role] += 1
    return wanted


def _with_eight_experts(name: str, mix: Mix) -> Mix:
    if name == "IQ3_M":
        mix = mix._replace(down={"Q4_K": _ends_and_every_third})
    attention = {"Q4_K" if name.startswith("IQ2") else "Q8_0": _always}
    richer = {"Q5_K": _always} if _RICHER_WITH_EIGHT_EXPERTS.fullmatch(name) else {}
    return mix._replace(keys=attention, values=attention, attention_output=richer)


def may_be_rounded(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether readers accept the tensor in types other than F32."""
    return _is_weight_matrix(name, shape) or name == "per_layer_model_proj.weight"


def _is_weight_matrix(name: str, shape: tuple[int, ...]) -> bool:
    if _TOWER.match(name) and not (len(shape) == 2 and _TOWER_MATRIX.fullmatch(name)):
        return False
    has_rows = any(size > 1 for size in shape[:-1])
    return has_rows and name.endswith("weight") and not re.search("|".join(_NEVER_QUANTIZED), name)


def _file_order(name: str) -> tuple[int, str]:
    layer = re.match(r"blk\.([0-9]+)\.", name)
    return int(layer[1]) if layer else -1, name


def _with_fallback(dtype: str, columns: int) -> str:
    return next(fit for fit in (dtype, _FALLBACKS.get(dtype, dtype), "F16") if not columns % quant.block_values(fit))
