"""Time gpullm in turns with llama.cpp's CUDA build and with torch, on any card. It needs no network and no models.

    python -m bench.gpu_speed [--only decode prefill] [--models llama-2-7b] [--llama-cpp FOLDER] [--rounds 5]

llama.cpp is `llama-bench` and `llama-batched-bench`, or else llama-cpp-python. An H100 and an RTX 4090 also have
targets. gpullm is timed as `gpullm bench` times it, with its default samplers. torch picks greedily, and llama.cpp only
computes logits. The models are synthetic, and the largest takes 19 GB of temporary disk. One that does not fit is
skipped. With the simulator every size is tiny and torch runs on the CPU, which shows only that this works.
"""

import argparse
import functools
import math
import shutil
import statistics
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bench import offloaded_experts, peer_programs, torch_peers
from bench.kernel_speed import Attention, Matmuls, positive
from bench.shapes import SHAPES, Shape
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
from gpullm.files import GgufFile

KINDS = ("decode", "few", "prefill", "batch", "mat-vec", "products", "attention", "experts")
OURS = "gpullm"

MODELS = {
    "llama-2-7b": ("Q4_0", ("decode", "few", "prefill")),
    "llama-3-8b": ("Q4_K_M", ("decode", "batch")),
    "qwen3.5-27b": ("Q4_K_M", ("decode", "few", "prefill")),
    "qwen3-30b-a3b": ("Q4_K_M", ("experts",)),
}
"""Each shape's mix, and the kinds of work that it is timed on. `few` is a decode of four sequences.

`experts` is a decode and a prefill for which the card holds only a third of the experts.
"""

TARGETS: dict[str, dict[str, float]] = {
    "H100": {
        **{"llama-2-7b decode": 500, "llama-2-7b few": 1.15, "llama-2-7b prefill": 30_000, "llama-3-8b batch": 5000},
        **{"mat-vec": 70, "attention": 0.8},
    },
    "RTX 4090": {
        "llama-2-7b decode": 220,
        "llama-2-7b few": 1.15,
        "llama-2-7b prefill": 18_000,
        "llama-3-8b batch": 3000,
    },
}
"""Each card's targets, in tokens a second. `few` is the most that its step may take, over a step of one token."""

_TINY_EXPERTS = replace(SHAPES["tiny"], experts=6, used_experts=2)
_TIMEOUT_SECONDS = 300  # for a contender to load, compile and tune
_BYTES_PER_WEIGHT = 0.64  # a little more than either mix takes
_WORKING_BYTES = 2.5e9  # of a contender: its CUDA context, activations and recurrent states

Results = Mapping[str, list[float] | str]
"""Each contender's times, or why it has none."""

Finding = tuple[str, list[str]]
"""A title and its lines."""


class Entry(NamedTuple):
    """One contender in a comparison."""

    contender: Contender
    amount: float  # of work in one run; divided by the seconds, it is the reported figure
    memory: float = 0  # that it takes on the card, roughly, in bytes


class Contest(NamedTuple):
    """One comparison of gpullm with its baselines, and the target that it should reach."""

    name: str
    unit: str
    entries: Mapping[str, Entry]
    target: float | None = None
    relative_to: str | None = None  # the baseline whose figure the target is a multiple of


