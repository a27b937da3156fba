"""Write seeded random weights and models in any format, quickly and with no download.

    python -m bench.synthetic llama-3.2-1b Q4_K_M model.gguf

A type that `gpullm quantize` writes is the same mix here as there, so Q4_0 has an output matrix in Q6_K. Any other
format, or any format with --pure, is that of every matrix.
"""

import argparse
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bench.shapes import SHAPES, Shape
from gpullm import quant
from gpullm.conversion import mixes
from gpullm.files import GgufFile, Metadata, writer

_POOL_VALUES = 1 << 21
_DISTINCT_BLOCKS = 4099  # a prime, so that rows which are drawn from them do not repeat

BEYOND_GGUF = ("Q1_0", "Q2_0", "F8_E4M3")
"""The formats that the `gguf` package cannot decode. The tests hold gpullm's decoding of them to llama.cpp's."""

# Which float16 of a block is its scale, where that is not the first.
_SCALE_INDEXES = {"Q2_K": -2, "Q3_K": -1, "Q6_K": -1, "TQ1_0": -1, "TQ2_0": -1}
# Where the next float16 scales a minimum: its ratio to the scale, chosen to put the mean near zero.
_MIN_SCALE_RATIOS = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q4_1": -7.5, "Q5_1": -15.5}

VALUE_RANGES = {
    r"ssm_dt\.bias": (-4, 0),  # so that some states last for many tokens
    r"\.bias": (-0.3, 0.3),
    r"ssm_a$": (-2, -0.1),
    r"(ssm|ple)_conv1d|shortconv\.conv": (-1, 1),
    r"ssm_d$|ssm_norm": (0.5, 1.5),
}
"""The value ranges of tensors that are neither matrices nor norm weights, by name pattern. The first match wins."""

UNQUANTIZED = r"gate_inp"
"""The name pattern of the matrices that stay in F32: the MoE routers."""


def dequantize(data: np.ndarray, dtype: str) -> np.ndarray:
    """Dequantize with the `gguf` package wherever it can, so that expected values do not depend on gpullm."""
    if dtype in BEYOND_GGUF:
        return quant.decode(data, dtype)
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype])


