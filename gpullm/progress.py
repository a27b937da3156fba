"""Progress callbacks for long work, since the library itself prints nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gpullm.errors import CancelledError

Item = TypeVar("Item")

Progress = Callable[[str, int, int], object]
"""A callback that takes a stage's description, the units done and the total. An exception from it aborts the work."""


def no_progress(stage: str, done: int, total: int) -> None:
    """Ignore a progress report."""


def cancellable(progress: Progress) -> Progress:
    """Wrap a caller's callback so that, as in llama.cpp, returning False cancels the work."""

    def report(stage: str, done: int, total: int) -> None:
        if progress(stage, done, total) is False:
            raise CancelledError(f"cancelled by the progress callback: {stage}, at {done} of {total}")

    return report


def track(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Yield the items, reporting before each and after the last. An empty sequence reports nothing."""
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    if items:
        progress(stage, len(items), len(items))
