"""The `gpullm bench` command, which times prefill and decode."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import typer
from typer import Option

from gpullm.backends import MAX_THREADS
from gpullm.backends.cores import usable_cores
from gpullm.benchmark import MAX_SEQUENCES, Bench, Workload, measure_ceilings, room_for
from gpullm.benchmark.records import Record, describe, record
from gpullm.cli import bench_output, options, ranks
from gpullm.cli.progress import ProgressDisplay
from gpullm.llm import LLM
from gpullm.progress import track
from gpullm.ranks import read_launch

_MAX_TOKENS = 1 << 24

Counts = list[str] | None


def _counts(*flags: str, help: str, default: str, panel: str | None = None) -> Any:
    return Option(*flags, metavar="N,...", help=help, show_default=default, rich_help_panel=panel)


@options.with_option_groups
def bench(
    model: options.LoadOptions,
    prompts: Annotated[
        Counts, _counts("-p", "--n-prompt", help="Prefill N tokens. 0 skips prefill.", default="512")
    ] = None,
    decodes: Annotated[Counts, _counts("-n", "--n-gen", help="Decode N tokens. 0 skips decode.", default="128")] = None,
    depths: Annotated[
        Counts, _counts("-d", "--n-depth", help="Start with N tokens in the KV cache.", default="0")
    ] = None,
    batches: Annotated[
        Counts, _counts("-npl", "--sequences", help="Decode a batch of N sequences.", default="1")
    ] = None,
    threads: Annotated[
        Counts,
        _counts("-t", "--threads", help="Use N CPU threads.", default="one per usable core", panel=options.PANEL),
    ] = None,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, help="Time each row N times, after a warm-up.")
    ] = 5,
    output: Annotated[
        Literal["md", "json", "csv"], Option("-o", "--output", help="Print a Markdown table, JSON or CSV.")
    ] = "md",
    profile: Annotated[bool, Option("--profile", help="Also show where each row's time goes, op by op.")] = False,
) -> None:
    """Time prefill and decode against the hardware's limits.

    An option marked N,... takes a comma-separated list, and may be repeated. Every combination gets a row.
    """
    workloads = _workloads(
        _numbers("--n-prompt", prompts, 512, 0, _MAX_TOKENS),
        _numbers("--n-gen", decodes, 128, 0, _MAX_TOKENS),
        _numbers("--n-depth", depths, 0, 0, _MAX_TOKENS),
        _numbers("--sequences", batches, 1, 1, MAX_SEQUENCES),
    )
    cores = read_launch().own_cores if model.split_mode else usable_cores()
    thread_counts = _numbers("--threads", threads, cores, 1, MAX_THREADS)
    if profile and model.split_mode:
        raise typer.BadParameter("--profile times the ops of one process, so leave out --split-mode")
    if profile and output == "csv":
        raise typer.BadParameter("a profile does not fit in CSV; use -o md or -o json")
    name, keywords = model.name(), model.keywords() | _cache_options(workloads, model.context)

    def records() -> Iterator[Record]:
        for count in thread_counts:
            with (
                LLM(name, threads=count, draft=None, progress=progress, **keywords) as llm,
                ranks.exit_on_rank_failure(llm),
            ):
                # Several ranks are also limited by their interconnect, and by which of them work at the same time.
                measured = [] if model.split_mode else [share.device for share in llm.placement]
                devices = track(measured, "Measuring the limits", progress)
                prefill_count = model.prefill_threads or count
                ceilings = {device: measure_ceilings(device, max(count, prefill_count)) for device in devices}
                setting, timer = describe(name, llm, ceilings, count, prefill_count), Bench(llm, progress)
                for workload in workloads:
                    yield record(setting, timer.measure(workload, repetitions, is_profiled=profile), ceilings)

    if ranks.is_follower(model.split_mode):
        for count in thread_counts:
            ranks.follow(name, keywords | {"threads": count})
        return
    with ProgressDisplay(is_animated=False) as progress:
        bench_output.WRITERS[output](records())


def _numbers(flag: str, lists: Counts, default: int, minimum: int, maximum: int) -> list[int]:
    words = [word.strip() for text in lists or [str(default)] for word in text.split(",")]
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or not minimum <= int(word) <= maximum:
            raise typer.BadParameter(
                f"{flag} takes numbers from {minimum} to {maximum}, with commas between, not {word!r}"
            )
    return list(map(int, words))


def _workloads(prompts: list[int], decodes: list[int], depths: list[int], batches: list[int]) -> list[Workload]:
    if not any(prompts + decodes):
        raise typer.BadParameter("-p and -n are both 0, which leaves nothing to time")
    if not any(decodes) and batches != [1]:
        raise typer.BadParameter("--sequences is for decoding, and -n is 0")
    workloads = []
    for depth in depths:
        workloads += [Workload("prefill", tokens, depth) for tokens in prompts if tokens]
        workloads += [Workload("decode", tokens, depth, batch) for batch in batches for tokens in decodes if tokens]
    return workloads


def _cache_options(workloads: Sequence[Workload], context: int) -> dict[str, Any]:
    room = room_for(workloads)
    if room["context_length"] * room["max_sequences"] >= 2**31:
        raise typer.BadParameter("--sequences and --n-depth ask for more tokens than a KV cache can hold")
    if not context:
        return room
    if context < room["context_length"]:
        raise typer.BadParameter(f"this needs a context of {room['context_length']} tokens, and -c is {context}")
    return room | {"context_length": context, "cache_tokens": max(context, room["cache_tokens"])}
