"""Progress reports from long work, and the bar that shows them in a terminal or a notebook."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from gpullm.errors import CancelledError

Item = TypeVar("Item")

Progress = Callable[[str, int, int], object]
"""A callback that takes a stage's description, the units done and the total. An exception from it aborts the work."""

# There is no rate, since a report does not say whether it counts bytes, weights or requests.
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"


def no_progress(stage: str, done: int, total: int) -> None:
    """Ignore a progress report."""


def cancellable(progress: Progress) -> Progress:
    """Wrap a caller's callback so that, as in llama.cpp, returning False cancels the work."""

    def report(stage: str, done: int, total: int) -> None:
        if progress(stage, done, total) is False:
            raise CancelledError(f"cancelled by the progress callback: {stage}, at {done} of {total}")

    return report


class ProgressBar:
    """A `Progress` callback that draws a tqdm bar for each stage: on standard error, or as a widget in Jupyter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # the engine's thread may compile while a caller's loads a projector
        self._bar: Any = None
        self._last_report = ("", 0, 0)

    def __call__(self, stage: str, done: int, total: int) -> None:
        from tqdm.auto import tqdm  # which a program without bars need not wait for

        with self._lock:
            previous, self._last_report = self._last_report, (stage, done, total)
            if previous == self._last_report and done >= total:  # a download reports its end more than once
                return
            if stage != previous[0] or done < previous[1]:
                self._finish()
            if self._bar is None:
                self._bar = tqdm(desc=stage, total=total, bar_format=_BAR_FORMAT, unit_scale=total >= 10**6, miniters=1)
            self._bar.total = total
            self._bar.update(done - self._bar.n)
            if done >= total:
                self._finish()

    def close(self) -> None:
        """End a bar that an error or Ctrl-C left unfinished. A later report starts a new one."""
        with self._lock:
            self._finish()

    def _finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


@contextmanager
def reporting(progress: Progress | bool | None) -> Iterator[Progress]:
    """Check a caller's `progress` option, and yield its callback: a bar for True, and nothing for None or False.

    Leaving the context ends an unfinished bar. The callback still works afterwards.
    """
    if progress is True:
        with closing(ProgressBar()) as bar:
            yield bar
    elif progress is None or progress is False:
        yield no_progress
    elif callable(progress):
        yield cancellable(progress)
    else:
        raise TypeError(f"progress must be True, False or a callable, not {type(progress).__name__}")


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel, as it is in JupyterLab, VS Code and Colab."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def track(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Yield the items, reporting before each and after the last. An empty sequence reports nothing."""
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    if items:
        progress(stage, len(items), len(items))
