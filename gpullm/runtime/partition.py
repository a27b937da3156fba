"""From one graph to a graph for each back end, and the order in which their parts run.

Where a value crosses devices, one graph ends in a `send` and the other has a `receive` as a leaf.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpullm.backends import Backend
from gpullm.graph import Tensor, ordered
from gpullm.runtime.fusion import fuse, lower
from gpullm.runtime.placement import Placement


class Send(NamedTuple):
    node: Tensor
    destination: tuple[Backend, Tensor] | None  # the receiver and its leaf; None is the caller, who gets an output


class Segment(NamedTuple):
    """Kernels that one back end runs without the host, and what is then taken from it."""

    backend: Backend
    nodes: list[Tensor]
    sends: list[Send]


def partition(outputs: Sequence[Tensor], placement: Placement) -> list[Segment]:
    """A node runs only when something that is about to be sent needs it, which keeps segments few."""
    sends = _cut(fuse(outputs, placement.may_fuse), placement)
    lowered: dict[Tensor, Tensor] = {}
    waiting: dict[Backend, list[Tensor]] = {}
    for backend in dict.fromkeys(sender for sender, _ in sends):
        ends = [send.node for sender, send in sends if sender is backend]
        lowered.update(zip(ends, lower(ends, backend), strict=True))
        waiting[backend] = ordered([lowered[end] for end in ends])

    segments: list[Segment] = []
    for backend, send in sends:
        if not segments or segments[-1].backend is not backend:
            segments.append(Segment(backend, [], []))
        segments[-1].sends.append(send._replace(node=lowered[send.node]))
    for backend, nodes, leaving in segments:
        needed = {send.node for send in leaving}
        for node in reversed(waiting[backend]):
            if node in needed:
                needed.update(node.inputs, [node.length] if node.length else [])
        nodes += (node for node in waiting[backend] if node in needed and node.op != "send")
        waiting[backend] = [node for node in waiting[backend] if node not in needed]
    return segments


def _cut(outputs: Sequence[Tensor], placement: Placement) -> list[tuple[Backend, Send]]:
    """All sends with their senders, each after those that it depends on."""
    nodes = ordered(outputs)
    sites = placement.sites(nodes)
    # Leaves and aliases are not sent, but made again on each device that reads them.
    readers: dict[Tensor, dict[Backend, None]] = defaultdict(dict)
    for output in outputs:
        readers[output][sites[output]] = None
    for node in reversed(nodes):
        for source in node.inputs:
            readers[source] |= readers[node] if node.is_alias else {sites[node]: None}

    copies: dict[tuple[Tensor, Backend], Tensor] = {}
    sends: list[tuple[Backend, Send]] = []

    def rebuilt(node: Tensor, backend: Backend) -> Tensor:
        inputs = tuple(copies[source, backend] for source in node.inputs)
        return node if inputs == node.inputs else replace(node, inputs=inputs)

    def send(node: Tensor, destination: tuple[Backend, Tensor] | None) -> None:
        # The number keeps two sends of one node apart.
        end = Tensor("send", node.dtype, node.shape, (copies[node, sites[node]],), {"number": len(sends)}, node.length)
        sends.append((sites[node], Send(end, destination)))

    for node in nodes:
        if node.is_alias or not node.inputs:
            copies |= {(node, reader): rebuilt(node, reader) for reader in readers[node]}
            continue
        copies[node, sites[node]] = rebuilt(node, sites[node])
        for reader in readers[node]:
            if reader is not sites[node]:
                copies[node, reader] = Tensor("receive", node.dtype, node.shape, length=node.length)
                send(node, (reader, copies[node, reader]))
    for output in outputs:
        send(output, None)
    return sends
