"""The test's own process as rank 0, with real processes as the others. They are kept, since each loads kernels."""

import itertools
import multiprocessing
import os
from unittest import mock

from torch.distributed import TCPStore

from gpullm import LLM
from gpullm.cli import app, logs

_TIMEOUT_SECONDS = 120

# Importing torch takes seconds, so one process does that, and the followers are forked from it.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__])


class Cluster:
    def __init__(self):
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun keeps one
        self._attempts = itertools.count()
        self.processes, self._pipes, self._busy = {}, {}, []

    def load(self, monkeypatch, size, model, *, last=None, **options):
        """Load a model on `size` ranks, and return rank 0's.

        `last` has what differs on the last rank: options, the model, or `before`, a statement.
        """
        task = {"model": model, **options}
        self.launch(monkeypatch, _follow, [task | (last or {}) if at == size - 1 else task for at in range(1, size)])
        return LLM(model, **options)

    def launch(self, monkeypatch, function, tasks):
        """Make this process rank 0, and have one more rank call the function with each of these sets of keywords."""
        size = len(tasks) + 1
        launch = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "RANK": 0, "LOCAL_RANK": 0}
        launch |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        for name, value in (launch | {"TORCHELASTIC_RESTART_COUNT": next(self._attempts)}).items():
            monkeypatch.setenv(name, str(value))
        self._busy = list(range(1, size))
        for rank, task in enumerate(tasks, 1):
            self._start(rank)
            self._pipes[rank].send(({**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)}, function, task))
        for rank in self._busy:
            assert self._answer(rank) == "started"

    def endings(self):
        """Return what became of each follower: "returned", an error, or "" if the process is gone."""
        busy, self._busy = self._busy, []
        return [self._answer(rank) for rank in busy]

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()

    def _start(self, rank):
        if rank not in self.processes or not self.processes[rank].is_alive():
            self._pipes[rank], theirs = _FORKS.Pipe()
            self.processes[rank] = _FORKS.Process(target=_serve, args=[theirs])
            with theirs:
                self.processes[rank].start()

    def _answer(self, rank):
        assert self._pipes[rank].poll(_TIMEOUT_SECONDS), f"rank {rank} hangs"
        try:
            return self._pipes[rank].recv()
        except EOFError:
            self.processes[rank].join()
            return ""


def run_command(arguments):
    with logs.installed():
        app(arguments, standalone_mode=False)


def _follow(before="", **options):
    exec(before, {"patch": lambda *arguments: mock.patch(*arguments).start()})
    LLM(**options).follow()


def _serve(pipe):
    while True:
        environment, function, task = pipe.recv()
        os.environ.clear()
        os.environ.update(environment)
        pipe.send("started")
        try:
            function(**task)
            pipe.send("returned")
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}".strip())
        mock.patch.stopall()