class Referee:
    """Runs contests on one card. Contenders take turns if they fit on it together, and otherwise run in heats."""

    def __init__(self, free_bytes: float, rounds: int) -> None:
        self.free_bytes, self._rounds, self._turns = free_bytes, rounds, Turns(_TIMEOUT_SECONDS)
        self.failures: list[str] = []  # the contests in which gpullm has no times

    def run(self, contest: Contest) -> tuple[Results, Finding]:
        """Return a contest's results, and their report."""
        heats: list[dict[str, Entry]] = []
        results: dict[str, list[float] | str] = {}
        for name, entry in contest.entries.items():
            results[name] = f"absent: {_lack(entry.memory, self.free_bytes, 'the card')}"
            if heats and sum(one.memory for one in heats[-1].values()) + entry.memory <= self.free_bytes:
                heats[-1][name] = entry
            elif entry.memory <= self.free_bytes:
                heats.append({name: entry})
        for heat in heats:
            results |= self._heat({name: entry.contender for name, entry in heat.items()})
            if len(heats) > 1:
                self.clear()
        self.failures += [contest.name] * isinstance(results[OURS], str)
        note = [f"for lack of memory, in heats: {'; then '.join(map(' with '.join, heats))}"] * (len(heats) > 1)
        return results, (contest.name, [*lines(contest, results), *note])

    def clear(self) -> None:
        """End the contenders' processes, which frees their memory."""
        self._turns.close()

    def _heat(self, contenders: dict[str, Contender]) -> Results:
        # gpullm sets up first, since the others would disturb its tuning. It keeps its model for the contest.
        if OURS in contenders and isinstance(failure := self._turns.contest({OURS: contenders[OURS]}, 0)[OURS], str):
            others = {name: one for name, one in contenders.items() if name != OURS}
            return {OURS: failure, **self._turns.contest(others, self._rounds)}
        return self._turns.contest(contenders, self._rounds)


def card_with_targets(description: str) -> str | None:
    """Return the name in `TARGETS` of the card that has this description. The simulator stands in for an H100."""
    if simulated_gpus():
        return "H100"
    is_another = "Laptop" in description or " as sm_" in description
    return next((name for name in TARGETS if name in description and not is_another), None)


def model_workloads(model: str, kinds: Collection[str] = KINDS) -> tuple[Shape, str, dict[str, Workload]]:
    """Return a model's shape, its mix, and its workloads of these kinds. `few` needs `decode` to be compared with."""
    prompt, steps, sequences, depth = (5, 2, 2, 3) if simulated_gpus() else (2048, 128, 32, 1024)
    workloads = {
        "decode": Workload("decode", steps),
        "few": Workload("decode", steps, sequences=4),
        "prefill": Workload("prefill", prompt),
        "batch": Workload("decode", steps, depth, sequences),
    }
    mix, own = MODELS[model]
    wanted = {*kinds, *["decode"] * ("few" in kinds and "few" in own)}
    return (
        SHAPES["tiny" if simulated_gpus() else model],
        mix,
        {kind: workloads[kind] for kind in workloads if kind in own and kind in wanted},
    )


def _kernel_contests(kinds: Collection[str], bandwidth: float, targets: Mapping[str, float]) -> Iterator[Contest]:
    is_tiny = bool(simulated_gpus())
    rows, columns = (256, 256) if is_tiny else (14336, 4096)
    for tokens in [1] * ("mat-vec" in kinds) + ([5] if is_tiny else [8, 32, 512]) * ("products" in kinds):
        yield _matmul_contest(rows, columns, tokens, bandwidth, targets.get("mat-vec"))
    attentions = [Attention(20, heads=2, kv_heads=1, size=64)] if is_tiny else [Attention(512), Attention(4096)]
    for work in attentions * ("attention" in kinds):
        timers = {OURS: partial(our_attention, work), "SDPA": partial(torch_peers.sdpa, work)}
        entries = {name: Entry(timer, work.operations / 1e12) for name, timer in timers.items()}
        yield Contest(f"Attention, prefill of {work.tokens}", "TFLOP/s", entries, targets.get("attention"), "SDPA")


def _matmul_contest(rows: int, columns: int, tokens: int, bandwidth: float, target: float | None) -> Contest:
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
        return Contest(f"Mat-vec, Q4_0 {rows} x {columns}", "% of bandwidth", entries, target)
    return Contest(f"Product of {tokens} tokens, Q4_0 {rows} x {columns}", "TFLOP/s", entries)


