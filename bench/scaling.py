"""Measure how time and memory grow when a job is ten times its usual size. It needs Linux with glibc.

    python -m bench.scaling [WORD ...]

With words, it runs only the rows that have them all. The models are so small that gpullm's own bookkeeping shows. Each
size runs in a fresh process, on one thread, after a small job that plans the kernels. Time is the processor's, and
memory is how far the resident peak rose during the job.
"""

import argparse
import ctypes
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from bench.shapes import Gemma2, Mamba, Shape
from bench.synthetic import write_for_timing
from bench.vocabularies import SCHEMES, Merges, vocabulary, write_vocabulary
from gpullm import LLM, SamplingParams, Tokenizer

VOCABULARY, CONTEXT, WINDOW = 300, 32768, 512
MODELS = {
    "attention": Shape(2, 64, 64, 1, 1, VOCABULARY, CONTEXT),
    "windowed": Gemma2(1, 64, 64, 1, 1, VOCABULARY, CONTEXT, tied=True, window=WINDOW),
    "recurrent": Mamba(1, 64, 0, 0, 0, VOCABULARY, CONTEXT),
}

_NO_HUGE_PAGES = 41  # PR_SET_THP_DISABLE

Job = Callable[[], object]


class Row(NamedTuple):
    """One row of the table: a job, its usual size, and how much its cost is expected to grow."""

    name: str
    prepare: Callable[[Path, int], Job]
    file: Path
    usual: int
    time_needed: str = "10"  # times as much, at ten times the size
    memory_needed: str = "10"


def prompts(count: int, length: int) -> list[list[int]]:
    """Return `count` seeded random prompts of `length` tokens."""
    return np.random.default_rng(length).integers(3, VOCABULARY, (count, length)).tolist()


def sampling(tokens: int) -> SamplingParams:
    """Return parameters that generate exactly `tokens` tokens, while checking for a stop string."""
    return SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0, stop="never said")


def loaded(file: Path, **options: int) -> LLM:
    """Load a model, and warm it up so that every bucket is planned."""
    llm = LLM(file, device="cpu", threads=1, **options)  # type: ignore[arg-type]
    for count, length in ((1, 3), (1, 9), (1, 33), (1, 99), (3, 1), (9, 1), (33, 1), (64, 2), (4, 17), (3, 7)):
        llm.generate_batch(prompts(count, length), sampling(2))
    return llm


def long_prompt(file: Path, tokens: int) -> Job:
    """Return a job that prefills one prompt of `tokens` tokens."""
    return partial(loaded(file).generate, prompts(1, tokens)[0], sampling(1))


def long_stream(file: Path, tokens: int) -> Job:
    """Return a job that streams `tokens` tokens."""
    chunks = loaded(file).stream([5], sampling(tokens))
    return lambda: sum(len(chunk.text) for chunk in chunks)


def open_sequences(file: Path, count: int) -> Job:
    """Return a job in which `count` sequences hold their KV cache at once, and generate one after another."""
    llm = loaded(file, max_sequences=count, context_length=1024, cache_tokens=max(256 * count, 1024))
    texts = prompts(count, 200)

    def job() -> None:
        sequences = [llm.sequence() for _ in texts]
        for sequence, text in zip(sequences, texts, strict=True):
            sequence.append(text)
        for sequence in sequences:
            sequence.generate([5], sampling(4))

    return job


def parallel_requests(file: Path, count: int) -> Job:
    """Return a job of `count` requests that all fit in the KV cache at once."""
    llm = loaded(file, max_sequences=count, context_length=1024, cache_tokens=128 * count)
    return partial(llm.generate_batch, prompts(count, 32), sampling(16))


def queued_requests(file: Path, count: int) -> Job:
    """Return a job of `count` short requests, most of which wait in the queue."""
    return partial(loaded(file, context_length=1024).generate_batch, prompts(count, 8), sampling(1))


