"""The model files of Ollama's library, translated to the keys and tensor names that llama.cpp's converter writes."""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gguf
import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.files.header import TensorEntry

Keys = dict[str, Any]
Tensors = Mapping[str, TensorEntry]

IMAGE_KEYS = "rope.dimension_sections", "n_deepstack_layers"
"""The keys that `translate` may add and that change nothing for text."""

_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.type": "rope.scaling.type",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Its converter writes these for entries that config.json lacks.
_UNSET = {
    "rope.scaling.type": ("", "default"),
    "rope.scaling.yarn_beta_fast": (0,),
    "rope.scaling.yarn_beta_slow": (0,),
}
_TENSOR_NAMES = {
    "gpt-oss": {"attn_out.": "attn_output.", "attn_sinks$": "attn_sinks.weight", "ffn_norm.": "post_attention_norm."},
    "gemma4": {"ffn_gate_inp.per_expert_scale$": "ffn_down_exps.scale"},
    **{name: {"ssm_dt$": "ssm_dt.bias"} for name in ("qwen35", "qwen35moe", "qwen3next")},
}
_EMBEDDING_GEMMA_NAMES = {
    "dense.0.weight": "dense_2.weight",
    "dense.1.weight": "dense_3.weight",
    "norm.weight": "output_norm.weight",
}
_TOKEN_ARRAYS = "tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"
_GEMMA3_OLLAMA_KEYS = (
    *("gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image"),
    *("gemma3.vision.block_count", "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)
_GEMMA3_IMAGE_TOKENS = "<start_of_image>", "<end_of_image>"
_GEMMA3_TEMPLATE = """\
{{- bos_token }}
{%- set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if system else 0:] %}
    {%- if message.role not in ('user', 'assistant') %}{{ raise_exception('Gemma 3 has no role ' ~ message.role) }}{% endif %}
    {{- '<start_of_turn>' ~ ('user' if message.role == 'user' else 'model') ~ '\\n' ~ (system if loop.first else '') }}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {{- '<start_of_image>' if part.type == 'image' else part.text | trim }}
    {%- endfor %}
    {{- '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""  # noqa: E501


def translate(stored: Mapping[str, Any], tensors: Tensors) -> tuple[Keys, dict[str, TensorEntry]]:
    """Return a file's keys and tensors under the usual names, with what Ollama's engine assumes filled in.

    Any other file comes back as it is. Values are not checked here, since their readers do that.
    """
    keys = dict(stored)
    if not isinstance(architecture := keys.get("general.architecture"), str):
        return keys, dict(tensors)
    if architecture == "gptoss":
        keys = _moved(keys, architecture := "gpt-oss")
        _complete_gpt_oss(keys, tensors)
    elif architecture == "gemma3" and "dense.0.weight" in tensors:
        keys.setdefault("tokenizer.ggml.add_space_prefix", False)
        keys.pop("gemma3.attention.causal", None)
        keys = _moved(keys, architecture := "gemma-embedding")
        tensors = {_EMBEDDING_GEMMA_NAMES.get(name, name): entry for name, entry in tensors.items()}
    elif complete := _COMPLETIONS.get(architecture):
        complete(keys, tensors)
    for theirs, usual in _KEY_NAMES.items():
        if f"{architecture}.{theirs}" in keys:
            keys.setdefault(f"{architecture}.{usual}", keys.pop(f"{architecture}.{theirs}"))
    for key, unset in _UNSET.items():
        if _is_one_of(keys, f"{architecture}.{key}", *unset):
            del keys[f"{architecture}.{key}"]
    if isinstance(letters := keys.get(key := "tokenizer.ggml.precompiled_charsmap"), tuple):
        with suppress(TypeError, ValueError):
            keys[key] = np.frombuffer(base64.b64decode("".join(letters)), np.uint8)

    def usual_name(name: str) -> str:
        for theirs, usual in _TENSOR_NAMES.get(architecture, {}).items():
            pattern = r"^(blk\.[0-9]+\.)" + theirs.replace(".", r"\.")
            if (new := re.sub(pattern, rf"\g<1>{usual}", name)) not in tensors:
                return new
        return name

    return keys, {usual_name(name): entry for name, entry in tensors.items()}


def _moved(keys: Keys, architecture: str) -> Keys:
    """Return the keys as those of another architecture."""
    moved = {re.sub(rf"^{keys['general.architecture']}\.", f"{architecture}.", key): x for key, x in keys.items()}
    return moved | {"general.architecture": architecture}


def _is_one_of(keys: Keys, key: str, *values: object) -> bool:
    return isinstance(keys.get(key), str | int | float) and keys[key] in values


def _complete_gpt_oss(keys: Keys, tensors: Tensors) -> None:
    if "blk.0.ffn_gate_up_exps.weight" in tensors:
        raise UnsupportedError("this is Ollama's first gpt-oss, whose experts have interleaved rows; pull it again")
    keys.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if (gates := tensors.get("blk.0.ffn_gate_exps.weight")) and len(gates.shape) == 3:
        keys.setdefault("gpt-oss.expert_feed_forward_length", gates.shape[1])
    keys["tokenizer.ggml.pre"] = "gpt-4o"


def _complete_gemma3(keys: Keys, tensors: Tensors) -> None:
    epsilon, has_tower = "gemma3.attention.layer_norm_rms_epsilon", any(name.startswith("v.") for name in tensors)
    if not (tensors and (has_tower or epsilon not in keys or any(key in keys for key in _GEMMA3_OLLAMA_KEYS))):
        return
    keys.setdefault(epsilon, 1e-6)
    keys.setdefault("gemma3.rope.freq_base", keys.get("gemma3.rope.global.freq_base", 1e6))
    keys.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    # The 4B, 12B and 27B scale their rope, and the 1B has no cap on its logits, whatever these files say.
    is_large = _is_one_of(keys, "gemma3.block_count", 34, 48, 62) or _is_one_of(keys, "gemma3.context_length", 131072)
    if is_large and "gemma3.rope.scaling.type" not in keys:
        keys |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    if _is_one_of(keys, "gemma3.block_count", 26) and _is_one_of(keys, "gemma3.final_logit_softcapping", 30):
        del keys["gemma3.final_logit_softcapping"]
    if embedding := tensors.get("token_embd.weight"):  # which has no row for the token of an image
        arrays = (key for key in _TOKEN_ARRAYS if isinstance(keys.get(key), tuple | np.ndarray))
        keys |= {key: keys[key][: embedding.shape[0]] for key in arrays}
    _mark_as_control(keys, _GEMMA3_IMAGE_TOKENS)


def _mark_as_control(keys: Keys, tokens: tuple[str, ...]) -> None:
    """Make these special tokens. Ollama stores them as ordinary ones, since it inserts them by their ids."""
    texts, types = keys.get("tokenizer.ggml.tokens"), keys.get("tokenizer.ggml.token_type")
    if isinstance(texts, tuple) and isinstance(types, np.ndarray) and len(types) == len(texts):
        keys["tokenizer.ggml.token_type"] = types = types.copy()
        types[[texts.index(token) for token in tokens if token in texts]] = gguf.TokenType.CONTROL


def _complete_gemma4(keys: Keys, tensors: Tensors) -> None:
    if _is_one_of(keys, "tokenizer.ggml.model", "llama") and "tokenizer.ggml.merges" in keys:
        keys["tokenizer.ggml.model"] = "gemma4"


def _complete_qwen35(keys: Keys, tensors: Tensors) -> None:
    """Derive which layers are recurrent. Ollama marks them as having no KV heads."""
    stem = f"{keys['general.architecture']}.attention"
    if isinstance(heads := keys.get(f"{stem}.head_count_kv"), np.ndarray) and not heads.all():
        keys.setdefault(f"{stem}.recurrent_layers", heads == 0)
    _complete_mrope(keys, (11, 11, 10) if any(name.startswith("v.") for name in tensors) else ())


def _complete_qwen3vl(keys: Keys, tensors: Tensors) -> None:
    architecture = keys["general.architecture"]
    _complete_mrope(keys, (24, 20, 20))
    if isinstance(mergers := keys.get(f"{architecture}.vision.deepstack_visual_indexes"), np.ndarray):
        keys.setdefault(f"{architecture}.n_deepstack_layers", len(mergers))
    if (gates := tensors.get("blk.0.ffn_gate_exps.weight")) and len(gates.shape) == 3:
        keys.setdefault(f"{architecture}.expert_feed_forward_length", gates.shape[1])
    if _is_one_of(keys, "tokenizer.ggml.pre", "default"):
        keys["tokenizer.ggml.pre"] = "qwen2"


def _complete_mrope(keys: Keys, published: tuple[int, ...]) -> None:
    """Give M-RoPE four sections under the usual key. A file that states none has those of the `published` models."""
    stem = keys["general.architecture"]
    stated = (keys.get(f"{stem}.{key}") for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections"))
    sections = next((one for one in stated if isinstance(one, np.ndarray) and one.size), np.array(published, np.int32))
    if sections.size == 3:
        sections = np.pad(sections, (0, 1))
    if sections.size:
        keys[f"{stem}.rope.dimension_sections"] = sections


_COMPLETIONS: dict[str, Callable[[Keys, Tensors], None]] = {
    "gemma3": _complete_gemma3,
    "gemma4": _complete_gemma4,
    "qwen3vl": _complete_qwen3vl,
    "qwen3vlmoe": _complete_qwen3vl,
    "qwen35": _complete_qwen35,
    "qwen35moe": _complete_qwen35,
    "qwen3next": _complete_qwen35,
}
