"""Timers of llama.cpp's own benchmarks, `llama-bench` and `llama-batched-bench`. Each turn is one run of a program."""

import json
import math
import re
import shutil
import statistics
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from bench.turns import AbsentError, Timer
from gpullm.benchmark import Workload

_TIMEOUT_SECONDS = 240
_PADDING = 256  # llama.cpp wants each sequence's cache to be a multiple of this
_MICRO_BATCH = 512  # its default


def timer(folder: Path | None, model: Path, workload: Workload, *flags: object) -> Timer:
    """Return the timer of a workload, or raise `AbsentError` unless the folder, or else PATH, has a CUDA build."""
    name, seconds = ("llama-bench", _alone) if workload.sequences == 1 else ("llama-batched-bench", _batched)
    if not (program := shutil.which(name, path=folder)):
        raise AbsentError(f"{name} is not in {folder or 'PATH'}")
    if not re.search(r"^ *CUDA\d+:", _output([program, "--list-devices"]), re.MULTILINE):
        raise AbsentError(f"{program} finds no CUDA device")
    return partial(seconds, [program, "-m", model, "-ngl", 999, "-sm", "none", *flags], workload)


def _alone(command: list[object], workload: Workload) -> float:
    """Return the median of three runs, which follow a warm-up. A prefill gets the better of two micro-batch sizes."""
    is_prefill = workload.kind == "prefill"
    sizes = "-p", workload.tokens * is_prefill, "-n", workload.tokens * (not is_prefill), "-d", workload.depth
    micro_batches = ",".join(map(str, sorted({_MICRO_BATCH, max(_MICRO_BATCH, workload.prompt)})))
    rows = _rows([*command, *sizes, "-ub", micro_batches, "-fa", 1, "-r", 3, "-o", "jsonl"])
    return min(statistics.median(row["samples_ns"]) for row in rows) / 1e9


def _batched(command: list[object], workload: Workload) -> float:
    """Return the time of the second of two runs, since the program hardly warms up."""
    _, tokens, depth, sequences = workload
    depth = max(depth, 1)  # with no prompt, its speed would be printed as `nan`
    context = sequences * math.ceil((depth + tokens) / _PADDING) * _PADDING
    sizes = "-c", context, "-npp", depth, "-ntg", tokens, "-npl", f"{sequences},{sequences}"
    return float(_rows([*command, *sizes, "--output-format", "jsonl"])[-1]["t_tg"])


def _rows(command: list[object]) -> list[dict[str, Any]]:
    if rows := [json.loads(line) for line in _output(command).splitlines() if line.startswith("{")]:
        return rows
    raise RuntimeError(f"{command[0]} printed no results")


def _output(command: list[object]) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS, check=False)
    if result.returncode:
        last_words = result.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"{words[0]} ended with status {result.returncode}: {last_words}")
    return result.stdout
