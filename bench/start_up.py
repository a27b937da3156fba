"""Measure the time from starting `gpullm run` to its first text, with a cold kernel cache and with a warm one.

python -m bench.start_up MODEL.gguf ...
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def first_text(model: Path, device: str, cache: str) -> float:
    """Start `gpullm run` with this kernel cache folder, and return the seconds until its first byte of output."""
    command = [sys.executable, "-m", "gpullm", "run", str(model), "--device", device, "-n", "2", "--temp", "0"]
    environment = os.environ | {"GPULLM_CACHE": cache, "TRITON_CACHE_DIR": cache}
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, "-p", "The capital of France is"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        sys.exit(errors.decode())
    return seconds


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print("| Model | Kernels not cached | Cached, median of 5 |\n| --- | --- | --- |")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (first_text(model, arguments.device, cache) for _ in range(6))
        print(f"| {model.stem} | {cold:.1f} s | {statistics.median(warm):.2f} s |", flush=True)


if __name__ == "__main__":
    main()
