"""All that it takes to build a Program's graph, given the model and its cache. So each rank can build its own."""

from typing import NamedTuple

from gpullm.engine.graphs import Bucket, build, readout_of
from gpullm.graph import Tensor
from gpullm.memory import Cache, CacheMoves, CacheRows
from gpullm.models import Model

MOVES_AT_ONCE = 64


class Moves(NamedTuple):
    in_annex: bool
    is_long: bool = False

    def graph(self, cache: Cache) -> CacheMoves:
        tensors = (cache.annex if self.in_annex else cache.tokens).tensors.values()
        return CacheMoves(cache, tensors, MOVES_AT_ONCE, is_long=self.is_long)


class StateRows(NamedTuple):
    """The fields of `CacheRows`, with the tensor by its name."""

    name: str
    capacity: int
    written_type: str | None = None

    def graph(self, cache: Cache) -> CacheRows:
        return CacheRows((cache.tokens.tensors | cache.annex.tensors)[self.name], self.capacity, self.written_type)


Blueprint = Bucket | Moves | StateRows


def outputs_of(blueprint: Blueprint, model: Model, cache: Cache) -> list[Tensor]:
    if isinstance(blueprint, Bucket):
        return readout_of(*build(model, cache, blueprint), blueprint).outputs
    return blueprint.graph(cache).outputs
