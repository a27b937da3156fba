"""The progress display on standard error: a bar on a terminal, and a line for each stage elsewhere."""

import logging
import sys
from collections.abc import Callable
from time import monotonic
from typing import Self

from rich import progress as rich_progress
from rich.console import Console

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 0.3  # a stage that is over sooner is never shown


class ProgressDisplay:
    """A `Progress` callback. Leaving its context takes down a bar that an error or Ctrl-C left standing."""

    def __init__(self, *, is_animated: bool = True, after_bar: Callable[[], None] = lambda: None) -> None:
        """Set how bars are drawn.

        Without animation, a bar is drawn only when there is progress, and no thread runs beside the work. A bar wipes
        the cursor's row, which `after_bar` may put back: kernels can compile after a reply's first word.
        """
        self._is_animated, self._after_bar = is_animated, after_bar
        self._stage, self._since, self._is_shown = "", 0.0, False
        self._bar: rich_progress.Progress | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._finish()
            self._stage, self._since = stage, monotonic()
        if done >= total:
            self._finish()
        elif not self._is_shown and monotonic() - self._since >= _QUIET_SECONDS:
            self._show(total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=not self._is_animated)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._finish()

    def _show(self, total: int) -> None:
        self._is_shown = True
        if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
            logger.info("%s ...", self._stage)
            return
        self._bar = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeElapsedColumn(),
            rich_progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=self._is_animated,
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(self._stage, total=total)
        self._bar.start()

    def _finish(self) -> None:
        if self._bar:
            self._bar.stop()
            self._after_bar()
        self._stage, self._is_shown, self._bar = "", False, None
