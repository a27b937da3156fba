"""The ops by which the ranks of one model communicate. Placement adds them, and they are not public.

Each rank makes its exchanges in one order that all agree on, so none can wait for another in a circle. Their `number`
in that order keeps two that are otherwise equal from being merged.
"""

from gpullm.graph.ops.views import node
from gpullm.graph.tensor import Tensor


def send(x: Tensor, peer: int, number: int) -> Tensor:
    """Return a node that sends `x` to another rank. It has no value, and is there for its effect."""
    return node("send", x.dtype, x.shape, x, like=x, peer=peer, number=number)


def receive(like: Tensor, peer: int) -> Tensor:
    """Return a leaf for what the peer sends."""
    return Tensor("receive", like.dtype, like.shape, options={"peer": peer}, length=like.length)


def all_reduce(x: Tensor, number: int) -> Tensor:
    """Return the sum of every rank's `x`, which has the same bits on all of them."""
    return node("all_reduce", "F32", x.shape, x, like=x, number=number)
