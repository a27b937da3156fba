"""The interface that pipeline and tensor parallelism share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpullm.graph import Tensor


class Share(NamedTuple):
    """One rank's part of a graph."""

    exchanges: list[Tensor]  # in the order that all ranks keep
    writes: list[Tensor]  # those of the outputs that only change this rank's cache
    outputs: list[list[Tensor]]  # for each of the graph's, the pieces that are here, which join along the second axis

    @property
    def results(self) -> list[Tensor]:
        """The outputs of its Program."""
        return [*(piece for pieces in self.outputs for piece in pieces), *self.writes]


class Split(Protocol):
    """A way to divide graphs among ranks."""

    def share(self, outputs: Sequence[Tensor]) -> Share:
        """Return this rank's part of a graph. Every rank gives it the same graph."""


def is_write(output: Tensor) -> bool:
    """Return whether an output only writes to a cache."""
    return output.owner.op == "state"
