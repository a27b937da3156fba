"""Compare calibrated quantization with llama.cpp's own from an importance matrix of the same text.

    python -m bench.calibration_error MODEL-F16.gguf TEXT_FILE --peer FOLDER [--types Q4_K_M IQ2_XS 90M] [--chunks 32]

FOLDER has `llama-imatrix` and `llama-quantize`. llama.cpp runs all files, on the start of a few topics of Python's own
documentation, and the error is the mean KL divergence from the input. A size in place of a type is a target size, which
has no peer. llama.cpp's importance matrix includes the LM head, as ours does.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.accuracy import divergence
from bench.quantize_error import logits_of
from gpullm.backends.cores import usable_cores
from gpullm.calibration import Calibration, quantize
from gpullm.cli.tables import parse_size
from gpullm.conversion.recoding import Options
from gpullm.files import GgufFile
from gpullm.progress import no_progress

_HEAD_FLAGS = {"output.weight": "--output-tensor-type", "token_embd.weight": "--token-embedding-type"}


def main() -> None:
    """Print the table of errors."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--types", nargs="+", type=str.upper, default=["Q4_K_M", "Q3_K_M"])
    parser.add_argument("--same-head", action="store_true", help="Give llama.cpp's LM head the type that ours has.")
    parser.add_argument("--chunks", type=int, default=32, help="How many chunks of 512 tokens to calibrate on.")
    parser.add_argument("--tokens", type=int, default=512, help="How many tokens of each passage to score.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    truth, text = logits_of(model, arguments.tokens, threads), arguments.text.read_text(encoding="utf-8")

    def error(path: Path) -> float:
        return float(np.mean(list(map(divergence, truth, logits_of(path, arguments.tokens, threads)))))

    def ours(target: str | int, calibration: Calibration) -> float:
        quantize(model, output, target, Options(threads), calibration, no_progress)
        return error(output)

    def run_peer(program: str, *options: object) -> None:
        subprocess.run([arguments.peer / program, *map(str, options)], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as folder:
        output, theirs, imatrix = (Path(folder, f"{name}.gguf") for name in ("ours", "theirs", "imatrix"))
        sizes = "--chunks", arguments.chunks, "-c", 512, "-t", threads
        run_peer("llama-imatrix", "-m", model, "-f", arguments.text, "-o", imatrix, "--process-output", *sizes)
        print("| Type | MiB | Tensor types | llama.cpp's KL | `--calibrate` | Ratio | `--imatrix` with its file |")
        print("| --- " * 7 + "|")
        for name in arguments.types:
            is_size = name[0].isdigit()
            calibrated = ours(parse_size(name, "--types") if is_size else name, Calibration(text, "", arguments.chunks))
            row = [name, f"{output.stat().st_size / 2**20:.1f}", "", "", f"{calibrated:.4f}", "", ""]
            if not is_size:
                tensors = GgufFile(output).tensors
                head, flag = next((head, flag) for head, flag in _HEAD_FLAGS.items() if head in tensors)
                same_head = (flag, tensors[head].dtype) * arguments.same_head
                run_peer("llama-quantize", "--imatrix", imatrix, *same_head, model, theirs, name, threads)
                types = [{key: x.dtype for key, x in GgufFile(path).tensors.items()} for path in (output, theirs)]
                peer, weighted = error(theirs), ours(name, Calibration(imatrix=imatrix))
                row[2:4] = "same" if types[0] == types[1] else "DIFFERENT", f"{peer:.4f}"
                row[5:] = f"{calibrated / peer:.2f}", f"{weighted / peer:.2f}"
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
