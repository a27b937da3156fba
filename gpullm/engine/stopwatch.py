"""Where one request's time goes."""

import time
from collections.abc import Mapping

from gpullm.engine.results import Timings
from gpullm.engine.work import Cost


class Stopwatch:
    def __init__(self, load_seconds: float, memory: Mapping[str, int]) -> None:
        self._load_seconds, self._memory = load_seconds, memory
        self.seconds = dict.fromkeys(("waiting", "planning", "prompt", "drafting", "decode", "sampling"), 0.0)
        self._steps = self._reused = 0
        self._last: Cost | None = None
        self.start()

    def start(self) -> None:
        self._started = self._last_seen = time.perf_counter()

    def add(self, cost: Cost, phase: str) -> None:
        """Between two steps in a row the request was not kept waiting, so that time is unaccounted for."""
        if self._last and not self._last.is_over:
            self.seconds[phase] += max(0, cost.started - self._last_seen)
        elif not self._last or cost.number - 1 != self._last.number:
            self.seconds["waiting"] += max(0, cost.started - self._last_seen)
        self.seconds["planning"] += cost.planning
        self.seconds["drafting"] += cost.drafting
        self.seconds[phase] += cost.running
        self._steps, self._reused = self._steps + 1, self._reused + (not cost.planning)
        self._last, self._last_seen = cost, time.perf_counter()

    def read(self) -> Timings:
        total = time.perf_counter() - self._started
        return Timings(
            load=self._load_seconds,
            total=total,
            **self.seconds,
            unaccounted=total - sum(self.seconds.values()),
            steps=self._steps,
            graphs_reused=self._reused,
            memory=dict(self._memory),
        )
