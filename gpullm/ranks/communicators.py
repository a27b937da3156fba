"""The two communicators, which carry tensors from one rank's device to another's."""

from collections.abc import Callable
from contextvars import Context
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.distributed import AllreduceOptions

from gpullm.backends import Buffer
from gpullm.backends.buffers import DeviceMemory
from gpullm.ranks.process_groups import MAILBOX_BYTES, NO_TIMEOUT, Mailbox, Outbox, ProcessGroup, timeout_of

_SEND_TAG, _SUM_TAG = range(2)


class GlooCommunicator:
    """The `Communicator` over gloo. A GPU's tensors pass through the host."""

    def __init__(self, process_group: ProcessGroup, memory: DeviceMemory) -> None:
        self._process_group, self._memory, self._rank = process_group, memory, process_group.rank()
        peers = (peer for peer in range(process_group.size()) if peer != self._rank)
        self._mailboxes = {peer: Mailbox(process_group, peer, _SUM_TAG, np.float32) for peer in peers}
        self._outbox = Outbox(process_group.size())
        # NumPy keeps its warnings' settings in the context, which is far cheaper to enter than `errstate`.
        quiet: Any = Context()
        quiet.run(np.seterr, all="ignore")
        self._add = partial(quiet.run, np.add)

    def next_run(self) -> None:
        self._outbox.next_round()

    def send(self, source: Buffer, peer: int) -> None:
        if peer != self._rank:
            self._outbox.send(self._process_group, torch.from_numpy(self._copy_of(source)), peer, _SEND_TAG)

    def receive(self, target: Buffer, peer: int) -> None:
        with self._memory.writing(target) as host:
            self._process_group.recv([torch.from_numpy(host)], peer, _SEND_TAG).wait(NO_TIMEOUT)

    def bind_all_reduce(self, source: Buffer, target: Buffer) -> Callable[[], None]:
        """Return the call that sums these values, with all that it needs prepared ahead.

        Weights pass through the CPU's caches between two sums, and each line of Python then costs tenfold.
        """
        if isinstance(source, np.ndarray) and source.ctypes.data == target.ctypes.data:
            return self._bind_sum(source)
        return partial(self._sum_a_copy, source, target)

    def _bind_sum(self, data: np.ndarray) -> Callable[[], None]:
        own = data.view(np.float32)
        tensors = [torch.from_numpy(own)]
        if own.nbytes > MAILBOX_BYTES:
            return lambda: self._process_group.allreduce(tensors).wait()
        send, mailboxes, rank, add = self._process_group.send, self._mailboxes, self._rank, self._add

        def sum_in_one_trip() -> None:
            """gloo's ring takes two trips for each further rank. All add in one order, and so get the same bits."""
            sendings = [send(tensors, peer, _SUM_TAG) for peer in mailboxes]
            terms = [mailbox.take()[: len(own)] for mailbox in mailboxes.values()]
            for sending in sendings:
                sending.wait(NO_TIMEOUT)
            terms.insert(rank, own)
            own[:] = reduce(add, terms)

        return sum_in_one_trip

    def _sum_a_copy(self, source: Buffer, target: Buffer) -> None:
        self._bind_sum(total := self._copy_of(source))()
        with self._memory.writing(target) as host:
            host[:] = total

    def _copy_of(self, source: Buffer) -> np.ndarray:
        with self._memory.reading(source) as host:
            return host.copy()


class NcclCommunicator:
    """The `Communicator` over NCCL, from GPU to GPU.

    Its work is queued on the device, and the host waits for none of it. It has a process group for each direction,
    since one runs its work in order. With only one, two ranks that both send and then receive would be stuck.
    """

    def __init__(
        self, upward: ProcessGroup, downward: ProcessGroup, queue: Callable[[Callable[[], None]], None]
    ) -> None:
        self._upward, self._downward, self._queue, self._rank = upward, downward, queue, upward.rank()
        self._outbox = Outbox(upward.size())
        self._on_own_stream: Any = AllreduceOptions()
        self._on_own_stream.asyncOp = False

    def next_run(self) -> None:
        self._queue(self._outbox.next_round)

    def send(self, source: Buffer, peer: int) -> None:
        process_group = self._upward if peer > self._rank else self._downward
        if peer != self._rank:
            self._queue(lambda: self._outbox.send(process_group, source.clone(), peer, _SEND_TAG))

    def receive(self, target: Buffer, peer: int) -> None:
        process_group = self._upward if peer < self._rank else self._downward
        self._queue(lambda: process_group.recv([target], peer, _SEND_TAG).wait(timeout_of(process_group)))

    def bind_all_reduce(self, source: Buffer, target: Buffer) -> Callable[[], None]:
        return partial(self._queue, partial(self._all_reduce, source, target))

    def _all_reduce(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        if (work := self._upward.allreduce([target.view(torch.float32)], self._on_own_stream)) is not None:
            work.wait()
