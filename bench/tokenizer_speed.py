"""Measure how long a vocabulary takes to load and how fast text is encoded, against llama.cpp in the same run.

python -m bench.tokenizer_speed [VOCABULARY.gguf ...]

Without files, it trains 150,000 tokens on Python's standard library and on made-up text without spaces, and writes them
in every scheme. It never trains on the text that it encodes. Byte-level BPE caches the words that it has encoded, so
each text gets a new tokenizer. A load includes encoding one character, since gpullm builds its tables at first use.
"""

import argparse
import gc
import json
import random
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers

from bench.peer import VERSION
from bench.peer_tokenizer import PeerTokenizer
from bench.vocabularies import SCHEMES, Merges, vocabulary, write_vocabulary
from gpullm import Tokenizer
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS

TOKENS, LONG, SHORT = 150_000, 100_000, 100


def sources() -> list[str]:
    """Return the source files of Python's standard library, without its tests and data."""
    folder = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "pydoc_data", "encodings"}
    paths = [path for path in sorted(folder.rglob("*.py")) if not skipped & set(path.relative_to(folder).parts)]
    return [path.read_text("utf-8", "replace") for path in paths]


def ideographs(seed: int, length: int) -> str:
    """Return text like Chinese: clauses without spaces, whose words and characters both follow Zipf's law."""

    def draw(source: random.Random, choices: Sequence[str], count: int) -> list[str]:
        return source.choices(
            choices, cum_weights=list(accumulate(1 / (9 + at) for at in range(len(choices)))), k=count
        )

    language, writer = random.Random(0), random.Random(seed)
    characters = iter(draw(language, [chr(0x4E00 + at) for at in range(4000)], 150_000))
    words = ["".join(next(characters) for _ in range(language.choice((1, 2, 2, 3)))) for _ in range(50_000)]
    marks = writer.choices(["", "，", "。", "。\n"], [80, 12, 6, 2], k=length)
    return "".join(map(str.__add__, draw(writer, words, length // 2), marks))[:length]


def train(texts: Sequence[str]) -> Merges:
    """Train a BPE vocabulary with Qwen 2's pre-tokenizer, and return its merges."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(*PRE_TOKENIZERS["qwen2"].patterns), "isolated"
    )
    trained.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=TOKENS, show_progress=False))
    return [(left, right) for left, right in json.loads(trained.to_str())["model"]["merges"]]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Call `work` once, and return its CPU seconds and its result."""
    gc.collect()
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def ready(load: Callable[[Path], Any], path: Path) -> Any:
    """Return a tokenizer that has been used once."""
    (tokenizer := load(path)).encode(".")
    return tokenizer


def measure(path: Path, workloads: dict[str, list[str]], rounds: int) -> list[str]:
    """Return one vocabulary's row of the table. Each time is the best of the rounds."""
    times: dict[tuple[str, type], list[float]] = {}
    differing = set()
    for _ in range(rounds):
        for name, texts in workloads.items():
            results = []
            for kind, load in ((Tokenizer, Tokenizer.from_file), (PeerTokenizer, PeerTokenizer)):
                seconds, tokenizer = timed(partial(ready, load, path))
                times.setdefault(("load", kind), []).append(seconds)
                seconds, ids = timed(partial(list, map(tokenizer.encode, texts)))
                times.setdefault((name, kind), []).append(seconds)
                results.append(ids)
            if results[0] != results[1]:
                differing.add(name)
    best = {key: min(seconds) for key, seconds in times.items()}
    cells = [path.stem, f"{best['load', Tokenizer]:.2f} s ({best['load', PeerTokenizer]:.2f})"]
    for name, texts in workloads.items():
        ours, theirs = best[name, Tokenizer], best[name, PeerTokenizer]
        speed = len("".join(texts).encode()) / ours / 1e6
        cells.append(f"{theirs / ours:.2f} ({speed:.1f} MB/s{', other ids' * (name in differing)})")
    return cells


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Where to keep the generated vocabularies.")
    arguments = parser.parse_args()
    code = sources()
    prose = "\n\n".join(dict.fromkeys("".join(topics.values()).split("\n\n")))[:LONG]  # without repeated paragraphs
    workloads = {
        "Prose": [prose],
        "Code": ["".join(source[: LONG // 20] for source in code[::20])[:LONG]],
        "No spaces": [ideographs(1, LONG // 3)],
        "Short texts": [prose[start : start + SHORT] for start in range(0, LONG, SHORT)],
    }
    with tempfile.TemporaryDirectory() as temporary:
        if not (files := arguments.files):
            del code[::20]
            merges, folder = train([*code, ideographs(2, 500_000)]), arguments.keep or Path(temporary)
            files = [write_vocabulary(folder / f"{scheme}.gguf", vocabulary(scheme, merges)) for scheme in SCHEMES]
        print(f"Times as fast as {VERSION}, on one thread\n")
        print("| Vocabulary | Load (llama.cpp's) |", *(f"{name} |" for name in workloads))
        print("| --- " * (2 + len(workloads)) + "|")
        for path in files:
            print("|", " | ".join(measure(path, workloads, arguments.rounds)), "|", flush=True)


if __name__ == "__main__":
    main()
