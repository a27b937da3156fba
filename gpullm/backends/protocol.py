"""The interfaces that the runtime needs from a device and from the other ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from gpullm.backends.buffers import Buffer, BufferType
from gpullm.errors import DeviceError
from gpullm.graph import Tensor
from gpullm.progress import Progress


class WrongKernelError(DeviceError):
    """The error for a device that failed its self-check while a model was loading."""

    def __init__(self, message: str, device: str = "") -> None:
        super().__init__(message)
        self.device = device


class Operand(NamedTuple):
    """A tensor that is bound to device memory."""

    tensor: Tensor
    memory: Buffer  # for a view, all of its owner's
    length: Buffer  # one int32 on the device: how many of the tensor's leading entries are in use
    is_tiled: bool = False  # whether it is a repacked matrix


class Call(NamedTuple):
    """One node of a lowered graph, with its memory settled."""

    output: Operand
    inputs: tuple[Operand, ...]

    def input(self, name: str) -> Operand:
        """Return the operand that the op's definition gives this name."""
        return self.inputs[self.output.tensor.input_names.index(name)]


class Backend(Protocol):
    """A device as the runtime sees it, which lowers nodes to its kernels and binds those to memory."""

    name: str
    buffer_type: BufferType  # for activations, state and small constants
    matrix_buffer_type: BufferType  # for the input that an op's definition calls `repacked`

    @property
    def failure(self) -> str | None:
        """The fatal error after which the device does nothing more, if it has had one."""

    @property
    def is_cold(self) -> bool:
        """Whether this is the CPU, with no kernel cached yet and with several cores to compile them on."""

    def supports(self, node: Tensor) -> bool:
        """Return whether this node can run here.

        The runtime also asks about the fused nodes that it would like to make.
        """

    def lower(self, node: Tensor) -> Tensor:
        """Return an equivalent graph with one kernel to a node, so that the allocator sees all memory between them."""

    def fuse(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a lowered graph after the fusions that only this back end has. Equal nodes have been merged."""

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        """Compile what the calls need, and return a function that runs them in order."""

    def loading(self, progress: Progress) -> AbstractContextManager[None]:
        """Return a context in which `bind` may compile in the background. What it binds may run only afterwards."""

    def close(self) -> None:
        """Give back threads and cached device memory."""


class Upload(Protocol):
    """Copies that run beside a GPU's other work."""

    @property
    def is_done(self) -> Callable[[], bool]: ...

    @property
    def join(self) -> Callable[[], None]:
        """The function that makes all work queued after it wait for them."""


class ExpertMoves(NamedTuple):
    """The memory of a kernel that puts a matrix's experts in place. The first three are stacks of experts."""

    target: Buffer
    arrived: Buffer  # in the host's layout
    cached: Buffer
    numbers: Buffer  # int32: a count, then for each move a place, and an index of `arrived` or the complement of a slot


class GpuBackend(Backend, Protocol):
    """A back end with memory of its own, to which experts can be uploaded while it computes."""

    def allocate_pinned(self, size: int) -> tuple[Buffer, np.ndarray]:
        """Return host memory that kernels can read in place: as they see it, and as the host does."""

    def pin(self, memory: np.ndarray) -> bool:
        """Pin a host allocation until `end_uploads`, and return whether the system allowed that."""

    def upload_beside(self, copies: Sequence[tuple[Buffer, int, np.ndarray]]) -> Upload:
        """Start to copy host bytes to offsets in buffers, after the work and the uploads that are queued so far."""

    def end_uploads(self) -> None:
        """Wait for the uploads and the kernels that may read host memory, and let go of it."""

    def expert_mover(self, matrix: Tensor, host: BufferType, moves: ExpertMoves) -> Callable[[], None]:
        """Return the function that queues the moves. Experts arrive in the layout of `host`, and are repacked."""


class Communicator(Protocol):
    """The channel from one device to those of the other ranks.

    Each call takes effect in the order of that device's work.
    """

    def next_run(self) -> None:
        """Mark the start of a Program's exchanges, so that what was sent some runs ago can be released."""

    def send(self, source: Buffer, peer: int) -> None:
        """Send bytes to a peer without waiting.

        The source may be overwritten at once. A send to this rank does nothing.
        """

    def receive(self, target: Buffer, peer: int) -> None:
        """Fill `target` with the next bytes that the peer sends."""

    def bind_all_reduce(self, source: Buffer, target: Buffer) -> Callable[[], None]:
        """Return the call that sums these float32 values over the ranks. The two may be the same memory."""
