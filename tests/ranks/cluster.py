"""The test's own process as rank 0, with real processes as the others. They are kept, since each imports torch."""

import itertools
import json
import os
import select
import subprocess
import sys
from pathlib import Path

from torch.distributed import TCPStore

from gpullm import LLM

_PATIENCE = 120


class Cluster:
    def __init__(self):
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun keeps one
        self._attempts = itertools.count()
        self.processes, self._busy = {}, []

    def start(self, rank):
        if rank not in self.processes or self.processes[rank].poll() is not None:
            command, pipe = [sys.executable, "-m", "tests.ranks.cluster"], subprocess.PIPE
            self.processes[rank] = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=Path(__file__).parents[2])

    def load(self, monkeypatch, size, model, *, last=None, **options):
        """Rank 0's model. `last` has what differs on the last rank: options, the model, or `before`, a statement."""
        launch = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "RANK": 0, "LOCAL_RANK": 0}
        launch |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        for name, value in (launch | {"TORCHELASTIC_RESTART_COUNT": next(self._attempts)}).items():
            monkeypatch.setenv(name, str(value))
        self._busy = list(range(1, size))
        for rank in self._busy:
            self.start(rank)
            task = {"model": model, **options, **((last or {}) if rank == size - 1 else {})}
            task["environment"] = {**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.processes[rank].stdin.write(json.dumps(task, default=str).encode() + b"\n")
            self.processes[rank].stdin.flush()
        for rank in self._busy:
            assert self._line(rank) == "loading"
        return LLM(model, **options)

    def endings(self):
        """What became of each follower's `follow`: "returned", an error, or "" if the process is gone."""
        busy, self._busy = self._busy, []
        return [self._line(rank) for rank in busy]

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.communicate()

    def _line(self, rank):
        output, line = self.processes[rank].stdout, b""
        while not line.endswith(b"\n"):
            assert select.select([output], [], [], _PATIENCE)[0], f"rank {rank} hangs"
            if not (byte := os.read(output.fileno(), 1)):
                self.processes[rank].wait()
                break
            line += byte
        return line.decode().strip()


def _follow():
    from unittest import mock

    for line in sys.stdin:
        task = json.loads(line)
        os.environ.clear()
        os.environ.update(task.pop("environment"))
        print("loading", flush=True)
        try:
            exec(task.pop("before", ""), {"patch": lambda *arguments: mock.patch(*arguments).start()})
            LLM(**task).follow()
            print("returned", flush=True)
        except Exception as error:
            print(f"{type(error).__name__}: {error}".replace("\n", " "), flush=True)
        mock.patch.stopall()


if __name__ == "__main__":
    _follow()
