"""From a transformers checkpoint to a GGUF file that llama.cpp also reads, a few rows at a time and without torch."""

import math
import struct
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gpullm.conversion.convert_vocabulary import write_vocabulary
from gpullm.conversion.recoding import Options, Source, write_mix
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile, Metadata
from gpullm.files.checkpoint import Checkpoint
from gpullm.files.writer import Entries, read_entries
from gpullm.graph.ops.rotary import yarn_magnitude
from gpullm.progress import Progress

FORMAT_VERSION = 1
"""Stored as `gpullm.converter_version`, so that a later release knows what an earlier one wrote."""


def convert(checkpoint: Checkpoint, output: Path, mix: str, options: Options, progress: Progress) -> None:
    """Matrices take their types from the mix, and vectors are F32."""
    check_convertible(checkpoint.config)
    try:
        metadata, entries = _metadata(checkpoint)
        head_size, rope_factors = _head_size(checkpoint.config), _rope_factors(checkpoint.config)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        raise ModelError(f"{checkpoint.folder}: an entry of its JSON files is missing or wrong ({error!r})") from None
    sources = {
        name: _source(checkpoint, original, head_size if ".attn_q." in name or ".attn_k." in name else None)
        for original, name in _tensor_names(checkpoint).items()
    }
    if rope_factors is not None:
        sources["rope_freqs.weight"] = _vector(rope_factors)
    write_mix(output, mix, metadata, entries, sources, options, partial(progress, f"Converting to {mix}"))


def lossless_type(checkpoint: Checkpoint) -> str:
    """The float type that holds all of the checkpoint's matrices as they are."""
    types = {checkpoint.dtypes[name] for name, shape in checkpoint.shapes.items() if len(shape) > 1}
    return types.pop() if len(types) == 1 else "F32"


def check_convertible(config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) not in ("llama", "mistral"):
        raise UnsupportedError(f"cannot convert the model type {kind!r}; the choices are llama and mistral")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise UnsupportedError(f"cannot convert a Llama whose activation is {activation!r}")


def _metadata(checkpoint: Checkpoint) -> tuple[Metadata, Entries]:
    """The `gguf` package knows each key's name and type, but gives them up only as a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "metadata.gguf")
        with closing(gguf.GGUFWriter(path, "llama")) as writer:
            _write_settings(writer, checkpoint.config)
            _write_rope(writer, checkpoint.config)
            write_vocabulary(writer, checkpoint)
            writer.add_uint32("gpullm.converter_version", FORMAT_VERSION)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        return GgufFile(path).metadata, read_entries(path)


def _write_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    heads, head_size = config["num_attention_heads"], _head_size(config)
    writer.add_block_count(int(config["num_hidden_layers"]))
    writer.add_context_length(int(config["max_position_embeddings"]))
    if window := config.get("sliding_window"):
        writer.add_sliding_window(int(window))
    writer.add_embedding_length(int(config["hidden_size"]))
    writer.add_feed_forward_length(int(config["intermediate_size"]))
    writer.add_head_count(int(heads))
    writer.add_head_count_kv(int(config.get("num_key_value_heads") or heads))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(float(config["rms_norm_eps"]))
    writer.add_vocab_size(int(config["vocab_size"]))


def _rope(config: dict[str, Any]) -> tuple[str, float, dict[str, Any]]:
    """The kind of scaling, the base of the frequencies, and the scaling's parameters."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta") or 10000)
    return rope.get("rope_type") or rope.get("type") or "default", base, rope


def _write_rope(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    kind, base, rope = _rope(config)
    if kind not in ("default", "linear", "yarn", "llama3"):
        raise UnsupportedError(f"cannot convert the rope scaling {kind!r}")
    writer.add_rope_freq_base(base)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if kind == "yarn":
        magnitude = rope.get("attention_factor", rope.get("attn_factor"))
        if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            above, below = (yarn_magnitude(rope["factor"], rope[key]) for key in ("mscale", "mscale_all_dim"))
            magnitude = above / below
        original_context = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        writer.add_rope_scaling_orig_ctx_len(int(original_context))
        for add, value in (
            (writer.add_rope_scaling_yarn_attn_factor, magnitude),
            (writer.add_rope_scaling_yarn_ext_factor, rope.get("extrapolation_factor")),
            (writer.add_rope_scaling_yarn_beta_fast, rope.get("beta_fast")),
            (writer.add_rope_scaling_yarn_beta_slow, rope.get("beta_slow")),
        ):
            if value is not None:
                add(float(value))
        if rope.get("truncate") is not None:
            writer.add_bool("llama.rope.scaling.yarn_truncate", bool(rope["truncate"]))


def _rope_factors(config: dict[str, Any]) -> np.ndarray | None:
    """The divisors of the rope frequencies, if the model has any."""
    (kind, base, rope), head_size = _rope(config), _head_size(config)
    if kind != "llama3":
        return None
    # Pairs that turn few times in the original context are slowed by the factor, those that turn many times are left
    # alone, and those between are blended.
    turns = rope["original_max_position_embeddings"] * base ** -(np.arange(0, head_size, 2) / head_size) / math.tau
    return 1 / np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _tensor_names(checkpoint: Checkpoint) -> dict[str, str]:
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, min(len(checkpoint.shapes), 4096))
    if "lm_head.weight" not in checkpoint.shapes and not checkpoint.config.get("tie_word_embeddings"):
        raise ModelError(f"{checkpoint.folder}: there is no lm_head.weight, and config.json does not tie it")
    names = {}
    for source in checkpoint.shapes:
        is_derived = source.endswith("rotary_emb.inv_freq")
        is_tied = source == "lm_head.weight" and checkpoint.config.get("tie_word_embeddings")
        if not is_derived and not is_tied:
            if not (name := known.get_name(source, try_suffixes=(".weight", ".bias"))):
                raise ModelError(f"{checkpoint.folder}: a Llama has no tensor like {source}")
            names[source] = name
    return names


def _source(checkpoint: Checkpoint, name: str, rotated_head_size: int | None) -> Source:
    shape = checkpoint.shapes[name]
    if len(shape) not in (1, 2) or not all(shape):
        raise ModelError(f"{checkpoint.folder}: {name} has the shape {list(shape)}, which no tensor of a Llama has")
    order = np.arange(shape[0]) if rotated_head_size is None else _paired(shape[0], rotated_head_size, name)

    def read(start: int, stop: int) -> np.ndarray:
        rows = order[start:stop]
        first = int(rows.min())
        return checkpoint.read(name, first, int(rows.max()) + 1)[rows - first]

    if len(shape) == 1:
        return _vector(read(0, shape[0]))
    return Source(checkpoint.dtypes[name], shape, lambda start, stop: read(start, stop).view(np.uint8))


def _vector(values: np.ndarray) -> Source:
    return Source("F32", values.shape, lambda start, stop: values.astype(np.float32)[None].view(np.uint8))


def _paired(rows: int, head_size: int, name: str) -> np.ndarray:
    """transformers rotates row `i` of a head with row `i + size / 2`. GGUF's Llama wants them side by side."""
    if head_size < 2 or head_size % 2 or rows % head_size:
        raise ModelError(f"the {rows} rows of {name} are not heads of {head_size}, as config.json says")
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)
