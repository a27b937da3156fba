"""Measure the time from starting `gpullm run` to its first text, with a cold kernel cache and with a warm one.

python -m bench.start_up MODEL.gguf ... [--llama-completion PROGRAM]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gpullm.backends.cores import usable_cores

_WARM_RUNS = 5


def first_text(command: Sequence[str | Path], cache: str) -> float:
    """Start a program with this kernel cache folder, and return the seconds until its first byte of output."""
    environment = os.environ | {"GPULLM_CACHE": cache, "TRITON_CACHE_DIR": cache}
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.communicate()
        if process.returncode:
            errors.seek(0)
            sys.exit(errors.read())
    return seconds


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--llama-completion", type=Path, help="llama.cpp's program of that name, to time it too.")
    arguments = parser.parse_args()
    titles = ["Model", "Kernels not cached", f"Cached, median of {_WARM_RUNS}"]
    titles += ["llama.cpp"] * bool(arguments.llama_completion)
    print("|", " | ".join(titles), "|\n|" + " --- |" * len(titles))
    options = "-n", "2", "--temp", "0", "-t", str(usable_cores()), "-p", arguments.prompt
    for model in arguments.models:
        commands = [[sys.executable, "-m", "gpullm", "run", model, "--device", arguments.device, *options]]
        if arguments.llama_completion:
            commands.append([arguments.llama_completion, "-m", model, "-no-cnv", "--no-display-prompt", *options])
        with tempfile.TemporaryDirectory() as cache:
            cold = first_text(commands[0], cache)
            rounds = [[first_text(command, cache) for command in commands] for _ in range(_WARM_RUNS)]
        warm = (f"{statistics.median(times):.2f} s" for times in zip(*rounds, strict=True))
        print(f"| {model.stem} | {cold:.1f} s | {' | '.join(warm)} |", flush=True)


if __name__ == "__main__":
    main()
