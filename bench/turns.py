"""Times contenders in alternation, each in its own process, so that a crash or a hang loses only its own figure."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

Timer = Callable[[], float]
"""Runs its work once more, and returns the seconds that one unit of it took."""

Contender = Callable[[], Timer]
"""Sets up and warms up its work, and returns the timer. It must be picklable."""

_timer: Timer | None = None  # in a contender's process


class AbsentError(Exception):
    """Raised by a contender that is not installed, which does not count as a failure."""


class Turns:
    """Runs contenders in worker processes, one round at a time.

    The n-th contender of every contest runs in the same process until it fails, so it may keep a model loaded.
    """

    def __init__(self, timeout: float) -> None:
        """Allow `timeout` seconds for setting up, and as many for each round."""
        self._timeout = timeout
        self._processes: dict[int, tuple[ProcessPoolExecutor, Future[int]]] = {}

    def contest(self, contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float] | str]:
        """Return each contender's times, or why it has none. They set up in parallel, and are timed one at a time."""
        results: dict[str, list[float] | str] = {}
        deadline = time.monotonic() + self._timeout
        setups = [self._submit(place, _set_up, contender) for place, contender in enumerate(contenders.values())]
        for place, name in enumerate(contenders):
            results[name] = self._outcome(place, setups[place], deadline) or []
        for _ in range(rounds):
            for place, (name, times) in enumerate(results.items()):
                if isinstance(times, list):
                    outcome = self._outcome(place, self._submit(place, _take_turn), time.monotonic() + self._timeout)
                    results[name] = outcome if isinstance(outcome, str) else [*times, outcome]
        return results

    def close(self) -> None:
        """Stop the worker processes."""
        for place in list(self._processes):
            self._end(place)

    def _submit(self, place: int, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if place not in self._processes:
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._processes[place] = process, process.submit(os.getpid)
        return self._processes[place][0].submit(function, *arguments)

    def _outcome(self, place: int, future: Future[Any], deadline: float) -> Any:
        try:
            return future.result(max(0, deadline - time.monotonic()))
        except AbsentError as error:
            return f"absent: {error}"
        except Exception as error:
            traceback.print_exc()
            self._end(place)  # after most errors of CUDA, nothing in the process works any more
            if isinstance(error, TimeoutError):
                return f"failed: no answer in {self._timeout:g} s"
            return f"failed: {type(error).__name__}: {error}".splitlines()[0]

    def _end(self, place: int) -> None:
        process, identity = self._processes.pop(place)
        for child in multiprocessing.active_children():
            if not identity.exception() and child.pid == identity.result():
                child.kill()
        process.shutdown()


def _set_up(contender: Contender) -> None:
    global _timer
    _timer = None  # which frees the last contest's memory first
    _timer = contender()


def _take_turn() -> float:
    assert _timer
    return _timer()
