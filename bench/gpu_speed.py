"""Time gpullm and its baselines against the targets for an H100, in one run. It needs no network and no models.

    python -m bench.gpu_speed [--only decode mat-vec] [--rounds 5]

gpullm is timed as `gpullm bench` times it, with its default samplers. torch picks greedily, and llama.cpp only computes
logits, as in llama-bench. The models are synthetic, and take 9 GB of temporary disk. With the simulator every size is
tiny and torch runs on the CPU, which shows only that this works.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench import torch_peers
from bench.kernel_speed import Attention, Matmuls, positive
from bench.shapes import SHAPES
from bench.synthetic import write_for_timing
from bench.torch_peers import DEVICE
from bench.turns import AbsentError, Contender, Timer, Turns
from gpullm import LLM, Error, quant
from gpullm.backends import open_backend
from gpullm.backends.cores import usable_cores
from gpullm.backends.cuda import CudaBackend
from gpullm.backends.discovery import simulated_gpus
from gpullm.benchmark import Bench, Workload, measure_ceilings, room_for
from gpullm.benchmark.ceilings import seconds

KINDS = ("decode", "prefill", "batch", "mat-vec", "products", "attention")
OURS = "gpullm"

_TIMEOUT_SECONDS = 120  # for a contender to load and compile


class Entry(NamedTuple):
    """One contender in a comparison."""

    contender: Contender
    amount: float  # of work in one run; divided by the seconds, it is the reported figure


class Contest(NamedTuple):
    """One comparison of gpullm with its baselines, and the target that it should reach."""

    name: str
    unit: str
    entries: Mapping[str, Entry]
    target: float | None = None
    relative_to: str | None = None  # the baseline whose figure the target is a multiple of


def contests(folder: Path, kinds: Collection[str], bandwidth: float) -> Iterator[Contest]:
    """Yield the comparisons. The quick kernel ones come first, and each model is written only when needed."""
    is_tiny = bool(simulated_gpus())
    rows, columns = (256, 256) if is_tiny else (14336, 4096)
    for tokens in [1] * ("mat-vec" in kinds) + ([5] if is_tiny else [8, 32, 512]) * ("products" in kinds):
        yield _matmul_contest(rows, columns, tokens, bandwidth)
    attentions = [Attention(20, heads=2, kv_heads=1, size=64)] if is_tiny else [Attention(512), Attention(4096)]
    for work in attentions * ("attention" in kinds):
        timers = {OURS: partial(our_attention, work), "SDPA": partial(torch_peers.sdpa, work)}
        entries = {name: Entry(timer, work.operations / 1e12) for name, timer in timers.items()}
        yield Contest(f"Attention, prefill of {work.tokens}", "TFLOP/s", entries, 0.8, relative_to="SDPA")

    for shape, mix, targets in model_targets(kinds):
        yield from _model_contests(folder, shape, mix, targets)


def model_targets(kinds: Collection[str] = KINDS) -> Iterator[tuple[str, str, dict[Workload, int]]]:
    """Yield each model's shape and mix, and the target tokens per second of each of its workloads."""
    prompt, steps, sequences, depth = (5, 2, 2, 3) if simulated_gpus() else (512, 128, 32, 1024)
    decode, prefill = Workload("decode", steps), Workload("prefill", prompt)
    batch = Workload("decode", steps, depth, sequences)
    for shape, mix, targets in (
        ("llama-2-7b", "Q4_0", {"decode": (decode, 420), "prefill": (prefill, 22_000)}),
        ("llama-3-8b", "Q4_K_M", {"decode": (decode, 340), "batch": (batch, 4000)}),
    ):
        if chosen := dict(target for kind, target in targets.items() if kind in kinds):
            yield "tiny" if simulated_gpus() else shape, mix, chosen


def _matmul_contest(rows: int, columns: int, tokens: int, bandwidth: float) -> Contest:
    contenders = {
        OURS: (our_matmul, quant.storage_bytes("Q4_0", (rows, columns))),
        "cuBLAS bf16": (torch_peers.cublas, 2 * rows * columns),
        "torch int4": (torch_peers.int4, torch_peers.int4_bytes(rows, columns)),
    }
    operations = 2 * tokens * rows * columns
    entries = {
        name: Entry(
            partial(contender, rows, columns, tokens), 100 * size / bandwidth if tokens == 1 else operations / 1e12
        )
        for name, (contender, size) in contenders.items()
    }
    if tokens == 1:
        return Contest(f"Mat-vec, Q4_0 {rows} x {columns}", "% of bandwidth", entries, 70)
    return Contest(f"Product of {tokens} tokens, Q4_0 {rows} x {columns}", "TFLOP/s", entries)


