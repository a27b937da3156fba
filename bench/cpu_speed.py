"""Time prefill and decode on the CPU against llama.cpp, with the same files and threads.

    python -m bench.cpu_speed MODEL ... [--work prefill decode batch depth] [--mapped] [--json FILE]

A model is a GGUF file, or a shape and a type of `bench.synthetic` such as qwen3.5-0.8b:Q4_K_M, which is written for
the run. Without any, they are a Llama, a hybrid and a mixture of experts of about 1B parameters.

Each engine has a process of its own, and they take turns, round by round, so that both meet the same noise. llama.cpp
has its weights in huge pages and runs with flash attention on and off, and the better of its two medians counts. It
only computes logits, as in llama-bench, while gpullm is timed through `generate_batch`, with its default samplers.

With --mapped, gpullm runs from the mapped file. llama.cpp maps it too, and has a row with repacking and one without.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.shapes import SHAPES
from bench.synthetic import write_for_timing
from bench.turns import Timer, Turns
from gpullm import LLM, SamplingParams
from gpullm.backends.cores import usable_cores
from gpullm.benchmark.ceilings import seconds

MODELS = ("llama-3.2-1b:Q4_K_M", "qwen3.5-0.8b:Q4_K_M", "qwen3moe-1b:Q4_K_M")

_TIMEOUT_SECONDS = 3600  # for one round, of which the first also fills the KV cache
_VOCABULARY = 256  # the ids that every model has. Sequences get different ones, as they may choose experts.


class Work(NamedTuple):
    """A workload. Each sequence has `depth` tokens cached, prefills `prompt` more, and decodes `steps - 1`."""

    prompt: int = 1
    steps: int = 1
    sequences: int = 1
    depth: int = 0

    @property
    def length(self) -> int:
        """The number of new tokens in each sequence."""
        return self.prompt + self.steps - 1

    def __str__(self) -> str:
        name = f"prefill of {self.prompt}" if self.steps == 1 else "decode"
        return name + f", {self.sequences} sequences" * (self.sequences > 1) + f" at {self.depth:,}" * (self.depth > 0)


Round = Callable[[list[list[int]]], object]
"""Runs the workload once, given each sequence's prompt."""

Engine = Callable[[Path, Work, int, list[list[int]]], Round]


def ours(path: Path, work: Work, threads: int, earlier: list[list[int]], *, repack: bool | None = None) -> Round:
    """Load gpullm, cache the `earlier` tokens, and return a function that runs one round."""
    llm = LLM(path, device="cpu", context_length=work.depth + work.length + 1, threads=threads, repack=repack)
    settings = partial(SamplingParams, max_tokens=work.steps, ignore_eos=True, cache_prompt=work.depth > 0)
    params = [settings(seed=sequence) for sequence in range(work.sequences)]
    if work.depth:  # which leaves them in the prefix cache, with any recurrent state at their end
        llm.generate_batch(earlier, settings(max_tokens=1))
    return lambda prompts: llm.generate_batch([old + new for old, new in zip(earlier, prompts, strict=True)], params)


def theirs(path: Path, work: Work, threads: int, earlier: list[list[int]], **options: bool) -> Round:
    """Load llama.cpp, cache the `earlier` tokens, and return a function that runs one round."""
    from bench.peer import Peer

    context = work.depth + work.length
    peer = Peer(path, context=context, threads=threads, sequences=work.sequences, **options)
    for sequence, tokens in enumerate(earlier if work.depth else ()):
        peer.step({sequence: tokens})
    rewind = peer.checkpoint()

    def run(prompts: list[list[int]]) -> None:
        rewind()
        peer.step(dict(enumerate(prompts)))
        for step in range(1, work.steps):
            peer.step({sequence: [(step + 31 * sequence) % _VOCABULARY] for sequence in range(work.sequences)})

    return run


