"""What the runtime asks of a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from gpullm.backends.buffers import Buffer, BufferType
from gpullm.errors import DeviceError
from gpullm.graph import Tensor
from gpullm.progress import Progress


class WrongKernelError(DeviceError):
    """A device failed its self-check while a model was loading."""

    def __init__(self, message: str, device: str = "") -> None:
        super().__init__(message)
        self.device = device


class Operand(NamedTuple):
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
    name: str
    buffer_type: BufferType  # for activations, state and small constants
    matrix_buffer_type: BufferType  # for the input that an op's definition calls `repacked`

    @property
    def failure(self) -> str | None:
        """The fatal error after which the device does nothing more, if it has had one."""

    def supports(self, node: Tensor) -> bool:
        """Whether this node can run here. The runtime also asks about the fused nodes that it would like to make."""

    def lower(self, node: Tensor) -> Tensor:
        """An equivalent in which every node is one kernel, so that the allocator sees all memory between kernels."""

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        """Compile what the calls need, and give a function that runs them in order."""

    def loading(self, progress: Progress) -> AbstractContextManager[None]:
        """Return a context in which `bind` may compile in the background. What it binds may run only afterwards."""

    def close(self) -> None:
        """Give back threads and cached device memory."""


class Wire(Protocol):
    """From one device to those of the other ranks. Each call takes effect in the order of that device's work."""

    def next_run(self) -> None:
        """Before a Program's exchanges, so that what was sent some runs ago can be let go."""

    def send(self, source: Buffer, peer: int) -> None:
        """It does not wait for the peer, and the source may be overwritten at once. To this rank, it does nothing."""

    def receive(self, target: Buffer, peer: int) -> None: ...

    def bind_all_reduce(self, source: Buffer, target: Buffer) -> Callable[[], None]:
        """The call that sums these float32 values over the ranks. The two may be the same memory."""
