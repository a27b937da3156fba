"""The benchmark of images on the CPU: the time from an image's file to the first token, beside llama.cpp's.

    python -m bench.image_speed MODEL MMPROJ --peer FOLDER [--size 1600 1200] [--threads N]

The folder has `llama-mtmd-cli`, built natively. Both programs have the same files loaded and have already answered one
image. Each round gives both a new JPEG, in turn, and a second turn on it shows what gpullm finds cached.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from gpullm import LLM, Chat, Completion, SamplingParams
from gpullm.backends.cores import usable_cores

QUESTION = "What is in this picture?"
PARAMS = SamplingParams(max_tokens=1, temperature=0)
CONTEXT = 8192

_PEER_PROMPT = b"\n> "


def draw(path: Path, size: tuple[int, int], seed: int) -> Path:
    """Write a picture of coloured circles."""
    random, picture = np.random.default_rng(seed), Image.new("RGB", size, "white")
    for _ in range(8):
        centre, colour = random.integers(0, size).tolist(), tuple(random.integers(0, 256, 3).tolist())
        ImageDraw.Draw(picture).circle(centre, min(size) / 6, colour)
    picture.save(path)
    return path


class Peer:
    """`llama-mtmd-cli` in its chat mode, which answers each message with one token."""

    def __init__(self, folder: Path, model: Path, mmproj: Path, threads: int) -> None:
        options = "-m", model, "--mmproj", mmproj, "-t", threads, "-c", CONTEXT, "-n", 1, "--temp", 0
        command = list(map(str, [folder / "llama-mtmd-cli", *options]))
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self._await_prompt()

    def seconds(self, image: Path) -> float:
        """Return the time of a new chat's first token."""
        self._say("/clear")
        start = time.perf_counter()
        if b"loaded" not in self._say(f"/image {image}"):
            raise RuntimeError("llama-mtmd-cli did not load the image")
        self._say(QUESTION)
        return time.perf_counter() - start

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _say(self, line: str) -> bytes:
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())
        return self._await_prompt()

    def _await_prompt(self) -> bytes:
        assert self._process.stdout
        output = b""
        while not output.endswith(_PEER_PROMPT):
            if not (more := self._process.stdout.read(4096)):
                raise RuntimeError(f"llama-mtmd-cli ended with status {self._process.wait()}")
            output += more
        return output


def turn(llm: LLM, image: Path, *later: dict[str, str]) -> tuple[float, Completion]:
    """Return the time of a chat's first token, from the image's file on, and the completion."""
    start = time.perf_counter()
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    completion = llm.generate(Chat([{"role": "user", "content": content}, *later]), PARAMS)
    return time.perf_counter() - start, completion


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--size", type=int, nargs=2, default=(1600, 1200))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    later = {"role": "assistant", "content": "Circles."}, {"role": "user", "content": "How many are there?"}
    rounds = []
    with (
        LLM(given.model, mmproj=given.mmproj, device="cpu", threads=given.threads, context_length=CONTEXT) as llm,
        closing(Peer(given.peer, given.model, given.mmproj, given.threads)) as peer,
        tempfile.TemporaryDirectory() as folder,
    ):
        for seed in range(1 + given.rounds):  # the first warms up
            image = draw(Path(folder) / f"{seed}.jpg", tuple(given.size), seed)
            (ours, first), (again, second) = turn(llm, image), turn(llm, image, *later)
            rounds.append((ours, peer.seconds(image), again))
    ours, theirs, again = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    print(f"The median of {given.rounds}, on {given.threads} threads\n")
    print("| Prompt tokens | gpullm | llama.cpp | Ratio | Second turn | Its cached tokens |\n" + "| --- " * 6 + "|")
    print(
        f"| {first.usage.prompt_tokens} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} | {again:.3f} s "
        f"| {second.usage.cached_tokens} of {second.usage.prompt_tokens} |"
    )


if __name__ == "__main__":
    main()
