"""The partition of a graph into one for each back end, and the order in which their segments run.

In a transfer between devices, one graph ends in a `send` and the other has a `receive` as a leaf. The exchanges with
other ranks are in the graph already, and keep the order that they are given in. So do the host calls of offloaded
experts, which are exchanges with the host.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpullm.backends import Backend
from gpullm.graph import Tensor, ordered
from gpullm.runtime.expert_offload import offload_experts
from gpullm.runtime.fusion import fuse, lower
from gpullm.runtime.placement import Placement

Site = TypeVar("Site")


class Send(NamedTuple):
    """A value that leaves a segment.

    Without a destination, it is an exchange with other ranks or the host, or else an output for the caller.
    """

    node: Tensor
    destination: tuple[Backend, Tensor] | None = None  # the receiver and its leaf


class Segment(NamedTuple):
    """Kernels that one back end runs without the host, and what the host then moves."""

    backend: Backend
    nodes: list[Tensor]
    sends: list[Send]


def partition(outputs: Sequence[Tensor], placement: Placement, exchanges: Sequence[Tensor] = ()) -> list[Segment]:
    """Return the segments that compute the outputs, in order.

    A node runs only when something that is about to be sent needs it, which keeps segments few.
    """
    outputs, host_calls = offload_experts(outputs, placement.expert_caches)
    exchanges = [*exchanges, *host_calls]  # ranks offload nothing, so one of the two is empty
    roots = fuse([*exchanges, *outputs], placement.may_fuse)
    segments: list[Segment] = []
    for backend, send in _sends(roots[len(exchanges) :], roots[: len(exchanges)], placement):
        if not segments or segments[-1].backend is not backend or segments[-1].sends[-1].node.is_exchange:
            segments.append(Segment(backend, [], []))
        segments[-1].sends.append(send)
    for backend in dict.fromkeys(segment.backend for segment in segments):
        _fill([segment for segment in segments if segment.backend is backend], backend)

    joined: list[Segment] = []
    for backend, nodes, sends in segments:
        is_unbroken = joined and joined[-1].backend is backend and not joined[-1].sends
        joined.append(Segment(backend, joined.pop().nodes + nodes if is_unbroken else nodes, sends))
    return joined


def _sends(outputs: Sequence[Tensor], exchanges: Sequence[Tensor], placement: Placement) -> list[tuple[Backend, Send]]:
    """Return all sends with their senders, each after those that it depends on."""
    nodes = ordered([*exchanges, *outputs])
    sites = placement.sites(nodes)
    # Leaves and aliases are not sent, but made again on each device that reads them.
    homes = {node: sites[node] for node in nodes if node.is_exchange or (node.inputs and not node.is_alias)}
    copies = localize(nodes, homes, ((output, sites[output]) for output in outputs), _arrival)
    sends: list[tuple[Backend, Send]] = []

    def send(node: Tensor, destination: tuple[Backend, Tensor] | None) -> None:
        # The number keeps two sends of one node apart.
        end = Tensor("send", node.dtype, node.shape, (copies[node][sites[node]],), {"number": len(sends)}, node.length)
        sends.append((sites[node], Send(end, destination)))

    turns = dict.fromkeys(outputs, len(exchanges)) | {exchange: turn for turn, exchange in enumerate(exchanges)}
    for node in sorted(homes, key=_earliest_turns(nodes, turns).__getitem__):
        if node.is_exchange:
            sends.append((homes[node], Send(copies[node][homes[node]])))
        for reader, copy in copies[node].items():
            if reader is not homes[node]:
                send(node, (reader, copy))
    for output in outputs:
        send(output, None)
    return sends


def _arrival(node: Tensor) -> Tensor:
    return Tensor("receive", node.dtype, node.shape, length=node.length)


def _fill(segments: Sequence[Segment], backend: Backend) -> None:
    """Lower what the segments of one back end send, and give each the nodes that it is the first to need."""
    lowered = iter(lower([send.node for segment in segments for send in segment.sends], backend))
    turns: dict[Tensor, int] = {}
    for turn, (_, _, sends) in enumerate(segments):
        sends[:] = (send._replace(node=next(lowered)) for send in sends)
        turns |= {send.node: turn for send in sends}
        # An all-reduce that the back end can queue is one more of its kernels.
        if sends[-1].node.op == "all_reduce" and backend.supports(sends[-1].node):
            sends.pop()
    by_the_host = {send.node for segment in segments for send in segment.sends}
    nodes = ordered(list(turns))
    earliest = _earliest_turns(nodes, turns)
    for node in nodes:
        if node not in by_the_host:
            segments[earliest[node]].nodes.append(node)


def _earliest_turns(nodes: Sequence[Tensor], roots: Mapping[Tensor, int]) -> dict[Tensor, int]:
    """Return for each node the lowest turn of a root that needs it."""
    turns = dict(roots)
    for node in reversed(nodes):
        for need in (*node.inputs, node.length) if node.length else node.inputs:
            turns[need] = min(turns[node], turns.get(need, turns[node]))
    return turns


def localize(
    nodes: Sequence[Tensor],
    homes: Mapping[Tensor, Site],
    wanted: Iterable[tuple[Tensor, Site]],
    arrival: Callable[[Tensor], Tensor],
) -> dict[Tensor, dict[Site, Tensor]]:
    """Return what stands for each node at each site that needs it, where a site is a device or a rank.

    Inputs come before their readers in `nodes`. Away from its home, a node is the leaf that `arrival` makes for it. One
    without a home is made again at each site.
    """
    sites: dict[Tensor, dict[Site, None]] = defaultdict(dict)
    for node, site in wanted:
        sites[node][site] = None
    for node in reversed(nodes):
        for source in node.inputs:
            sites[source] |= {homes[node]: None} if node in homes else sites[node]

    copies: dict[Tensor, dict[Site, Tensor]] = {}

    def rebuilt(node: Tensor, site: Site) -> Tensor:
        return node.with_inputs(tuple(copies[source][site] for source in node.inputs))

    for node in nodes:
        if node in homes:
            copies[node] = {site: arrival(node) for site in sites[node] if site != homes[node]}
            copies[node][homes[node]] = rebuilt(node, homes[node])
        else:
            copies[node] = {site: rebuilt(node, site) for site in sites[node]}
    return copies
