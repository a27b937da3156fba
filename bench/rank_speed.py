"""Measure the speedup of tensor and pipeline parallelism over one process, and the layer weights on each rank.

    torchrun --nproc-per-node 2 -m bench.rank_speed MODEL [--device cuda] [--work decode batch prefill]

The baseline is one process with the threads of one rank. It and both split modes are loaded at once, and take turns
round by round. So does one process with the threads of all ranks, which shows what the machine allows. The ranks are
pinned to their cores, unless GPULLM_PIN_RANKS is 0.
"""

import argparse
import os
from contextlib import ExitStack

import numpy as np

from gpullm import LLM
from gpullm.backends.inventory import cpu_info
from gpullm.benchmark import Bench, Workload, room_for
from gpullm.ranks import read_launch

WORKS = {
    "decode": Workload("decode", 16),
    "batch": Workload("decode", 8, sequences=8),
    "prefill": Workload("prefill", 512),
}
ROUNDS = {"decode": 25, "batch": 7, "prefill": 3}


def layer_bytes(llm: LLM) -> int:
    """Return the bytes of block weights that this process has uploaded, counted from its buffers, not the plan."""
    runner = llm.instruments().runner
    held = runner._placement.persistent_buffers._buffers.items()
    weights = (copies for leaf, copies in held if leaf.op == "constant" and leaf.layer in range(runner.model.layers))
    return sum(len(buffer) for copies in weights for buffer in copies.values())


def main() -> None:
    """Load the model in each way. Rank 0 prints the table, and the other ranks follow it."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    os.environ.setdefault("GPULLM_PIN_RANKS", "1")
    arguments, launch = parser.parse_args(), read_launch()

    with ExitStack() as stack:

        def load(threads: int, split_mode: str | None = None) -> LLM:
            options = {"device": arguments.device, "threads": threads, **room_for(list(WORKS.values()))}
            return stack.enter_context(LLM(arguments.model, split_mode=split_mode, **options))

        splits = {mode: load(arguments.threads, mode) for mode in ("row", "layer")}
        for mode, llm in splits.items():
            print(
                f"Rank {llm.rank} holds {layer_bytes(llm) / 1e6:.1f} MB of layer weights, split by {mode}", flush=True
            )
        if launch.rank:
            for llm in splits.values():
                llm.follow()
        else:
            others = [*splits.values(), load(arguments.threads * launch.local_size)]
            compare(load(arguments.threads), others, arguments.work)


def compare(whole: LLM, others: list[LLM], works: list[str]) -> None:
    """Print each workload's rate on `whole`, and the speedup of each of the others."""
    print(f"One process holds {layer_bytes(whole) / 1e6:.1f} MB. Processor: {cpu_info().description}\n")
    print("| Work | One process | By row | By layer | One process with all threads |\n| --- |" + " ---: |" * 4)
    benches = [Bench(llm) for llm in (whole, *others)]
    for workload, count in ((WORKS[name], ROUNDS[name]) for name in works):
        for bench in benches:
            bench.prepare(workload)
        seconds = np.array([[bench.repeat(workload) for bench in benches] for _ in range(count)])
        rates = workload.tokens * workload.sequences / np.median(seconds, axis=0)
        gains = np.median(seconds[:, :1] / seconds, axis=0)
        cells = (f"**{gain:.2f}** ({rate:.1f})" for gain, rate in zip(gains[1:], rates[1:], strict=True))
        print(f"| {str(workload).capitalize()} | {rates[0]:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
