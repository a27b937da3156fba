"""Check and time gpullm on a machine with a GPU. It needs no network, no models and no installation of gpullm.

    python bench/gpu_check.py FOLDER

Each step runs in a process of its own with a time limit, so a crash, a hang or a broken CUDA context costs only that
step, and all of them end within 10 minutes. FOLDER gets results.json and each step's log. A summary comes last.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SECONDS = {"device": 30, "agreement": 60, "architectures": 90, "speed": 180, "profile": 110, "tests": 110}

_SHOWN_LINES = 8  # of a list; results.json has them all


def run_step(name: str, folder: Path) -> dict[str, Any]:
    """A step prints each finding as a line of JSON as soon as it has it, so those before a failure are kept."""
    start, findings, log = time.monotonic(), folder / f"{name}.jsonl", folder / f"{name}.log"
    with findings.open("w") as output, log.open("w") as errors:
        command = [sys.executable, "-m", "bench.gpu_steps", name]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=errors, start_new_session=True)
        try:
            outcome = "failed" if process.wait(SECONDS[name]) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    lines = findings.read_text().splitlines()
    findings.unlink()
    found = {key: value for line in lines if line.startswith("{") for key, value in json.loads(line).items()}
    if outcome != "passed":
        found["last words"] = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), **found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", nargs="+", choices=SECONDS, default=list(SECONDS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    results = {}
    for name in arguments.steps:
        print(f"{name} ...", flush=True)
        results[name] = run_step(name, arguments.folder)
        (arguments.folder / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print()
    for name, result in results.items():
        print(f"{name:10} {result['outcome']} in {result['seconds']} s")
        for key, value in result.items():
            if isinstance(value, list):
                print(f"{'':10} {key}", *(line[:120] for line in value[:_SHOWN_LINES]), sep=f"\n{'':15}")
            elif key not in ("outcome", "seconds") and not isinstance(value, dict):
                print(f"{'':10} {key:44} {f'{value:.5g}' if isinstance(value, float) else str(value)[:160]}")
    sys.exit(any(result["outcome"] != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
