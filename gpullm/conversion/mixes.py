"""Quantization mixes: which type each tensor gets. The rules are llama.cpp's, so a name like Q4_K_M means the same."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import gguf

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.files import Metadata


class MatrixPosition(NamedTuple):
    """The position of a matrix, `ordinal`, among the `total` that have its role."""

    ordinal: int
    total: int
    has_gqa: bool  # whether the model has at least four query heads for each KV head


Condition = Callable[[MatrixPosition], bool]
TypeRules = Mapping[str, Condition]
"""Types with their conditions. The first that holds applies."""

_NO_RULES: TypeRules = {}


class Mix(NamedTuple):
    """A type for most matrices, and the exceptions for three roles."""

    base: str
    values: TypeRules = _NO_RULES
    down: TypeRules = _NO_RULES
    attention_output: TypeRules = _NO_RULES
    dense: str | None = None  # the type of all but the experts, which leaves no room for rules


def _always(position: MatrixPosition) -> bool:
    return True


def _has_gqa(position: MatrixPosition) -> bool:
    return position.has_gqa


def _first(count: int) -> Condition:
    return lambda position: position.ordinal < count


def _first_fraction(parts: int) -> Condition:
    return lambda position: position.ordinal < position.total // parts


def _ends_and_every_third(position: MatrixPosition) -> bool:
    start, stop = position.total // 8, 7 * position.total // 8
    return position.ordinal not in range(start, stop) or position.ordinal in range(start + 2, stop, 3)


MIXES = {
    **{dtype: Mix(dtype) for dtype in (*quant.FLOAT_TYPES, "Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0")},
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
_ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}

_FOR_FALCON = {
    "Q4_K_M": MIXES["Q4_K_M"]._replace(down={"Q6_K": _first_fraction(16), "Q5_K": _ends_and_every_third}),
    "Q4_K_S": MIXES["Q4_K_S"]._replace(down={}),
    "Q3_K_L": MIXES["Q3_K_L"]._replace(down={"Q4_K": _always}, attention_output={"Q4_K": _always}),
    "Q3_K_M": Mix("Q3_K", MIXES["Q3_K_M"].values, {"Q5_K": _first_fraction(16), "Q4_K": _ends_and_every_third}),
    "Q2_K": MIXES["Q2_K"]._replace(attention_output={}),
}
# With eight experts, attention is so small a part of the model that more bits for it cost little.
_RICHER_WITH_EIGHT_EXPERTS = ("Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q3_K_M", "Q3_K_S", "Q2_K")
_LAYERS_AT_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}

# For row lengths that are not a multiple of a type's block size. After these comes F16.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "Q3_K": "Q4_0", "Q2_K": "Q4_0", "IQ4_XS": "IQ4_NL"}

_ROLES = {
    "output": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "values": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "keys": r"attn_k\.weight",
    "attention_output": r"attn_output\.weight",
    "down": r"ffn_down",
}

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


def canonical_mix(text: str) -> str:
    """Return the key of `MIXES` for a user's spelling of a type."""
    name = _ALIASES.get(text.upper(), text.upper())
    if name not in MIXES:
        raise UnsupportedError(f"cannot write the type {text}; the choices are {', '.join(MIXES)}")
    return name


def file_type(mix: str) -> int:
    """Return the value of `general.file_type` for a mix."""
    return gguf.LlamaFileType["ALL_F32" if mix == "F32" else f"MOSTLY_{mix}"].value


def tower_type(mix: str) -> str:
    """Return the type for a vision tower's matrices in a model of this mix. They get no fewer than eight bits."""
    return mix if mix in quant.FLOAT_TYPES else "Q8_0"


def choose_types(
    mix: str, shapes: Mapping[str, tuple[int, ...]], metadata: Metadata, *, pure: bool = False
) -> dict[str, TypeChoice]:
    """Choose a type for each tensor that a mix applies to. With `pure`, they all ask for its base type."""
    names = sorted((name for name in shapes if _is_weight_matrix(name, shapes[name])), key=_file_order)
    in_tower = dict.fromkeys(filter(_TOWER.match, names), tower_type(mix))
    names = [name for name in names if name not in in_tower]
    if pure or mix in quant.FLOAT_TYPES:
        wanted = dict.fromkeys(names, MIXES[mix].base)
    elif dense := MIXES[mix].dense:
        wanted = {name: MIXES[mix].base if re.search(r"_(ch)?exps\.", name) else dense for name in names}
    else:
        wanted = _wanted_types(mix, names, metadata)
    wanted |= in_tower
    return {name: TypeChoice(_with_fallback(dtype, shapes[name][-1]), dtype) for name, dtype in wanted.items()}


def _wanted_types(mix_name: str, names: list[str], metadata: Metadata) -> dict[str, str]:
    architecture = metadata.text("general.architecture")
    layers, experts, heads, kv_heads = (
        metadata.integer(f"{architecture}.{key}", 0, minimum=0, at=0)
        for key in ("block_count", "expert_count", "attention.head_count", "attention.head_count_kv")
    )
    is_falcon = architecture == "falcon"
    mix = (is_falcon and _FOR_FALCON.get(mix_name)) or MIXES[mix_name]
    # Of the Llamas with 80 layers, the one without GQA is the 65B.
    is_70b = layers == _LAYERS_AT_70B.get(architecture) and (architecture != "llama" or 0 < kv_heads < heads)
    rules = {"values": mix.values, "down": mix.down, "attention_output": mix.attention_output}
    if experts == 8:
        richer = {"Q5_K": _always} if mix_name in _RICHER_WITH_EIGHT_EXPERTS else {}
        rules |= {"keys": {"Q8_0": _always}, "values": {"Q8_0": _always}, "attention_output": richer}
    output_rules = {"Q8_0" if is_falcon or mix.base == "Q8_0" else "Q6_K": _always}
    rules["output" if "output.weight" in names else "embedding"] = output_rules

    roles = {name: next((role for role in _ROLES if re.search(_ROLES[role], name)), "") for name in names}
    totals, seen, wanted = {**Counter(roles.values()), "down": layers}, Counter[str](), {}
    for name, role in roles.items():
        # A layer with experts may have several down projections.
        index = _file_order(name)[0] if role == "down" and experts > 1 else seen[role]
        position = MatrixPosition(index, totals[role], has_gqa=0 < 4 * kv_heads <= heads)
        dtype = next((dtype for dtype, holds in rules.get(role, {}).items() if holds(position)), mix.base)
        wanted[name] = "Q5_K" if is_70b and role == "values" and dtype in ("Q3_K", "Q4_K") else dtype
        seen[role] += 1
    return wanted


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
