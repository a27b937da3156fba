"""A graph whose nodes have homes, as a graph for each home. A home is a device, or a rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from gpullm.graph import Tensor

Site = TypeVar("Site")


def localize(
    nodes: Sequence[Tensor],
    homes: Mapping[Tensor, Site],
    wanted: Iterable[tuple[Tensor, Site]],
    arrival: Callable[[Tensor], Tensor],
) -> dict[Tensor, dict[Site, Tensor]]:
    """What stands for each node at each site that needs it. Inputs come before their readers in `nodes`.

    Away from its home, a node is the leaf that `arrival` makes for it. One without a home is made again at each site.
    """
    sites: dict[Tensor, dict[Site, None]] = defaultdict(dict)
    for node, site in wanted:
        sites[node][site] = None
    for node in reversed(nodes):
        for source in node.inputs:
            sites[source] |= {homes[node]: None} if node in homes else sites[node]

    copies: dict[Tensor, dict[Site, Tensor]] = {}

    def rebuilt(node: Tensor, site: Site) -> Tensor:
        inputs = tuple(copies[source][site] for source in node.inputs)
        return node if inputs == node.inputs else replace(node, inputs=inputs)

    for node in nodes:
        if node in homes:
            copies[node] = {site: arrival(node) for site in sites[node] if site != homes[node]}
            copies[node][homes[node]] = rebuilt(node, homes[node])
        else:
            copies[node] = {site: rebuilt(node, site) for site in sites[node]}
    return copies
