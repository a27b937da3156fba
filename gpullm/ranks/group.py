"""The ranks of one model, from when they meet until one of them ends."""

import copy
import socket
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from typing import Any

from gpullm.backends import Backend, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.errors import DeviceError
from gpullm.ranks.launch import Launch
from gpullm.ranks.links import Links
from gpullm.ranks.meeting import meet
from gpullm.ranks.messages import Messages
from gpullm.ranks.reasons import describe_error
from gpullm.ranks.watch import Watch
from gpullm.ranks.wires import DeviceWire, HostWire

_SECONDS_TO_HEAR_WHY = 2  # a broken link may be noticed before the watch has its verdict


class Group:
    def __init__(self, launch: Launch, split_mode: str) -> None:
        self.launch, self.rank, self.size, self.split_mode = launch, launch.rank, launch.size, split_mode
        try:
            with ExitStack() as on_failure:
                self._links = links = Links(meet(launch, split_mode), launch)
                on_failure.callback(links.close)
                self.messages = Messages(links.gloo("messages"))
                peers = [0] if self.rank else range(1, self.size)
                self._watch = Watch({peer: links.pair(peer or self.rank) for peer in peers}, launch.timeout)
                on_failure.pop_all()
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"the ranks could not connect: {str(error).strip().splitlines()[0]}") from error
        self.verdict = self._watch.verdict
        self.verdict.add_done_callback(lambda _: links.break_all())

    def require_whole(self) -> None:
        if self.verdict.done():
            raise copy.copy(self.verdict.result()) or DeviceError("rank 0 has closed the model") from None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around work that the others take part in. If it fails they are out of step, so that ends them all."""
        self.require_whole()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                wait([self.verdict], _SECONDS_TO_HEAR_WHY)
                self.require_whole()
            self._watch.end(describe_error(error, self.rank))
            raise
        # A GPU whose collective was aborted goes on with wrong values.
        if self.verdict.done() and self.verdict.result():
            self.require_whole()

    @contextmanager
    def one_first_on_each_machine(self) -> Iterator[None]:
        """Around a download or a conversion, which the others then find done. Every rank calls it."""
        if self.launch.local_rank:
            self.messages.share(None)
        yield
        if not self.launch.local_rank:
            self.messages.share(None)

    def sharers(self, backend: Backend) -> int:
        """How many ranks use this device's memory. Every rank calls it."""
        device: Any = backend.buffer_type.memory
        place = [socket.gethostname(), device.identity if is_gpu(backend) else "host"]
        return self.messages.share(place).count(place)

    def open_wire(self, backend: Backend, *, is_shared: bool) -> HostWire | DeviceWire:
        """Every rank calls it. NCCL is only for ranks that each have a GPU to themselves."""
        if not all(self.messages.share(is_gpu(backend) and not is_shared)):
            return HostWire(self._links.gloo("tensors"), backend.buffer_type.memory)
        gpu: Any = backend
        # A simulated GPU's memory is the host's, so gloo can stand in for NCCL.
        link = self._links.gloo if simulated_gpus() else self._links.nccl
        gpu.wire = DeviceWire(link("upward"), link("downward"), gpu.device.queue)
        return gpu.wire

    def leave(self) -> None:
        """From any thread. It ends the others too, and for them that is an error unless this is rank 0."""
        self._watch.end([DeviceError.__name__, f"rank {self.rank} has closed the model"] if self.rank else None)

    def close(self) -> None:
        self.leave()
        self._watch.join()
        self._links.close()
