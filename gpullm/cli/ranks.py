"""Support for commands under torchrun. Rank 0 runs the command, the others follow, and all exit when one is lost."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import typer

from gpullm.cli.progress import ProgressDisplay
from gpullm.llm import LLM
from gpullm.ranks import read_launch

logger = logging.getLogger(__name__)

_SECONDS_FOR_RANK_0 = 30  # after which torchrun kills what it has asked to end


def is_follower(split_mode: str | None, *, is_data_parallel: bool = False) -> bool:
    """Return whether this process is a rank other than 0 of a tensor-parallel or pipeline-parallel run."""
    if not (split_mode or is_data_parallel) and os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("RANK") == "1":
        logger.warning("without --split-mode, each of torchrun's processes runs the whole model by itself")
    return bool(split_mode and read_launch().rank)


def follow(name: str, keywords: dict[str, Any]) -> None:
    """Load this rank's part of the model, and run rank 0's steps until it closes the model."""
    launch = read_launch()
    with (
        ProgressDisplay() as display,
        LLM(name, progress=None if launch.local_rank else display, **keywords) as llm,
        exit_on_rank_failure(llm),
    ):
        # On rank 0's machine, Ctrl-C and SIGTERM reach all ranks at once, and a server first ends its requests.
        grace = _SECONDS_FOR_RANK_0 if launch.rank == launch.local_rank else 0

        def leave_soon(*_: object) -> None:
            timer = threading.Timer(grace, llm.close)
            timer.daemon = True
            timer.start()

        handlers = {number: signal.signal(number, leave_soon) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            llm.follow()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextmanager
def exit_on_rank_failure(llm: LLM) -> Iterator[None]:
    """End the command, even an idle one, when a rank is lost.

    The loss is reported at once, since torchrun is about to end this process.
    """
    if not (done := llm.ranks_done):
        yield
        return

    def report(verdict: Future[Exception | None]) -> None:
        if failure := verdict.result():
            logger.error("%s", failure)
            if not llm.rank:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    done.add_done_callback(report)
    try:
        yield
    finally:
        if done.done() and done.result():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            raise typer.Exit(1)