def _model_findings(
    referee: Referee,
    path: Path,
    model: str,
    kinds: Collection[str],
    targets: Mapping[str, float],
    programs: Path | None,
) -> Iterator[Finding]:
    """Write one model to `path`, and yield its comparisons, or why it is skipped."""
    shape, mix, workloads = model_workloads(model, kinds)
    if not workloads:
        return
    weights, every = sum(map(math.prod, shape.tensors().values())), tuple(workloads.values())
    file_bytes, our_bytes = weights * _BYTES_PER_WEIGHT, _memory(shape, _BYTES_PER_WEIGHT, every)
    if reason := _reason_to_skip(referee, path, our_bytes, file_bytes):
        yield f"{model} {mix}", [reason]
        return
    write_for_timing(path, shape, mix)
    referee.clear()
    results: dict[str, Results] = {}
    for kind, workload in workloads.items():
        entry = partial(Entry, amount=workload.sequences * workload.tokens)
        entries = {
            OURS: entry(partial(our_model, path, every, workload), memory=our_bytes),
            "llama.cpp": entry(partial(llama_cpp, programs, path, workload), memory=our_bytes),
        }
        if shape.architecture == "llama":
            entries["torch bf16"] = entry(partial(torch_peers.llama, shape, workload), memory=_memory(shape, 2, every))
        target = targets.get(f"{model} {kind}")
        contest = Contest(f"{model} {mix}, {workload}", "tokens/s", entries, None if kind == "few" else target)
        results[kind], finding = referee.run(contest)
        yield finding
        if kind == "few":
            title = f"{model} {mix}, a step of {workload.sequences} tokens over a step of one"
            yield title, list(step_ratio_lines(results["few"], results["decode"], target))
    referee.clear()
    path.unlink()


def _expert_findings(referee: Referee, path: Path, model: str, programs: Path | None) -> Iterator[Finding]:
    """Write an MoE to `path`, and compare a cache of a third of its experts with a third of its layers on the card."""
    shape, mix = _TINY_EXPERTS if simulated_gpus() else SHAPES[model], MODELS[model][0]
    prompt, steps = (40, 2) if simulated_gpus() else (4096, 128)
    every, on_host = (Workload("decode", steps), Workload("prefill", prompt)), shape.layers - shape.layers // 3
    weights = sum(map(math.prod, shape.tensors().values()))
    expert_weights = sum(math.prod(sizes) for name, sizes in shape.tensors().items() if "_exps" in name)
    memory = _memory(shape, _BYTES_PER_WEIGHT, every) - expert_weights * _BYTES_PER_WEIGHT * 0.6
    if reason := _reason_to_skip(referee, path, memory, weights * _BYTES_PER_WEIGHT):
        yield f"{model} {mix}", [reason]
        return
    with closing(GgufFile(write_for_timing(path, shape, mix))) as file:
        third = sum(entry.size for name, entry in file.tensors.items() if "_exps" in name) / 3 / 2**20
    referee.clear()
    for workload in every:
        contenders = {
            OURS: partial(our_model, path, every, workload, cpu_experts=True, expert_cache=third),
            "no cache": partial(our_model, path, every, workload, cpu_experts=on_host, expert_cache=0),
            "llama.cpp": partial(peer_programs.timer, programs, path, workload, "-ncmoe", on_host),
        }
        entries = {name: Entry(contender, workload.tokens, memory) for name, contender in contenders.items()}
        title = f"{model} {mix} with a third of its experts on the card and a random router, {workload}"
        yield referee.run(Contest(title, "tokens/s", entries))[1]
    referee.clear()
    path.unlink()


def _reason_to_skip(referee: Referee, path: Path, card_bytes: float, file_bytes: float) -> str | None:
    for needed, free, place in (
        (card_bytes, referee.free_bytes, "the card"),
        (file_bytes, shutil.disk_usage(path.parent).free, f"the disk of {path.parent}"),
    ):
        if needed > free:
            return f"skipped: {_lack(needed, free, place)}"
    return None


