"""Process groups of our own, so that a program's default one stays the program's."""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import distributed

from gpullm.ranks.launch import RankInfo

ProcessGroup = Any
"""A `ProcessGroupGloo` or a `ProcessGroupNCCL`."""

MAILBOX_BYTES = 64 << 10

NO_TIMEOUT = timedelta(days=3650)
"""A rank may be idle or slow, and it is the heartbeat that finds one lost. Each wait for gloo's `send` or `recv` must
be given this, or it takes the timeout that the process group connected with."""

_UNUSED_TAG = 99
_SECONDS_TO_BREAK = 5


class ProcessGroups:
    """The factory of one model's gloo and NCCL process groups, which can abort them all.

    Every rank makes the same ones, in the same order.
    """

    def __init__(self, store: distributed.Store, launch: RankInfo) -> None:
        self._store, self._launch = store, launch
        self._is_broken = threading.Event()
        self._breakers: list[threading.Thread] = []
        with ThreadPoolExecutor(1) as helper:
            self._network = helper.submit(_open_network, launch).result()

    def pair(self, follower: int) -> ProcessGroup:
        """Return a process group of rank 0 and one follower, which is its rank 1. `break_all` leaves it alone."""
        return self._gloo(f"pair {follower}", min(self._launch.rank, 1), 2)

    def gloo(self, name: str) -> ProcessGroup:
        """Return a new gloo process group of all ranks, whose collectives never time out."""
        process_group = self._gloo(name, self._launch.rank, self._launch.size)
        process_group.set_timeout(NO_TIMEOUT)  # which holds only for collectives
        self._start_breaker(partial(_break_gloo, process_group))
        return process_group

    def nccl(self, name: str) -> ProcessGroup:
        """Return a new NCCL process group of all ranks, which never times out."""
        kind: Any = distributed.ProcessGroupNCCL
        options = kind.Options()
        options._timeout = NO_TIMEOUT
        process_group = kind(distributed.PrefixStore(name, self._store), self._launch.rank, self._launch.size, options)
        self._start_breaker(process_group.abort)
        return process_group

    def break_all(self) -> None:
        """Abort the process groups, from any thread.

        A wait on one, now or later, gets a `RuntimeError`, unless its transfer has begun.
        """
        self._is_broken.set()

    def close(self) -> None:
        """Abort the process groups, and wait only briefly for that.

        NCCL's abort returns only once the graphs that captured its work are gone, and a traceback may hold one.
        """
        self.break_all()
        for thread in self._breakers:
            thread.join(_SECONDS_TO_BREAK)

    def _start_breaker(self, abort: Callable[[], object]) -> None:
        """Start the thread that will abort a process group.

        Each has its own, since one abort may wait for work that only another can end.
        """

        def break_later() -> None:
            self._is_broken.wait()
            abort()

        self._breakers.append(thread := threading.Thread(target=break_later, name="gpullm-breaker", daemon=True))
        thread.start()

    def _gloo(self, name: str, rank: int, size: int) -> ProcessGroup:
        kind: Any = distributed.ProcessGroupGloo
        options = kind._Options()
        options._devices, options._threads = [self._network], 1
        options._timeout = timedelta(seconds=self._launch.timeout)
        return kind(distributed.PrefixStore(name, self._store), rank, size, options)


class Mailbox:
    """A receive that is always posted. gloo sends only once it has heard of one, so this saves a trip."""

    def __init__(self, process_group: ProcessGroup, peer: int, tag: int, dtype: type[np.generic] = np.uint8) -> None:
        boxes = [np.empty(MAILBOX_BYTES, np.uint8).view(dtype) for _ in range(2)]
        posts = [(box, partial(process_group.recv, [torch.from_numpy(box)], peer, tag)) for box in boxes]
        self._receives = ((box, post()) for box, post in cycle(posts))
        self._next = next(self._receives)

    def take(self) -> np.ndarray:
        """Wait for the next message, and return an array that starts with it. That is valid until the next call."""
        (box, receiving), self._next = self._next, next(self._receives)  # now, while there is nothing else to do
        receiving.wait(NO_TIMEOUT)
        return box


class Outbox:
    """Sends that nobody waits for. Each must be kept until it is done, and only a wait can tell that."""

    def __init__(self, max_in_flight: int) -> None:
        self._rounds: deque[list[Callable[[], object]]] = deque([] for _ in range(max_in_flight + 1))

    def send(self, process_group: ProcessGroup, data: torch.Tensor, peer: int, tag: int) -> None:
        """Start a send, and keep it until its round is retired."""
        self._rounds[-1].append(partial(process_group.send([data], peer, tag).wait, timeout_of(process_group)))

    def next_round(self) -> None:
        """Start a round of sends, and retire the oldest. That is done by now, or needs nothing more of this rank."""
        for wait in self._rounds.popleft():
            wait()
        self._rounds.append([])


def timeout_of(process_group: ProcessGroup) -> timedelta:
    """Return the timeout for a wait on a gloo or an NCCL process group.

    With any but zero, NCCL's wait would hold up the host, and not just the stream.
    """
    return NO_TIMEOUT if isinstance(process_group, distributed.ProcessGroupGloo) else timedelta(0)


def _open_network(launch: RankInfo) -> Any:
    # gloo's thread inherits this policy. Otherwise it takes the core from a sender, and then spins on that one's lock.
    # The idle one rules that out, but would starve it beside other busy processes.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE if launch.is_pinned else os.SCHED_BATCH, os.sched_param(0))
    open_device: Any = distributed.ProcessGroupGloo.create_device
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return open_device(interface=interface.partition(",")[0])
    return open_device(hostname="127.0.0.1" if launch.local_size == launch.size else _own_address())


def _own_address() -> str:
    """Return this host's address that leads to the store.

    gloo would take that of the host's name, which is often a loopback address.
    """
    store = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    family, kind, _, _, address = socket.getaddrinfo(*store, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which only looks up the route
        return str(probe.getsockname()[0])


def _break_gloo(process_group: ProcessGroup) -> None:
    """Abort a gloo process group. gloo has no call for that, but closes its connections when a wait times out."""
    for peer in set(range(process_group.size())) - {process_group.rank()}:
        with suppress(RuntimeError):
            process_group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
