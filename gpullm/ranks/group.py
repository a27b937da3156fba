"""The ranks of one model, from their rendezvous until one of them ends."""

import copy
import socket
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from typing import Any

from gpullm.backends import Backend, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.errors import DeviceError
from gpullm.ranks.communicators import GlooCommunicator, NcclCommunicator
from gpullm.ranks.heartbeat import Heartbeat
from gpullm.ranks.launch import RankInfo
from gpullm.ranks.messages import Messages
from gpullm.ranks.process_groups import ProcessGroups
from gpullm.ranks.reasons import describe_error
from gpullm.ranks.rendezvous import join_rendezvous

_SECONDS_TO_HEAR_WHY = 2  # a broken process group may be noticed before the heartbeat has its verdict


class Group:
    """This rank's connections to the other ranks of one model. Its `verdict` is set when any of them ends."""

    def __init__(self, launch: RankInfo, split_mode: str) -> None:
        self.launch, self.rank, self.size, self.split_mode = launch, launch.rank, launch.size, split_mode
        try:
            with ExitStack() as on_failure:
                self._process_groups = process_groups = ProcessGroups(join_rendezvous(launch, split_mode), launch)
                on_failure.callback(process_groups.close)
                self.messages = Messages(process_groups.gloo("messages"))
                peers = [0] if self.rank else range(1, self.size)
                self._heartbeat = Heartbeat(
                    {peer: process_groups.pair(peer or self.rank) for peer in peers}, launch.timeout
                )
                on_failure.pop_all()
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"the ranks could not connect: {str(error).strip().splitlines()[0]}") from error
        self.verdict = self._heartbeat.verdict
        self.verdict.add_done_callback(lambda _: process_groups.break_all())

    def require_alive(self) -> None:
        """Raise the reason why the group has ended, if it has."""
        if self.verdict.done():
            raise copy.copy(self.verdict.result()) or DeviceError("rank 0 has closed the model") from None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Guard work that the other ranks take part in. If it fails they are out of step, so that ends them all."""
        self.require_alive()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                wait([self.verdict], _SECONDS_TO_HEAR_WHY)
                self.require_alive()
            self._heartbeat.end(describe_error(error, self.rank))
            raise
        # A GPU whose collective was aborted goes on with wrong values.
        if self.verdict.done() and self.verdict.result():
            self.require_alive()

    @contextmanager
    def one_first_on_each_machine(self) -> Iterator[None]:
        """Let each machine's first rank run this block before its others.

        They then find a download or a conversion done. Every rank calls it.
        """
        if self.launch.local_rank:
            self.messages.share(None)
        yield
        if not self.launch.local_rank:
            self.messages.share(None)

    def sharers(self, backend: Backend) -> int:
        """Return how many ranks use this device's memory. Every rank calls it."""
        device: Any = backend.buffer_type.memory
        place = [socket.gethostname(), device.identity if is_gpu(backend) else "host"]
        return self.messages.share(place).count(place)

    def open_communicator(self, backend: Backend, *, is_shared: bool) -> GlooCommunicator | NcclCommunicator:
        """Return the communicator for this back end's tensors.

        Every rank calls it. NCCL is only for ranks that each have a GPU to themselves.
        """
        if not all(self.messages.share(is_gpu(backend) and not is_shared)):
            return GlooCommunicator(self._process_groups.gloo("tensors"), backend.buffer_type.memory)
        gpu: Any = backend
        # A simulated GPU's memory is the host's, so gloo can stand in for NCCL.
        connect = self._process_groups.gloo if simulated_gpus() else self._process_groups.nccl
        gpu.communicator = NcclCommunicator(connect("upward"), connect("downward"), gpu.device.queue)
        return gpu.communicator

    def leave(self) -> None:
        """End the group, from any thread. For the other ranks that is an error, unless this is rank 0."""
        self._heartbeat.end([DeviceError.__name__, f"rank {self.rank} has closed the model"] if self.rank else None)

    def close(self) -> None:
        """Leave the group, wait for the heartbeat to stop, and abort the process groups."""
        self.leave()
        self._heartbeat.join()
        self._process_groups.close()
