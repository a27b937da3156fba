"""The two ways in which tensors get from one rank's device to another's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed import AllreduceOptions

from gpullm.backends import Buffer
from gpullm.backends.buffers import DeviceMemory
from gpullm.ranks.links import MAILBOX_BYTES, Link, Mailbox, Outbox

_SEND_TAG, _SUM_TAG = range(2)


class HostWire:
    """Over gloo. A GPU's tensors pass through the host."""

    def __init__(self, link: Link, memory: DeviceMemory) -> None:
        self._link, self._memory, self._rank = link, memory, link.rank()
        self._mailboxes = {peer: Mailbox(link, peer, _SUM_TAG) for peer in range(link.size()) if peer != self._rank}
        self._outbox = Outbox(link.size())

    def next_run(self) -> None:
        self._outbox.next_round()

    def send(self, source: Buffer, peer: int) -> None:
        self._outbox.send(self._link, torch.from_numpy(self._copy_of(source)), peer, _SEND_TAG)

    def receive(self, target: Buffer, peer: int) -> None:
        with self._memory.writing(target) as host:
            self._link.recv([torch.from_numpy(host)], peer, _SEND_TAG).wait()

    def all_reduce(self, source: Buffer, target: Buffer) -> None:
        own = self._copy_of(source).view(np.float32)
        with self._memory.writing(target) as host:
            if own.nbytes <= MAILBOX_BYTES:
                self._sum_in_one_trip(own, host.view(np.float32))
            else:
                self._link.allreduce([torch.from_numpy(own)]).wait()
                host[:] = own.view(np.uint8)

    def _sum_in_one_trip(self, own: np.ndarray, total: np.ndarray) -> None:
        """gloo's ring takes two trips for each further rank. All add in one order, and so get the same bits."""
        data = [torch.from_numpy(own)]
        sendings = [self._link.send(data, peer, _SUM_TAG) for peer in self._mailboxes]
        terms = [mailbox.wait()[: own.nbytes].view(np.float32) for mailbox in self._mailboxes.values()]
        terms.insert(self._rank, own)
        total[:] = terms[0]
        with np.errstate(all="ignore"):
            for term in terms[1:]:
                total += term
        for mailbox, sending in zip(self._mailboxes.values(), sendings, strict=True):
            mailbox.clear()
            sending.wait()

    def _copy_of(self, source: Buffer) -> np.ndarray:
        with self._memory.reading(source) as host:
            return host.copy()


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
        self._queue(lambda: self._outbox.send(link, source.clone(), peer, _SEND_TAG))

    def receive(self, target: Buffer, peer: int) -> None:
        link = self._upward if peer < self._rank else self._downward
        self._queue(lambda: link.recv([target], peer, _SEND_TAG).wait())

    def all_reduce(self, source: Buffer, target: Buffer) -> None:
        self._queue(partial(self._all_reduce, source, target))

    def _all_reduce(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        if (work := self._upward.allreduce([target.view(torch.float32)], self._on_own_stream)) is not None:
            work.wait()