def random_matrix(random: np.random.Generator, dtype: str, rows: int, columns: int, spread: float = 1.0) -> np.ndarray:
    """Return a random matrix as uint8 `[rows, row bytes]`, whose values have an RMS of about `spread`.

    Blocks are random bytes, so they hold every code and sub-scale, and formats without an encoder are covered. Only
    their float scales are chosen.
    """
    block_values = quant.block_values(dtype)
    if block_values == 1:
        values = random.standard_normal((rows, columns), np.float32) * np.float32(spread)
        if dtype == "F8_E4M3":
            return _e4m3(values)
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype]).view(np.uint8)
    blocks = random.integers(0, 256, (_DISTINCT_BLOCKS, quant.storage_bytes(dtype, [block_values])), np.uint8)
    relative = random.uniform(0.5, 1.5, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    _set_scales(blocks, dtype, relative)
    _set_scales(blocks, dtype, relative * spread / np.sqrt(np.mean(dequantize(blocks.reshape(1, -1), dtype) ** 2)))
    return blocks[random.integers(0, _DISTINCT_BLOCKS, (rows, columns // block_values))].reshape(rows, -1)


def _set_scales(blocks: np.ndarray, dtype: str, scales: np.ndarray) -> None:
    if dtype == "MXFP4":
        blocks[:, :1] = 128 + np.round(np.log2(np.abs(scales)))
    elif dtype == "NVFP4":
        blocks[:, :4] = _e4m3(np.abs(scales) * [1.7, 2.3, 1.9, 2.1])
    elif dtype == "IQ1_M":  # a half, in the top nibbles of the last four shorts
        shorts, bits = blocks.view(np.uint16)[:, -4:], scales.astype(np.float16).view(np.uint16)
        shorts[:] = shorts & 0x0FFF | bits >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        if dtype in _MIN_SCALE_RATIOS:
            scales = np.abs(scales) * [1, _MIN_SCALE_RATIOS[dtype]]
        blocks.view(np.float16)[:, _SCALE_INDEXES.get(dtype, 0) :][:, : scales.shape[1]] = scales


def _e4m3(values: np.ndarray) -> np.ndarray:
    import ml_dtypes  # which takes a second

    return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def random_table(
    random: np.random.Generator, name: str, sizes: tuple[int, ...], ranges: Mapping[str, tuple[float, float]]
) -> np.ndarray | None:
    """Return uniform float32 values for a vector or a tensor that `ranges` names, or None for a matrix."""
    others = (0.5, 1.5) if len(sizes) == 1 else None
    bounds = next((bounds for pattern, bounds in ranges.items() if re.search(pattern, name)), others)
    return None if bounds is None else random.uniform(*bounds, sizes).astype(np.float32)


def write_for_timing(path: Path, shape: Shape, name: str, *, pure: bool = False) -> Path:
    """Write a random model of any size in the mix or format `name`, and return its path.

    It runs at the speed of the disk, and never holds a whole matrix in memory.
    """
    metadata, shapes = shape.metadata(), shape.tensors()
    if name in mixes.MIXES and not pure:
        choices = mixes.choose_types(name, shapes, Metadata(metadata))
        types = {tensor: choice.dtype for tensor, choice in choices.items()}
        metadata["general.file_type"] = mixes.file_type(name)
    elif name in quant.FORMATS or name in quant.FLOAT_TYPES:
        types = {tensor: name for tensor in shapes if not re.search(UNQUANTIZED, tensor)}
    else:
        choices_text = ", ".join(sorted({*quant.FORMATS, *quant.FLOAT_TYPES, *(() if pure else mixes.MIXES)}))
        raise ValueError(f"there is no type {name}; the choices are {choices_text}")
    random, streams = np.random.default_rng(0), []
    for tensor, dimensions in shapes.items():
        if (table := random_table(random, tensor, dimensions, VALUE_RANGES)) is not None:
            streams.append(writer.TensorStream(tensor, "F32", dimensions, [table * np.float32(shape.gain(tensor))]))
            continue
        dtype = types.get(tensor, "F32")
        if dimensions[-1] % quant.block_values(dtype):
            raise ValueError(f"rows of {dimensions[-1]} values are not a multiple of {dtype}'s block size")
        chunks = random_chunks(random, dtype, math.prod(dimensions), shape.gain(tensor) * dimensions[-1] ** -0.5)
        streams.append(writer.TensorStream(tensor, dtype, dimensions, chunks))
    # The `gguf` package encodes metadata but cannot stream a tensor, and gpullm's writer is the other way round.
    finish(start_writer(path, metadata))
    writer.write(path, GgufFile(path).entries(), streams, gguf.GGUF_DEFAULT_ALIGNMENT)
    return path


def random_chunks(random: np.random.Generator, dtype: str, values: int, spread: float) -> Iterator[np.ndarray]:
    """Yield the bytes of `values` random values, as runs of blocks from one pool, which is quicker than drawing all."""
    pool, blocks = _pool(dtype, spread), values // quant.block_values(dtype)
    for done in range(0, blocks, run := len(pool) // 2):
        start = random.integers(run)
        yield pool[start : start + min(run, blocks - done)]


@lru_cache(maxsize=8)
def _pool(dtype: str, spread: float) -> np.ndarray:
    values = random_matrix(np.random.default_rng(0), dtype, 1, _POOL_VALUES, spread)
    return values.reshape(_POOL_VALUES // quant.block_values(dtype), -1)


def start_writer(path: Path, metadata: dict[str, Any]) -> gguf.GGUFWriter:
    """Return a GGUF writer that has this metadata. A value of None leaves its key out."""
    file = gguf.GGUFWriter(path, metadata["general.architecture"], use_temp_file=True)
    for key, given in metadata.items():
        value = given.tolist() if isinstance(given, np.ndarray) else given
        if value is not None and key != "general.architecture":
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            is_long = isinstance(given, np.ndarray) and given.dtype == np.uint64
            file.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if is_long else None)
    return file


def finish(file: gguf.GGUFWriter) -> None:
    """Write out all that was added to a writer, and close it."""
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def main() -> None:
    """Write the model that the command line describes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", type=str.upper, help="A mix such as Q4_K_M, or a format such as IQ2_XS.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="The number of layers, in place of the shape's own.")
    parser.add_argument("--pure", action="store_true", help="Give every matrix the format, with no exceptions.")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        shape = replace(shape, layers=arguments.layers)
    try:
        write_for_timing(arguments.output, shape, arguments.type, pure=arguments.pure)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
