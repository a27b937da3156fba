"""The heartbeat that finds a lost rank, whatever the others are doing meanwhile.

Rank 0 and each follower send one another heartbeats on a process group of their own, and in the end one last word. Rank
0 passes on what it hears, so that all give the same reason.
"""

import json
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from datetime import timedelta

import torch

from gpullm.errors import DeviceError
from gpullm.ranks.process_groups import ProcessGroup
from gpullm.ranks.reasons import rebuild_error

_BEATS_IN_TIMEOUT = 6
_WORD_BYTES = 16 << 10
_MAX_REASON_LENGTH = 1000  # characters, which fit in a word however JSON spells them


class Heartbeat:
    """The threads that exchange heartbeats with each peer, and set the `verdict` once a rank ends or is lost.

    `process_groups` are by the rank at their other end.
    """

    def __init__(self, process_groups: Mapping[int, ProcessGroup], timeout: int) -> None:
        self.verdict: Future[Exception | None] = Future()  # None if rank 0 closed the model
        self._timeout = timeout
        self._last_words: list[list[str] | None] = []  # only the first counts
        self._threads = [
            threading.Thread(target=target, args=(peer, process_group), name=f"gpullm-heartbeat-{peer}", daemon=True)
            for peer, process_group in process_groups.items()
            for target in (self._speak, self._listen)
        ]
        for thread in self._threads:
            thread.start()

    def end(self, reason: list[str] | None) -> None:
        """Set the verdict and tell the peers, from any thread. The reason is as `describe_error` gives it."""
        self._last_words.append(reason and [reason[0], reason[1][:_MAX_REASON_LENGTH]])
        first = self._last_words[0]
        with suppress(InvalidStateError):
            self.verdict.set_result(rebuild_error(first) if first else None)

    def join(self) -> None:
        """Wait for the threads to stop after `end`. It takes as long as the timeout if a rank is silent."""
        for thread in self._threads:
            thread.join()

    def _speak(self, peer: int, process_group: ProcessGroup) -> None:
        def say(word: object) -> None:
            data = torch.frombuffer(bytearray(json.dumps(word).encode()), dtype=torch.uint8)
            process_group.send([data], 1 - process_group.rank(), 0).wait()

        with suppress(RuntimeError):  # the listener says why
            while not wait([self.verdict], self._timeout / _BEATS_IN_TIMEOUT).done:
                say("alive")
            say(self._last_words[0])

    def _listen(self, peer: int, process_group: ProcessGroup) -> None:
        word = "alive"
        try:
            while word == "alive":
                data, since = torch.zeros(_WORD_BYTES, dtype=torch.uint8), time.monotonic()
                process_group.recv([data], 1 - process_group.rank(), 0).wait(timedelta(seconds=self._timeout))
                word = json.loads(data.numpy().tobytes().rstrip(b"\0"))
        except RuntimeError:
            is_silent = time.monotonic() - since >= self._timeout
            how = f"has been silent for {self._timeout} s" if is_silent else "has died, or its connection is lost"
            self.end([DeviceError.__name__, f"rank {peer} {how}"])
        else:
            self.end(None if word is None else list(word))
