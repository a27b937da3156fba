"""The sandbox for chat templates.

A template comes with a downloaded file, so it runs in a subprocess with limits on its CPU time and memory.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue
from typing import Any

from gpullm.errors import ModelError
from gpullm.tokenizers.sealing import SEAL

# CPU time limits. Some templates take time quadratic in the number of messages.
_SECONDS, _SECONDS_PER_MESSAGE, _MAX_SECONDS = 2, 0.01, 10
_CHARACTERS, _GROWTH = 1_000_000, 16
_MAX_PROCESSES = 3


class TemplateRecursionError(ModelError):
    """A template calls itself without end, as Hermes's does for a parameter that has no type."""


class Sandbox:
    """A pool of processes that render one template.

    Thread-safe. Another process starts only while the others are busy, so a slow render blocks no other.
    """

    def __init__(self, source: str, control_texts: Sequence[str]) -> None:
        setup = json.dumps([source, control_texts, SEAL])
        self._workers = [_Worker(setup) for _ in range(_MAX_PROCESSES)]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def render(self, variables: Mapping[str, Any]) -> str:
        """Return the rendered text, with the template's own control tokens sealed. A refusal raises `ValueError`."""
        text = json.dumps(variables)
        seconds = min(_SECONDS + _SECONDS_PER_MESSAGE * len(variables["messages"]), _MAX_SECONDS)
        worker = self._idle.get()
        try:
            line, status = worker.exchange(f"[{text}, {seconds}, {_CHARACTERS + _GROWTH * len(text)}]")
        finally:
            self._idle.put(worker)
        cause = (
            f"it takes more than {seconds:.1f} s" if status == -signal.SIGPROF else f"its process ended with {status}"
        )
        kind, content = json.loads(line) if line.endswith("\n") else ("broken", cause)
        if kind == "text":
            return str(content)
        reason = content.replace(SEAL, "")
        if kind == "refused":
            raise ValueError(f"the chat template refuses this conversation: {reason}")
        raise (TemplateRecursionError if kind == "endless" else ModelError)(
            f"the chat template cannot be rendered: {reason}"
        )

    def close(self) -> None:
        """End the processes. A later render starts one again."""
        for worker in self._workers:
            worker.close()


class _Worker:
    """One render process, which starts at first use and restarts after it has ended."""

    def __init__(self, setup: str) -> None:
        self._setup = setup
        self._process: subprocess.Popen[str] | None = None

    def close(self) -> None:
        if self._process:
            self._end()

    def exchange(self, request: str) -> tuple[str, int | None]:
        """Send a request, and return the response line with the process's exit status, if it has ended."""
        if not self._process or self._process.poll() is not None:
            self.close()
            self._process, process, request = None, _start(), f"{self._setup}\n{request}"
            self._end = weakref.finalize(self, _end, os.getpid(), process)
        else:
            process = self._process
        line = ""
        assert process.stdin and process.stdout
        try:
            self._process = process  # only now, so that Ctrl-C cannot leave one that has not had its template
            with suppress(BrokenPipeError):
                print(request, file=process.stdin, flush=True)
            line = process.stdout.readline()
        finally:
            if not line.endswith("\n"):  # after Ctrl-C too, or the next caller would get this answer
                self._end()
        return line, process.returncode


def _start() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("rendering.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="ascii",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def _end(owner: int, process: "subprocess.Popen[str]") -> None:
    if os.getpid() != owner:  # in a forked child, a pipe's lock may be held for ever
        return
    with suppress(BrokenPipeError), process:  # which closes its pipes, and waits for it
        process.kill()
