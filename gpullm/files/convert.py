"""From a transformers checkpoint to a GGUF file that llama.cpp also reads, one tensor at a time and without torch."""

import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gpullm import quant
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import Checkpoint
from gpullm.files.convert_vocabulary import write_vocabulary
from gpullm.progress import Progress, track
from gpullm.storage import written_atomically

FORMAT_VERSION = 1
"""Stored as `gpullm.converter_version`, so that a later release knows what an earlier one wrote."""


def convert(folder: Path, output: Path, dtype: str, progress: Progress) -> None:
    """Matrices take `dtype`, or F16 if their rows are no whole number of its blocks. Vectors stay F32."""
    checkpoint = Checkpoint(folder)
    check_convertible(checkpoint.config)
    try:
        with written_atomically(output) as partial:
            writer = gguf.GGUFWriter(partial, "llama")
            try:
                _write(writer, checkpoint, dtype, progress)
            finally:
                writer.close()
    except (struct.error, OverflowError) as error:
        raise ModelError(f"{folder}: an entry of its JSON files is missing or wrong ({error})") from None
    except OSError as error:
        raise ModelError(f"cannot write {output}: {error.strerror or error}; GPULLM_CACHE chooses the folder") from None


def check_convertible(config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) not in ("llama", "mistral"):
        raise UnsupportedError(f"cannot convert the model type {kind!r}; the choices are llama and mistral")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise UnsupportedError(f"cannot convert a Llama whose activation is {activation!r}")


def _write(writer: gguf.GGUFWriter, checkpoint: Checkpoint, dtype: str, progress: Progress) -> None:
    try:
        rope_factors = _write_settings(writer, checkpoint.config)
        write_vocabulary(writer, checkpoint)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"{checkpoint.folder}: an entry of its JSON files is missing or wrong ({error!r})") from None
    writer.add_uint32("gpullm.converter_version", FORMAT_VERSION)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    plan = []
    for source, name in _tensor_names(checkpoint).items():
        shape = checkpoint.shapes[source]
        stored = "F32" if len(shape) == 1 else "F16" if shape[-1] % quant.block_values(dtype) else dtype
        size = quant.storage_bytes(stored, shape)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[stored])
        plan.append((source, name, stored))
    if rope_factors is not None:
        writer.add_tensor_info("rope_freqs.weight", rope_factors.shape, rope_factors.dtype, rope_factors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for source, name, stored in track(plan, f"Converting to {dtype}", progress):
        values = checkpoint.tensor(source)
        if ".attn_q." in name or ".attn_k." in name:
            values = _pair_neighbours(values, _head_size(checkpoint.config), name)
        writer.write_tensor_data(quant.encode(values, stored))
    if rope_factors is not None:
        writer.write_tensor_data(rope_factors)


def _write_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> np.ndarray | None:
    """Gives the divisors of the rope frequencies, if the model has any."""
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

    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta") or 10000)
    writer.add_rope_freq_base(base)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return None
        case "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(float(rope["factor"]))
            return None
        case "llama3":
            # Pairs that turn few times in the original context are slowed by the factor, those that turn many times
            # are left alone, and those between are blended.
            turns = (
                rope["original_max_position_embeddings"] * base ** -(np.arange(0, head_size, 2) / head_size) / math.tau
            )
            speed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
            return (1 / speed).astype(np.float32)
        case other:
            raise UnsupportedError(f"cannot convert the rope scaling {other!r}")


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


def _pair_neighbours(values: np.ndarray, head_size: int, name: str) -> np.ndarray:
    """transformers rotates row `i` of a head with row `i + size / 2`. GGUF's Llama wants them side by side."""
    if head_size < 2 or head_size % 2 or len(values) % head_size:
        raise ModelError(f"the {len(values)} rows of {name} are not heads of {head_size}, as config.json says")
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
