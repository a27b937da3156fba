"""Kill `gpullm batch` at random moments, resume it, and report each run's peak memory and CPU time.

    python -m bench.batch_job MODEL --rows 2000 --kills 10 --compare -- -n 8
    python -m bench.batch_job MODEL --rows 1000000 --kills 1 --no-engine

Flags after `--` go to the command. With `--compare`, the results must be those of an unbroken run. With
`--no-engine`, the model is loaded but every row gets one fixed completion, which leaves the cost of reading, preparing
and writing.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_WITHOUT_ENGINE = """
import gpullm.cli

def fixed(llm, prompts, params):
    completion = llm.generate("a", gpullm.SamplingParams(max_tokens=1))
    yield from ((place, completion) for place, _ in enumerate(zip(prompts, params)))

gpullm.LLM.generate_as_completed = fixed
gpullm.cli.main()
"""


def run(command: list[str], output: Path, rows_before_kill: int | None = None) -> None:
    """Run the job to its end, or send it SIGKILL soon after the output has so many rows."""
    output.touch()
    with subprocess.Popen([*command, "-o", str(output)]) as process, output.open("rb") as growing:
        rows = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            rows += sum(block.count(b"\n") for block in iter(lambda: growing.read(1 << 20), b""))
            if rows_before_kill is not None and rows >= rows_before_kill:
                os.kill(process.pid, signal.SIGKILL)
            time.sleep(0.01)
        rows += growing.read().count(b"\n")
    _, status, usage = ended
    if (code := os.waitstatus_to_exitcode(status)) > 0:
        sys.exit(code)
    ending = "killed" if code else "ended"
    print(f"{ending} at {rows} rows: peak {usage.ru_maxrss / 1024:.1f} MiB, {usage.ru_utime + usage.ru_stime:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--no-engine", action="store_true")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:own])
    with tempfile.TemporaryDirectory() as folder:
        source, output, unbroken = (Path(folder, f"{name}.jsonl") for name in ("in", "out", "unbroken"))
        with source.open("w") as file:
            file.writelines(json.dumps({"id": at, "prompt": f"{at} is"}) + "\n" for at in range(options.rows))
        program = ["-c", _WITHOUT_ENGINE] if options.no_engine else ["-m", "gpullm"]
        command = [sys.executable, *program, "batch", options.model, "-q", "-f", str(source), *sys.argv[own + 1 :]]
        for rows in sorted(random.Random(options.seed).sample(range(options.rows), options.kills)):
            run(command, output, rows)
        run(command, output)
        with output.open("rb") as lines:
            counts = np.bincount(np.fromiter((json.loads(line)["index"] for line in lines), int), None, options.rows)
        print(f"{np.sum(counts == 0)} rows are lost, and {np.sum(counts > 1)} repeated")
        is_right = bool(np.all(counts == 1))
        if options.compare:
            run(command, unbroken)
            is_right &= sorted(output.read_bytes().splitlines()) == sorted(unbroken.read_bytes().splitlines())
            print("the lines are" + " not" * (not is_right) + " those of the unbroken run")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