def contender(engine: Engine, path: Path, work: Work, threads: int) -> Timer:
    """Return an engine's timer. It loads in its first round, since llama.cpp crawls when its cores are shared."""
    random, first_tokens = np.random.default_rng(0), count()
    earlier = random.integers(0, _VOCABULARY, (work.sequences, work.depth)).tolist()
    load = cache(partial(engine, path, work, threads, earlier))

    def timer() -> float:
        prompts = random.integers(0, _VOCABULARY, (work.sequences, work.prompt))
        prompts[:, 0] = next(first_tokens) % _VOCABULARY  # so that no more than `depth` tokens are ever cached
        time.sleep(0.1)  # lets the last engine's threads stop spinning
        return seconds(partial(load(), prompts.tolist()))

    return timer


def rates(path: Path, work: Work, threads: int, rounds: int, *, is_mapped: bool = False) -> Iterator[list[float]]:
    """Yield each round's tokens per second after a warm-up: for gpullm, then for each setting of llama.cpp."""
    engines: dict[str, Engine] = {"gpullm": partial(ours, repack=False) if is_mapped else ours}
    for repack in (True, False) if is_mapped else (True,):
        for on in (True, False):
            name = f"llama.cpp, repacking {repack}, flash attention {on}"
            engines[name] = partial(theirs, flash_attention=on, mmap=is_mapped, repack=repack)
    contenders = {name: partial(contender, engine, path, work, threads) for name, engine in engines.items()}
    with closing(Turns(_TIMEOUT_SECONDS)) as turns:
        for name, times in turns.contest(contenders, 1 + rounds).items():
            if isinstance(times, str):
                raise SystemExit(f"error: {name} {times}")
            yield [work.sequences * work.length / one for one in times[1:]]


def files(models: Sequence[str]) -> Iterator[Path]:
    """Yield each model's path. A synthetic file is deleted when the next is requested."""
    for model in models:
        shape, _, mix = model.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            if shape in SHAPES:
                yield write_for_timing(Path(folder, f"{shape}-{mix}.gguf"), SHAPES[shape], mix.upper())
            else:
                yield Path(model)


def _summary(series: Sequence[float]) -> str:
    return f"{statistics.median(series):.1f} ({min(series):.1f} to {max(series):.1f})"


def main() -> None:
    """Print the table of speeds."""
    from bench.peer import VERSION

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--work", nargs="+", choices=("prefill", "decode", "batch", "depth"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--prefill", type=int, default=512, help="The prompt length in tokens.")
    parser.add_argument("--decode", type=int, default=64, help="How many tokens each sequence decodes.")
    parser.add_argument("--sequences", type=int, default=8, help="How many sequences the batch workload has.")
    parser.add_argument("--depth", type=int, default=4096, help="How many tokens the depth workload has cached.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mapped", action="store_true", help="Run from the mapped file, without repacking.")
    parser.add_argument("--json", type=Path, help="A file to append each row to, with every round's rate.")
    arguments = parser.parse_args()
    # NumPy asks for huge pages by itself. This gives them to llama.cpp too, in the processes that start from here on.
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    works = {
        "prefill": Work(prompt=arguments.prefill),
        "decode": Work(steps=arguments.decode),
        "batch": Work(steps=arguments.decode, sequences=arguments.sequences),
        "depth": Work(steps=arguments.decode, depth=arguments.depth),
    }
    print(f"Tokens a second: median (range) of {arguments.rounds}, on {arguments.threads} threads, beside {VERSION}\n")
    print("| Model | Work | gpullm | llama.cpp | Ratio |\n| --- | --- | --- | --- | --- |")
    for path in files(arguments.models):
        for work in map(works.__getitem__, arguments.work or works):
            own, *others = rates(path, work, arguments.threads, arguments.rounds, is_mapped=arguments.mapped)
            rows = {f"{work}, mapped": others[:2], f"{work}, neither repacks": others[2:]}
            for name, settings in (rows if arguments.mapped else {str(work): others}).items():
                best = max(settings, key=statistics.median)
                ratio = statistics.median(own) / statistics.median(best)
                print(f"| {path.stem} | {name} | {_summary(own)} | {_summary(best)} | {ratio:.2f} |", flush=True)
                if arguments.json:
                    with arguments.json.open("a") as file:
                        row = {"model": path.stem, "work": name, "gpullm": own, "llama.cpp": best}
                        print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
