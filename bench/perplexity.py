"""Compare `gpullm perplexity` with llama.cpp's `llama-perplexity`, on the same files and text.

    python -m bench.perplexity MODEL.gguf ... [-f TEXT] [--base MODEL-F16.gguf] [--program llama-perplexity]

The default text is a few topics of Python's own documentation, which every installation has.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.passages import PASSAGES
from gpullm.backends.cores import usable_cores

# Where llama.cpp prints each of gpullm's figures.
_ALONE = {"perplexity": r"Final estimate: PPL = (\S+)", "perplexity_error": r"Final estimate: PPL = \S+ \+/- (\S+)"}
_BESIDE_BASE = {
    "perplexity": r"Mean PPL\(Q\) +: +(\S+)",
    "base_perplexity": r"Mean PPL\(base\) +: +(\S+)",
    "kl_divergence": r"Mean +KLD: +(\S+)",
    "kl_divergence_median": r"Median +KLD: +(\S+)",
    "kl_divergence_99": r"99\.0% +KLD: +(\S+)",
    "kl_divergence_maximum": r"Maximum KLD: +(\S+)",
}


def output_of(*command: object) -> str:
    """Run a command and return its output and errors together. Exit if it fails."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def main() -> None:
    """Print the table of both programs' figures."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("-f", "--file", type=Path)
    parser.add_argument("-c", "--ctx-size", type=int, default=512)
    parser.add_argument("-t", "--threads", type=int, default=usable_cores())
    parser.add_argument("--chunks", type=int, default=-1)
    parser.add_argument("--base", type=Path, help="Also compare the KL divergence from this model.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--program", default="llama-perplexity")
    arguments = parser.parse_args()
    if not shutil.which(arguments.program):
        raise SystemExit(f"this needs llama.cpp's {arguments.program}; --program says where it is")

    with tempfile.TemporaryDirectory() as folder:
        if not (text := arguments.file):
            (text := Path(folder, "text")).write_text("".join(PASSAGES), "utf-8")
        common = ["-f", text, "-c", arguments.ctx_size, "-t", arguments.threads, "--chunks", arguments.chunks]
        ours = [sys.executable, "-m", "gpullm", "perplexity", *common, "-dev", arguments.device, "-o", "json", "-q"]
        theirs = [arguments.program, *common, "--no-escape", "--no-warmup"]
        if arguments.base:
            ours += ["--kl-divergence-base", arguments.base]
            theirs += ["--kl-divergence-base", Path(folder, "logits")]
            output_of(*theirs, "-m", arguments.base)
            theirs += ["--kl-divergence"]

        print("| Model | Figure | gpullm | llama.cpp | Difference |\n| --- | --- | --- | --- | --- |")
        for model in arguments.models:
            figures, printed = json.loads(output_of(*ours, "-m", model)), output_of(*theirs, "-m", model)
            for name, pattern in (_BESIDE_BASE if arguments.base else _ALONE).items():
                if not (found := re.search(pattern, printed)):
                    raise SystemExit(f"llama.cpp gave no {name}:\n{printed[-2000:]}")
                one, other = figures[name], float(found[1])
                difference = f"{one / other - 1:+.2%}" if other else ""
                print(f"| {model.stem} | {name} | {one:.6g} | {other:.6g} | {difference} |", flush=True)


if __name__ == "__main__":
    main()