def made_up_text(size: int) -> str:
    """Return random words of 1 to 9 letters. Words and letters follow Zipf's law, so new words keep coming."""
    random = np.random.default_rng(0)

    def draw(choices: int, count: int) -> np.ndarray:
        weights = 1 / np.arange(3, 3 + choices)
        return random.choice(choices, count, p=weights / weights.sum())

    letters = (97 + draw(26, 900_000)).astype(np.uint8).tobytes().decode()
    words = [letters[9 * at : 9 * at + 1 + at % 9] for at in range(100_000)]
    return " ".join(map(words.__getitem__, draw(len(words), size // 4).tolist()))[:size]


def tokenizing(text_file: Path, file: Path, size: int) -> Job:
    """Return a job that tokenizes the first `size` characters of a text file."""
    with text_file.open() as text:
        (tokenizer := Tokenizer.from_file(file)).encode(".")  # which builds its tables
        return partial(tokenizer.encode, text.read(size))


def trained_merges(text: str) -> Merges:
    """Train a small BPE vocabulary on a text, and return its merges."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_next")
    trained.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=2000, show_progress=False))
    return [(left, right) for left, right in json.loads(trained.to_str())["model"]["merges"]]


def rows(folder: Path) -> Iterator[Row]:
    """Write the models, texts and vocabularies into `folder`, and yield the rows that use them."""
    for kind, shape in MODELS.items():
        file = write_for_timing(folder / f"{kind}.gguf", shape, "F32", pure=True)
        attending = "10 to 100" if kind == "attention" else "10"
        yield Row(f"Tokens of a prompt, {kind}", long_prompt, file, 3200, attending)
        yield Row(f"Tokens streamed, {kind}", long_stream, file, 500, attending)
        yield Row(f"Open sequences, {kind}", open_sequences, file, 64)
        yield Row(f"Parallel requests, {kind}", parallel_requests, file, 64)
        yield Row(f"Queued requests, {kind}", queued_requests, file, 1000)
    text = made_up_text(12_500_000)
    (spaced := folder / "spaced").write_text(text)
    (unspaced := folder / "unspaced").write_text(text.replace(" ", ""))
    (repeated := folder / "repeated").write_text("a" * 500_000)
    merges = trained_merges(text[:300_000])
    for scheme in SCHEMES:
        file = write_vocabulary(folder / f"{scheme}.gguf", vocabulary(scheme, merges))
        yield Row(f"Bytes of text, {scheme}", partial(tokenizing, spaced), file, 1_000_000)
        yield Row(f"Bytes without spaces, {scheme}", partial(tokenizing, unspaced), file, 1_000_000)
        yield Row(f"Bytes of one letter, {scheme}", partial(tokenizing, repeated), file, 50_000)


def resident(field: str) -> float:
    """Return a memory field of /proc/self/status, in MiB."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(row: Row, size: int) -> tuple[float, float]:
    """Run a row's job at one size, and return its CPU seconds and the rise of peak resident memory in MiB."""
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_HUGE_PAGES, 1, 0, 0, 0)  # or a small job would fit in those that the preparation touched
    job = row.prepare(row.file, size)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which sets the peak back
    before, start = resident("VmRSS"), time.process_time()
    job()
    return time.process_time() - start, resident("VmHWM") - before


def cells(figures: Sequence[float], minimum: float) -> str:
    """Format both figures and their ratio. The ratio is left out below `minimum`, where a figure is too coarse."""
    usual, tenfold = figures
    return f"{usual:.2f} | {tenfold:.2f} | " + (f"{tenfold / usual:.1f}" if usual >= minimum else "")


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    print("| Job | Usual size | Seconds | Tenfold | Ratio | Needed | MiB | Tenfold | Ratio | Needed |")
    print("| --- " * 10 + "|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpullm.llm", "bench.synthetic"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for row in rows(Path(folder)):
            if all(word in row.name for word in words):
                times, peaks = zip(*processes.map(partial(measure, row), (row.usual, 10 * row.usual)), strict=True)
                time_cells, memory_cells = cells(times, minimum=0.005), cells(peaks, minimum=0.25)
                figures = time_cells, row.time_needed, memory_cells, row.memory_needed
                print(f"| {row.name} | {row.usual:,} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    main()
