"""`gpullm bench`: time prefill and decode."""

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


@options.with_shared
def bench(
    loading: options.Loading,
    prompts: Annotated[
        Counts, _counts("-p", "--n-prompt", help="Tokens to prefill; 0 for none.", default="512")
    ] = None,
    decodes: Annotated[Counts, _counts("-n", "--n-gen", help="Tokens to decode; 0 for none.", default="128")] = None,
    depths: Annotated[Counts, _counts("-d", "--n-depth", help="Tokens in the cache beforehand.", default="0")] = None,
    batches: Annotated[Counts, _counts("-npl", "--sequences", help="How many decode together.", default="1")] = None,
    threads: Annotated[
        Counts, _counts("-t", "--threads", help="For the CPU.", default="the usable cores", panel=options.PANEL)
    ] = None,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1, help="Of each row, after a warm-up.")] = 5,
    output: Annotated[Literal["md", "json", "csv"], Option("-o", "--output", help="md is a table.")] = "md",
    profile: Annotated[bool, Option("--profile", help="Also show where each row's time goes, op by op.")] = False,
) -> None:
    """Time prefill and decode, beside the device's measured limits.

    An option that takes N,... takes a list, and may be repeated. Every combination gets a row.
    """
    workloads = _workloads(
        _numbers("--n-prompt", prompts, 512, 0, _MAX_TOKENS),
        _numbers("--n-gen", decodes, 128, 0, _MAX_TOKENS),
        _numbers("--n-depth", depths, 0, 0, _MAX_TOKENS),
        _numbers("--sequences", batches, 1, 1, MAX_SEQUENCES),
    )
    cores = read_launch().own_cores if loading.split_mode else usable_cores()
    thread_counts = _numbers("--threads", threads, cores, 1, MAX_THREADS)
    if profile and loading.split_mode:
        raise typer.BadParameter("--profile times the ops of one process, so leave out --split-mode")
    if profile and output == "csv":
        raise typer.BadParameter("a profile does not fit in CSV; use -o md or -o json")
    name, keywords = loading.name(), loading.keywords() | _room(workloads, loading.context)

    def records() -> Iterator[Record]:
        for count in thread_counts:
            with LLM(name, threads=count, progress=progress, **keywords) as llm, ranks.ending_with_the_others(llm):
                # What limits several ranks is also their wire, and which of them work at the same time.
                limiting = [] if loading.split_mode else [share.device for share in llm.placement]
                devices = track(limiting, "Measuring the limits", progress)
                prefill_count = loading.prefill_threads or count
                ceilings = {device: measure_ceilings(device, max(count, prefill_count)) for device in devices}
                setting, timer = describe(name, llm, ceilings, count, prefill_count), Bench(llm, progress)
                for workload in workloads:
                    yield record(setting, timer.measure(workload, repetitions, is_profiled=profile), ceilings)

    if ranks.is_follower(loading.split_mode):
        for count in thread_counts:
            ranks.follow(name, keywords | {"threads": count})
        return
    with ProgressDisplay(is_animated=False) as progress:
        bench_output.WRITERS[output](records())


def _numbers(flag: str, lists: Counts, default: int, least: int, most: int) -> list[int]:
    words = [word.strip() for text in lists or [str(default)] for word in text.split(",")]
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or not least <= int(word) <= most:
            raise typer.BadParameter(f"{flag} takes numbers from {least} to {most}, with commas between, not {word!r}")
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


def _room(workloads: Sequence[Workload], context: int) -> dict[str, Any]:
    room = room_for(workloads)
    if room["context_length"] * room["max_sequences"] >= 2**31:
        raise typer.BadParameter("so many sequences at such a depth are more than a cache can hold")
    if not context:
        return room
    if context < room["context_length"]:
        raise typer.BadParameter(f"this needs a context of {room['context_length']} tokens, and -c is {context}")
    return room | {"context_length": context, "cache_tokens": max(context, room["cache_tokens"])}