def _memory(shape: Shape, bytes_per_weight: float, workloads: Sequence[Workload]) -> float:
    """Estimate the memory that a contender takes on the card, with a float16 KV cache for any of these workloads."""
    tensors = shape.tensors()
    token_bytes = sum(
        2 * sizes[0] for name, sizes in tensors.items() if name.endswith(("attn_k.weight", "attn_v.weight"))
    )
    cache_bytes = token_bytes * room_for(workloads)["cache_tokens"]
    working_bytes = 0 if simulated_gpus() else _WORKING_BYTES
    return float(sum(map(math.prod, tensors.values())) * bytes_per_weight + cache_bytes + working_bytes)


def _lack(needed: float, free: float, place: str) -> str:
    return f"it needs about {needed / 1e9:.3g} GB, and {place} has {free / 1e9:.3g} free"


def our_matmul(rows: int, columns: int, tokens: int) -> Timer:
    """Return the timer of gpullm's Q4_0 matmul."""
    return Matmuls(open_backend(DEVICE), "Q4_0", rows, columns).timer(tokens)


def our_attention(work: Attention) -> Timer:
    """Return the timer of gpullm's attention over an F16 KV cache."""
    return work.timer(open_backend(DEVICE), "F16")


def our_model(path: Path, workloads: tuple[Workload, ...], workload: Workload, **options: Any) -> Timer:
    """Return the timer of a workload in gpullm. The model is loaded once for all `workloads`."""
    bench = _loaded(path, workloads, **options)
    bench.prepare(workload)
    return partial(bench.repeat, workload)


@functools.lru_cache(maxsize=1)
def _loaded(path: Path, workloads: tuple[Workload, ...], **options: Any) -> Bench:
    return Bench(LLM(path, device=DEVICE, gpu_layers=-1, **room_for(workloads), **options))


def llama_cpp(programs: Path | None, path: Path, workload: Workload) -> Timer:
    """Return the timer of a workload in llama.cpp, or raise `AbsentError` if there is no CUDA build of it.

    Without a folder of `programs`, those on PATH come first, and then llama-cpp-python.
    """
    try:
        return peer_programs.timer(programs, path, workload)
    except AbsentError as no_program:
        if programs:
            raise
        try:
            return _llama_cpp_python(path, workload)
        except AbsentError as no_package:
            raise AbsentError(f"{no_program}, and {no_package}") from None


def _llama_cpp_python(path: Path, workload: Workload) -> Timer:
    try:
        from bench import peer
    except SystemExit:
        raise AbsentError("llama-cpp-python is not installed") from None
    if not peer.HAS_GPU:
        raise AbsentError(f"{peer.VERSION} was built without CUDA")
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


def lines(contest: Contest, results: Results) -> Iterator[str]:
    """Yield the verdict, then each contender's median, range and time. Ratios are of times, as sizes may differ."""
    medians = _medians(results)
    figures = {name: contest.entries[name].amount / taken for name, taken in medians.items()}
    yield _verdict(contest, figures)
    for name, times in results.items():
        if isinstance(times, str):
            yield f"{name:12} {times}"
        else:
            low, high = (contest.entries[name].amount / extreme(times) for extreme in (max, min))
            figure = f"{figures[name]:,.1f} {contest.unit} ({low:,.1f} to {high:,.1f}), in {1e3 * medians[name]:.4g} ms"
            has_ratio = name != OURS and OURS in medians
            ratio = f"; {OURS} is {medians[name] / medians[OURS]:.2f} times as fast" if has_ratio else ""
            yield f"{name:12} {figure}{ratio}"