def _model_contests(folder: Path, shape: str, mix: str, targets: Mapping[Workload, float]) -> Iterator[Contest]:
    path = write_for_timing(folder / f"{shape}-{mix}.gguf", SHAPES[shape], mix)
    for workload, target in targets.items():
        contenders = {
            OURS: partial(our_model, path, tuple(targets), workload),
            "torch bf16": partial(torch_peers.llama, SHAPES[shape], workload),
            "llama.cpp": partial(llama_cpp, path, workload),
        }
        entries = {name: Entry(one, workload.sequences * workload.tokens) for name, one in contenders.items()}
        yield Contest(f"{shape} {mix}, {workload}", "tokens/s", entries, target)


def our_matmul(rows: int, columns: int, tokens: int) -> Timer:
    """Return the timer of gpullm's Q4_0 matmul."""
    return Matmuls(open_backend(DEVICE), "Q4_0", rows, columns).timer(tokens)


def our_attention(work: Attention) -> Timer:
    """Return the timer of gpullm's attention over an F16 KV cache."""
    return work.timer(open_backend(DEVICE), "F16")


def our_model(path: Path, workloads: tuple[Workload, ...], workload: Workload) -> Timer:
    """Return the timer of a workload in gpullm. The model is loaded once for all `workloads`."""
    bench = _loaded(path, workloads)
    bench.prepare(workload)
    return partial(bench.repeat, workload)


@functools.lru_cache(maxsize=1)
def _loaded(path: Path, workloads: tuple[Workload, ...]) -> Bench:
    return Bench(LLM(path, device=DEVICE, gpu_layers=-1, **room_for(workloads)))


def llama_cpp(path: Path, workload: Workload) -> Timer:
    """Return the timer of a workload in llama.cpp, or raise `AbsentError` if there is no CUDA build of it."""
    try:
        from bench import peer
    except SystemExit:
        raise AbsentError("llama-cpp-python is not installed") from None
    if not peer.HAS_GPU:
        raise AbsentError(f"this {peer.VERSION} was built without CUDA")
    _, tokens, depth, sequences = workload
    model = peer.Peer(path, context=depth + tokens, threads=usable_cores(), sequences=sequences, gpu_layers=-1)
    ids = [index % 256 for index in range(max(depth, workload.prompt))]
    for sequence in range(sequences if depth else 0):
        model.step({sequence: ids[:depth]})
    rewind = model.checkpoint()

    def work() -> None:
        for _ in range(tokens // workload.prompt):
            model.step(dict.fromkeys(range(sequences), ids[: workload.prompt]))

    def timer() -> float:
        rewind()
        return seconds(work)

    timer()
    return timer


def lines(contest: Contest, results: Mapping[str, list[float] | str]) -> Iterator[str]:
    """Yield the verdict, then each contender's median, range and time. The time matters as formats differ in size."""
    medians = {
        name: contest.entries[name].amount / statistics.median(times)
        for name, times in results.items()
        if not isinstance(times, str)
    }
    yield _verdict(contest, medians)
    for name, times in results.items():
        if isinstance(times, str):
            yield f"{name:12} {times}"
        else:
            low, high = (contest.entries[name].amount / extreme(times) for extreme in (max, min))
            figure = f"{medians[name]:,.1f} {contest.unit} ({low:,.1f} to {high:,.1f})"
            yield f"{name:12} {figure}, in {1e3 * statistics.median(times):.4g} ms"


def _verdict(contest: Contest, medians: Mapping[str, float]) -> str:
    if contest.target is None:
        return "no target"
    target = f"target {contest.target:,g} " + (f"of {contest.relative_to}" if contest.relative_to else contest.unit)
    if not {OURS, contest.relative_to or OURS} <= medians.keys():
        return f"{target}: not measured"
    figure = medians[OURS] / (medians[contest.relative_to] if contest.relative_to else 1)
    return f"{target}: {'met' if figure >= contest.target else 'MISSED'}, with {figure:,.2f}"


def findings(folder: Path, kinds: Collection[str] = KINDS, rounds: int = 5) -> Iterator[tuple[str, list[str]]]:
    """Yield each comparison's title and lines as soon as they are known. Exit at the end if gpullm failed in any."""
    with closing(open_backend(DEVICE)) as backend:
        assert isinstance(backend, CudaBackend)
        ceilings = measure_ceilings(DEVICE)
    limits = f"measured at {ceilings.bytes / 1e9:,.0f} GB/s and {ceilings.float_operations / 1e12:,.0f} TFLOP/s"
    note = "SIMULATED, so these figures mean nothing" if simulated_gpus() else "the targets are for an H100"
    yield backend.device.description, [limits, note]
    failures = []
    with closing(Turns(_TIMEOUT_SECONDS)) as turns:
        for contest in contests(folder, kinds, ceilings.bytes):
            results = turns.contest({name: entry.contender for name, entry in contest.entries.items()}, rounds)
            failures += [contest.name] * isinstance(results[OURS], str)
            yield contest.name, list(lines(contest, results))
    if failures:
        raise SystemExit(f"error: gpullm failed in {'; '.join(failures)}")


def main() -> None:
    """Print the comparisons."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            for title, details in findings(Path(folder), arguments.only, arguments.rounds):
                print(title, *details, sep="\n    ", flush=True)
    except Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
