"""How long work reports back, since the library itself prints nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gpullm.errors import CancelledError

Item = TypeVar("Item")

Progress = Callable[[str, int, int], object]
"""Called with a stage's description, the units done and the units in all. An exception from it abandons the work."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who is not watching."""


def cancellable(progress: Progress) -> Progress:
    """A caller's callback, which as in llama.cpp may also stop the work by returning False."""

    def report(stage: str, done: int, total: int) -> None:
        if progress(stage, done, total) is False:
            raise CancelledError(f"cancelled by the progress callback: {stage}, at {done} of {total}")

    return report


def track(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Yield the items, and report before each and after the last. No items, no reports."""
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    if items:
        progress(stage, len(items), len(items))
