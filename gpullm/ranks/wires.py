"""The two ways in which tensors get from one rank's device to another's."""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch.distributed import AllreduceOptions

from gpullm.backends import Buffer
from gpullm.backends.buffers import DeviceMemory
from gpullm.ranks.links import FOR_EVER, MAILBOX_BYTES, Link, Mailbox, Outbox, patience_of

_SEND_TAG, _SUM_TAG = range(2)


class HostWire:
    """Over gloo. A GPU's tensors pass through the host."""

    def __init__(self, link: Link, memory: DeviceMemory) -> None:
        self._link, self._memory, self._rank = link, memory, link.rank()
        self._mailboxes = {peer: Mailbox(link, peer, _SUM_TAG) for peer in range(link.size()) if peer != self._rank}
        self._outbox = Outbox(link.size())
        # Weights pass through the caches between two sums, and each line of Python then costs tenfold.
        term = np.empty(MAILBOX_BYTES, np.uint8)
        self._term_of = cache(lambda size: (term[:size], [torch.from_numpy(term[:size])]))

    def next_run(self) -> None:
        self._outbox.next_round()

    def send(self, source: Buffer, peer: int) -> None:
        if peer != self._rank:
            self._outbox.send(self._link, self._copy_of(source), peer, _SEND_TAG)

    def receive(self, target: Buffer, peer: int) -> None:
        with self._memory.writing(target) as host:
            self._link.recv([torch.from_numpy(host)], peer, _SEND_TAG).wait(FOR_EVER)

    def all_reduce(self, source: Buffer, target: Buffer) -> None:
        if len(source) <= MAILBOX_BYTES:
            return self._sum_in_one_trip(source, target)
        total = self._copy_of(source)
        self._link.allreduce([total.view(torch.float32)]).wait()
        with self._memory.writing(target) as host:
            host[:] = total.numpy()

    @np.errstate(all="ignore")
    def _sum_in_one_trip(self, source: Buffer, target: Buffer) -> None:
        """gloo's ring takes two trips for each further rank. All add in one order, and so get the same bits."""
        own, tensors = self._term_of(len(source))
        with self._memory.reading(source) as host:
            own[:] = host
        sendings = [self._link.send(tensors, peer, _SUM_TAG) for peer in self._mailboxes]
        terms = [mailbox.take()[: len(own)].view(np.float32) for mailbox in self._mailboxes.values()]
        terms.insert(self._rank, own.view(np.float32))
        with self._memory.writing(target) as host:
            host.view(np.float32)[:] = reduce(np.add, terms)
        for sending in sendings:
            sending.wait(FOR_EVER)

    def _copy_of(self, source: Buffer) -> torch.Tensor:
        with self._memory.reading(source) as host:
            return torch.from_numpy(host.copy())


class DeviceWire:
    """Over NCCL, from GPU to GPU. Its work is queued on the device, and the host waits for none of it."""

    def __init__(self, upward: Link, downward: Link, queue: Callable[[Callable[[], None]], None]) -> None:
        """A link runs its work in order. With only one, two ranks that both send and then receive would be stuck."""
        self._upward, self._downward, self._queue, self._rank = upward, downward, queue, upward.rank()
        self._outbox = Outbox(upward.size())
        self._on_own_stream: Any = AllreduceOptions()
        self._on_own_stream.asyncOp = False

    def next_run(self) -> None:
        self._queue(self._outbox.next_round)

    def send(self, source: Buffer, peer: int) -> None:
        link = self._upward if peer > self._rank else self._downward
        if peer != self._rank:
            self._queue(lambda: self._outbox.send(link, source.clone(), peer, _SEND_TAG))

    def receive(self, target: Buffer, peer: int) -> None:
        link = self._upward if peer < self._rank else self._downward
        self._queue(lambda: link.recv([target], peer, _SEND_TAG).wait(patience_of(link)))

    def all_reduce(self, source: Buffer, target: Buffer) -> None:
        self._queue(partial(self._all_reduce, source, target))

    def _all_reduce(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        if (work := self._upward.allreduce([target.view(torch.float32)], self._on_own_stream)) is not None:
            work.wait()
