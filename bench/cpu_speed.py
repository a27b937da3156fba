"""Prefill and decode on the CPU, beside llama.cpp on the same files and threads.

    python -m bench.cpu_speed MODEL.gguf ...

The engines take turns, round by round, so that both meet the same noise. llama.cpp runs with flash attention on and
off, and the better of its two medians counts. Neither engine samples.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bench.peer import VERSION, Peer
from gpullm import LLM
from gpullm.backends.discovery import usable_cores

Append = Callable[[Sequence[int]], object]


def rate(append: Append, steps: Sequence[Sequence[int]]) -> float:
    time.sleep(0.2)  # lets the other engine's threads stop spinning
    start = time.perf_counter()
    for tokens in steps:
        append(tokens)
    return sum(map(len, steps)) / (time.perf_counter() - start)


def compare(path: Path, arguments: argparse.Namespace) -> None:
    context = arguments.depth + max(arguments.prefill, arguments.decode)
    peers = [Peer(path, context=context, threads=arguments.threads, flash_attention=flash) for flash in (True, False)]
    with LLM(path, device="cpu", context_length=context, threads=arguments.threads) as llm:
        tokens = np.random.default_rng(0).integers(0, len(llm.tokenizer), context).tolist()
        earlier, new = tokens[: arguments.depth], tokens[arguments.depth :]
        work = {
            f"prefill of {arguments.prefill}": [new[: arguments.prefill]],
            f"decode of {arguments.decode}": [[token] for token in new[: arguments.decode]],
        }
        for name, steps in work.items():
            rounds = []
            for _ in range(1 + arguments.rounds):  # the first one warms up
                for peer in peers:
                    peer.clear()
                with llm.sequence() as sequence:
                    engines: list[Append] = [sequence.append, *(peer.append for peer in peers)]
                    for append in engines if earlier else ():
                        append(earlier)
                    rounds.append([rate(append, steps) for append in engines])
            ours, *theirs = zip(*rounds[1:], strict=True)
            best = max(theirs, key=statistics.median)
            ratio = statistics.median(ours) / statistics.median(best)
            print(f"| {path.stem} | {name} | {_summary(ours)} | {_summary(best)} | {ratio:.2f} |", flush=True)


def _summary(rates: Sequence[float]) -> str:
    return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--depth", type=int, default=0, help="tokens in the cache beforehand")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"Tokens a second: median (range) of {arguments.rounds}, on {arguments.threads} threads, beside {VERSION}\n")
    print("| Model | Work | gpullm | llama.cpp | Ratio |\n| --- | --- | --- | --- | --- |")
    for path in arguments.models:
        compare(path, arguments)


if __name__ == "__main__":
    main()
