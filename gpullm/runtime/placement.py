"""The choice of a back end for each node. There are three rules:

1. Each layer has a back end, for its weights and its cache. Its experts may be on the CPU instead, or shared
   between the two by an `ExpertCache`. A matrix may have been given a back end of its own.
2. A node runs where its weight or cache lives. Any other is in the layer of its latest input.
3. What that back end lacks runs on the CPU, with a warning.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from gpullm.backends import Backend, Communicator
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor
from gpullm.graph.ops.assembly import pieces
from gpullm.progress import Progress
from gpullm.runtime.expert_cache import ExpertCache
from gpullm.runtime.persistent_buffers import MappedMatrix, PersistentBuffers

logger = logging.getLogger(__name__)


class Placement:
    """The assignment of a model's layers to back ends, and the persistent buffers that all its Programs share.

    `main` takes whatever has no layer, or one that `layers` does not name. Exchanges with other ranks start there.
    """

    def __init__(
        self,
        main: Backend,
        *,
        cpu: Backend | None = None,
        layers: Mapping[int, Backend] | None = None,
        cpu_experts: Collection[int] = (),
        overrides: Mapping[Tensor, Backend] | None = None,
        expert_caches: Sequence[ExpertCache] = (),
        locks_weights: bool = False,
        mapped: Mapping[Tensor, MappedMatrix] | None = None,
        communicator: Communicator | None = None,
    ) -> None:
        self.communicator, self.expert_caches = communicator, expert_caches
        self._main, self._cpu, self._layers = main, cpu or main, layers or {}
        self._overrides = overrides or {}
        self._backends = dict.fromkeys([main, *self._layers.values(), *self._overrides.values()])
        self._cpu_experts = set(cpu_experts).difference(*(cache.layers for cache in expert_caches))
        self.persistent_buffers = PersistentBuffers(locks_weights, mapped or {})
        self._warned: set[str] = set()

    @contextmanager
    def loading(self, progress: Progress) -> Iterator[None]:
        """Overlap compiling and uploading for the Programs made in this block. None may run until it has ended."""
        with ExitStack() as stack:
            for backend in self._backends:
                stack.enter_context(backend.loading(progress))
            with self.persistent_buffers.uploading(progress):
                yield

    def open_expert_caches(self, progress: Progress) -> None:
        """Give the expert caches their memory, unless they have it."""
        for cache in self.expert_caches:
            cache.open(self.persistent_buffers, self._cpu, progress)

    def close(self) -> None:
        for cache in self.expert_caches:
            cache.close()
        self.persistent_buffers.close()

    def may_fuse(self, node: Tensor) -> bool:
        """Return whether every back end that might get this fused node supports it."""
        return all(backend.supports(node) for backend in self._backends)

    def sites(self, nodes: Sequence[Tensor]) -> dict[Tensor, Backend]:
        """Return the back end of each node, given in the order of `ordered`. Refuse one that has nowhere to run."""
        away: dict[Tensor, Backend] = {}  # the nodes that do not follow their layer
        sites: dict[Tensor, Backend] = {}
        for node, layer in layers_of(nodes).items():
            is_cache_miss = node.length and "pairs_per_token" in node.length.options
            if (matrix := node.definition.repacked) and node.input(matrix) in self._overrides:
                sites[node] = away[node] = self._able(node, self._overrides[node.input(matrix)])
            elif is_cache_miss or (layer in self._cpu_experts and _multiplies_experts(node)):
                sites[node] = away[node] = self._cpu
            elif node.inputs and node.inputs[0] in away and len({away.get(x) for x in node.inputs}) == 1:
                # What lies between two such matmuls stays with them, and saves two transfers.
                sites[node] = away[node] = self._able(node, away[node.inputs[0]])
            else:
                sites[node] = self._able(node, self._main if layer is None else self._layers.get(layer, self._main))
        return sites

    def _able(self, node: Tensor, wanted: Backend) -> Backend:
        if not node.is_computed or node.is_exchange or _supports(wanted, node):
            return wanted
        lack = f"{wanted.name} cannot run {node.op} to {node.dtype} on {', '.join(map(repr, node.inputs))}"
        if caches := [x.owner for x in node.inputs if x.owner.op == "state" and x.owner.layer is not None]:
            # A cache is too large to transfer at each step.
            raise UnsupportedError(f"{wanted.name} cannot run {node.op} on heads of {caches[0].width}; use the CPU")
        if not _supports(self._cpu, node):
            raise UnsupportedError(lack)
        if (kind := f"{wanted.name} {node.op} {node.dtype}") not in self._warned:
            self._warned.add(kind)
            logger.warning("%s, so the CPU does", lack)
        return self._cpu


def layers_of(nodes: Sequence[Tensor]) -> dict[Tensor, int | None]:
    """Return each node's layer by the second rule, given the nodes in the order of `ordered`.

    One that no weight or cache has a part in has no layer.
    """
    place = {node: index for index, node in enumerate(nodes)}
    layers: dict[Tensor, int | None] = {}
    for node in nodes:
        own = [leaf.layer for leaf in (node, *(x.owner for x in node.inputs)) if leaf.layer is not None]
        latest = max((x for x in node.inputs if layers[x] is not None), key=place.__getitem__, default=None)
        layers[node] = own[0] if own else layers[latest] if latest else None
    return layers


def _multiplies_experts(node: Tensor) -> bool:
    """Return whether a node is a matmul by a model's experts. A stack of LoRAs runs as the same op."""
    return node.definition.is_expert_matmul and not node.input("matrix").options.get("stacks_dense_adapters")


def _supports(backend: Backend, node: Tensor) -> bool:
    return all(map(backend.supports, pieces(node) if node.op == "paste" else [node]))