def step_ratio_lines(few: Results, one: Results, target: float | None) -> Iterator[str]:
    """Yield the verdict, then each contender's time for steps of a few tokens over its time for steps of one."""
    alone = _medians(one)
    ratios = {name: taken / alone[name] for name, taken in _medians(few).items() if name in alone}
    if target is None:
        yield "no target"
    elif OURS in ratios:
        yield f"target {target:g} at most: {'met' if ratios[OURS] <= target else 'MISSED'}, with {ratios[OURS]:.2f}"
    else:
        yield f"target {target:g} at most: not measured"
    yield from (f"{name:12} {ratio:.2f}" for name, ratio in ratios.items())


def _medians(results: Results) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in results.items() if not isinstance(times, str)}


def _verdict(contest: Contest, medians: Mapping[str, float]) -> str:
    if contest.target is None:
        return "no target"
    target = f"target {contest.target:,g} " + (f"of {contest.relative_to}" if contest.relative_to else contest.unit)
    if not {OURS, contest.relative_to or OURS} <= medians.keys():
        return f"{target}: not measured"
    figure = medians[OURS] / (medians[contest.relative_to] if contest.relative_to else 1)
    return f"{target}: {'met' if figure >= contest.target else 'MISSED'}, with {figure:,.2f}"


def findings(
    folder: Path,
    kinds: Collection[str] = KINDS,
    models: Collection[str] = tuple(MODELS),
    rounds: int = 5,
    programs: Path | None = None,
) -> Iterator[Finding]:
    """Yield each comparison as soon as it is known, the quick kernel ones first. Exit at the end if gpullm failed."""
    ceilings = measure_ceilings(DEVICE)
    with closing(open_backend(DEVICE)) as backend:  # which gives back the probes' memory as it closes
        assert isinstance(backend, CudaBackend)
        card, referee = card_with_targets(backend.device.description), Referee(backend.device.free_bytes(), rounds)
    floats, integers = ceilings.float_operations / 1e12, ceilings.integer_operations / 1e12
    rates = f"{floats:,.0f} TFLOP/s in float16 and {integers:,.0f} TOP/s in int8"
    note = f"the targets are for the {card}" if card else "this card has no targets"
    note = "SIMULATED, so these figures mean nothing" if simulated_gpus() else note
    yield backend.device.description, [f"measured at {ceilings.bytes / 1e9:,.0f} GB/s, {rates}", note]
    targets = TARGETS[card] if card else {}
    try:
        for contest in _kernel_contests(kinds, ceilings.bytes, targets):
            yield referee.run(contest)[1]
        if "experts" in kinds:
            sizes, tokens = (offloaded_experts.SMALL, 4) if simulated_gpus() else (offloaded_experts.FULL, 1024)
            skews = list(offloaded_experts.lines(sizes, tokens))
            yield f"{sizes.layers} layers with a third of {sizes.experts} experts cached", ["no target", *skews]
        for model in dict.fromkeys(models):
            if "experts" in kinds and "experts" in MODELS[model][1]:
                yield from _expert_findings(referee, folder / f"{model}.gguf", model, programs)
            yield from _model_findings(referee, folder / f"{model}.gguf", model, kinds, targets, programs)
    finally:
        referee.clear()
    if referee.failures:
        raise SystemExit(f"error: gpullm failed in {'; '.join(referee.failures)}")


def _programs(text: str) -> Path:
    folder = Path(text).parent if Path(text).is_file() else Path(text)
    if not any(shutil.which(name, path=folder.absolute()) for name in ("llama-bench", "llama-batched-bench")):
        raise argparse.ArgumentTypeError(f"{folder} has neither llama-bench nor llama-batched-bench")
    return folder.absolute()


def main() -> None:
    """Print the comparisons."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=tuple(MODELS))
    parser.add_argument("--llama-cpp", type=_programs, metavar="FOLDER", help="Where llama-bench is, if not on PATH.")
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    options = arguments.only, arguments.models, arguments.rounds, arguments.llama_cpp
    try:
        with tempfile.TemporaryDirectory() as folder:
            for title, details in findings(Path(folder), *options):
                print(title, *details, sep="\n    ", flush=True)
    except Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
