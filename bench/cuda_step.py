"""The host's side of a CUDA decode step, measured over the stand-in driver. No kernel runs, and no GPU is needed.

    python -m bench.cuda_step [--sequences N] [--chip N] [--json]

It decodes with a few layers of Llama-3-8B Q4_K_M, since the host's work in a step does not depend on their number. On
the stand-in's clock each replay takes as long as the H100's targets allow a whole step, so the card's idle share is
what this host would cost a card that met them. The stand-in's own time is left out, and so is what torch and a real
driver would spend on each transfer and replay.
"""

import argparse
import ctypes
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np

from bench.shapes import SHAPES
from bench.standin import process
from bench.standin.card import CHIPS, Card, Record
from bench.standin.interpreter import KernelLaunch
from bench.synthetic import write_for_timing
from gpullm import LLM
from gpullm.benchmark import Bench, Workload, room_for
from gpullm.benchmark.workloads import MAX_SEQUENCES

TARGET_SECONDS = {1: 1 / 340, 32: 32 / 4000}  # of a step on an H100, by its sequences. Others lie on the same line.

_LAYERS, _STEPS, _BATCH_DEPTH = 3, 128, 1024
_PICKED_TOKEN = 300


def target_seconds(sequences: int) -> float:
    (few, short), (many, long) = TARGET_SECONDS.items()
    return short + (long - short) * (sequences - few) / (many - few)


def measure(card: Card, sequences: int) -> dict[str, float]:
    workload = Workload("decode", _STEPS, _BATCH_DEPTH if sequences > 1 else 0, sequences)
    card.execute, card.poisons, card.replay_seconds = _pretending(card.execute), False, target_seconds(sequences)
    # Kernels that do not run would fail the self-check.
    with tempfile.TemporaryDirectory() as folder, mock.patch("gpullm.backends.cuda.check_kernels"):
        path = write_for_timing(Path(folder) / "model.gguf", replace(SHAPES["llama-3-8b"], layers=_LAYERS), "Q4_K_M")
        with LLM(path, device="cuda", gpu_layers=-1, **room_for([workload])) as llm:
            bench = Bench(llm)
            bench.prepare(workload)
            card.history.clear()
            bench.repeat(workload)
    return summarize(list(card.history))


def summarize(history: list[Record]) -> dict[str, float]:
    """Return the figures of a typical step, which lasts from one replay to the next."""
    replays = [at for at, record in enumerate(history) if record.kind == "replay"]
    steps = [(history[at], history[after], history[at:after]) for at, after in pairwise(replays)]
    attentions = [at for at, name in enumerate(steps[len(steps) // 2][0].kernels) if "attention" in name]
    return {
        "launches_per_layer": (attentions[-1] - attentions[0]) / (len(attentions) - 1),
        "host_ms": statistics.median(1e3 * (after.host_seconds - one.host_seconds) for one, after, _ in steps),
        "upload_bytes": statistics.median_low(sum(x.size for x in work if x.kind == "upload") for *_, work in steps),
        "device_idle_share": statistics.median(1 - one.seconds / (after.start - one.start) for one, after, _ in steps),
    }


def _pretending(execute: Callable[[KernelLaunch], None]) -> Callable[[KernelLaunch], None]:
    """Return a way to run launches that executes only those which open a device, and makes up each sampled token."""

    def pretend(launch: KernelLaunch) -> None:
        if launch.entry.name in ("count_up", "running_sum"):
            execute(launch)
        elif launch.entry.name == "sample":
            picks = np.tile(np.array([_PICKED_TOKEN, 1], np.int32), launch.grid[0])
            ctypes.memmove(int.from_bytes(launch.parameters[:8], "little"), picks.ctypes.data, picks.nbytes)

    return pretend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sequences", type=int, default=1, help="How many sequences decode together.")
    parser.add_argument("--chip", type=int, choices=CHIPS, help="The compute capability, times ten. By default 90.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    arguments = parser.parse_args()
    if not 1 <= arguments.sequences <= MAX_SEQUENCES:
        parser.error(f"--sequences must be from 1 to {MAX_SEQUENCES}, not {arguments.sequences}")
    if not (card := process.card) or arguments.chip not in (None, card.chip):
        environment = process.environment(arguments.chip or process.DEFAULT_CHIP)
        os.execve(sys.executable, [sys.executable, "-m", "bench.cuda_step", *sys.argv[1:]], environment)
    figures = {"chip": card.chip, "sequences": arguments.sequences, **measure(card, arguments.sequences)}
    figures["replay_ms"] = 1e3 * target_seconds(arguments.sequences)
    print(json.dumps(figures) if arguments.json else "\n".join(f"{key:20}{value:g}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
