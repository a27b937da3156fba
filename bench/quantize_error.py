"""Quantize a model with gpullm and with llama.cpp, run both results in llama.cpp, and compare their errors.

    python -m bench.quantize_error [MODEL-F16.gguf] [--types Q4_K_M Q6_K] [--tokens 512] [--threads 2]

Without a file it makes a random model whose rows are multiples of 256. Errors are against the input: the root mean
square over all weights, and the mean KL divergence on the start of a few topics of Python's own documentation.
"""

import argparse
import ctypes
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import llama_cpp
import numpy as np

from bench.accuracy import divergence
from bench.passages import PASSAGES
from bench.peer import VERSION, Peer
from bench.shapes import Shape
from bench.synthetic import dequantize, write_for_timing
from gpullm import Tokenizer
from gpullm.backends.cores import usable_cores
from gpullm.calibration import Calibration, quantize
from gpullm.conversion.mixes import canonical_mix, file_type
from gpullm.conversion.recoding import Options
from gpullm.files import GgufFile
from gpullm.progress import no_progress

DEFAULT_MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q4_0")
SHAPE = Shape(8, 512, 1536, heads=8, kv_heads=2, vocabulary=2048, context=2048)


def quantize_with_llama_cpp(
    model: Path, output: Path, mix: str, options: Options, importance: Mapping[str, np.ndarray] | None = None
) -> None:
    """Write `model` to `output` in a mix, with llama.cpp's quantizer."""
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread, parameters.pure = file_type(mix), options.threads or 0, options.pure
    if importance:
        entries = [(name.encode(), np.ctypeslib.as_ctypes(x), x.size) for name, x in importance.items()]
        parameters.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)  # the last is null
    if llama_cpp.llama_model_quantize(bytes(model), bytes(output), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp cannot quantize {model} to {mix}")


def logits_of(path: Path, length: int, threads: int) -> list[np.ndarray]:
    """Return llama.cpp's logits for the first `length` tokens of each passage."""
    peer, tokenizer, logits = Peer(path, context=length, threads=threads), Tokenizer.from_file(path), []
    for passage in PASSAGES:
        peer.clear()
        logits.append(peer.append(tokenizer.encode(passage)[:length], all_logits=True))
    return logits


def weight_error(original: GgufFile, quantized: GgufFile) -> float:
    """Return the RMS difference between two files' weights."""
    squares = count = 0.0
    for name in original.tensors:
        before, after = (dequantize(file.data(name), file.tensors[name].dtype) for file in (original, quantized))
        squares, count = squares + np.square(after - before).sum(dtype=np.float64), count + before.size
    return float(np.sqrt(squares / count))


def compare(model: Path, mix: str, truth: list[np.ndarray], options: Options, folder: Path) -> list[str]:
    """Quantize to one mix with both programs, and return its row of the table."""
    paths, threads = (folder / "ours.gguf", folder / "theirs.gguf"), options.threads or 1
    start = time.perf_counter()
    quantize(model, paths[0], mix, options, Calibration(), no_progress)
    middle = time.perf_counter()
    quantize_with_llama_cpp(model, paths[1], mix, options)
    seconds = f"{middle - start:.1f} / {time.perf_counter() - middle:.1f}"

    ours, theirs = files = [GgufFile(path) for path in paths]
    same_types = all(entry.dtype == theirs.tensors[name].dtype for name, entry in ours.tensors.items())
    same_bytes = all(np.array_equal(ours.data(name), theirs.data(name)) for name in ours.tensors)
    errors = [weight_error(GgufFile(model), file) for file in files]
    divergences = [
        np.mean(list(map(divergence, truth, logits_of(path, max(map(len, truth)), threads)))) for path in paths
    ]
    return [
        mix,
        "yes" if np.isfinite(divergences[0]) else "NO",
        "same, and same bytes" if same_bytes else "same" if same_types else "DIFFERENT",
        f"{errors[0] / errors[1]:.3f}" if errors[1] else "none",
        f"{divergences[0]:.3g}",
        f"{divergences[0] / divergences[1]:.3f}" if divergences[1] else "none",
        seconds,
    ]


def main() -> None:
    """Print the table of errors."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--types", nargs="+", type=canonical_mix, default=DEFAULT_MIXES)
    parser.add_argument("--tokens", type=int, default=512, help="How many tokens of each passage to use.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = arguments.model or write_for_timing(folder / "random.gguf", SHAPE, "F16", pure=True)
        truth = logits_of(model, arguments.tokens, arguments.threads)
        print(f"{model.name}, {sum(map(len, truth))} tokens, beside {VERSION}. A ratio is ours over llama.cpp's.\n")
        print(
            "| Type | Runs in llama.cpp | Tensor types | Weight error ratio | KL | KL ratio | Seconds, ours / theirs |"
        )
        print("| --- " * 7 + "|")
        for mix in arguments.types:
            print("|", " | ".join(compare(model, mix, truth, Options(arguments.threads), folder)), "|", flush=True)


if __name__ == "__main__":
    main()
