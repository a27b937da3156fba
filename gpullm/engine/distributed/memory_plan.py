"""The memory plan of several ranks: which part of a model each holds, and sizes that all of them have room for."""

from dataclasses import asdict, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from gpullm.backends import Devices
from gpullm.config import EngineConfig
from gpullm.engine.footprint import Footprint
from gpullm.engine.memory_plan import Arrangement, DevicePlan, Plan, Planner, balanced
from gpullm.errors import UnsupportedError
from gpullm.graph import ordered
from gpullm.models import EMBEDDING, Model
from gpullm.runtime.splits import PipelineParallel, Split, TensorParallel, choose_cuts, spread

if TYPE_CHECKING:
    from gpullm.ranks.group import Group


class RankPlanner(Planner):
    """Plans for one rank's device, in step with the others. In a pipeline, rank 0 has the embedding and the output."""

    split: Split  # once the plan is made

    def __init__(
        self, group: "Group", model: Model, config: EngineConfig, footprint: Footprint, devices: Devices, sharers: int
    ) -> None:
        """Make one rank's planner. `sharers` is the number of ranks that have their memory in its device."""
        super().__init__(config, footprint, devices)
        self._group, self._vocabulary, self._backend = group, model.vocabulary, devices.chosen[0]
        self._free[self._backend] = self._backend.buffer_type.memory.free_bytes() // sharers
        self._draft_states = group.messages.share(self._draft_states)[0]  # rank 0 has the drafter

    def plan(self) -> Plan:
        own = super().plan()
        shares = self._group.messages.share(asdict(replace(own.placement[0], rank=self._group.rank)))
        fields: list[dict[str, Any]] = [
            {key: tuple(x) if isinstance(x, list) else x for key, x in share.items()} for share in shares
        ]
        return own._replace(placement=tuple(DevicePlan(**one) for one in fields))

    def arrange(self, tokens: int) -> Arrangement:
        rank, layers = self._group.rank, range(EMBEDDING, self._blocks + 1)
        if self._group.split_mode == "row":
            shares = self._config.tensor_split or [1] * self._group.size
            nodes = ordered(self._footprint.outputs)
            self.split = TensorParallel(
                rank, choose_cuts(nodes, shares, blocks=self._blocks, vocabulary=self._vocabulary)
            )
            own = list(layers)
        else:
            ends = self._ends(tokens)
            owners = {layer: sum(end <= layer for end in ends) for layer in range(self._blocks)}
            owners |= {EMBEDDING: 0, self._blocks: 0}
            self.split, own = PipelineParallel(rank, owners), [layer for layer in layers if owners[layer] == rank]
        share = self.split.share(self._footprint.outputs)
        self._footprint.count([*share.exchanges, *share.results])
        tables = dict.fromkeys(self._footprint.on_demand, self._devices.cpu)
        return Arrangement(dict.fromkeys(own, self._backend), range(0), overrides=tables)

    def agreed(self, count: int) -> int:
        return int(min(self._group.messages.share(count)))

    def explain(self, arrangement: Arrangement, tokens: int) -> None:
        if not self._group.rank:
            self.explain_config(tokens)

    def _ends(self, tokens: int) -> list[int]:
        """Return where each rank's pipeline stage ends."""
        footprint, blocks, size = self._footprint, self._blocks, self._group.size
        if shares := self._config.tensor_split:
            ends = [round(blocks * end / sum(shares)) for end in accumulate(shares)]
            if idle := [str(rank) for rank in range(1, size) if ends[rank] == ends[rank - 1]]:
                raise ValueError(f"tensor_split leaves rank {', '.join(idle)} none of the {blocks} layers")
            return ends
        if blocks < size - 1:
            raise UnsupportedError(f"this model has {blocks} layers, which is too few for {size} ranks")
        is_first = not self._group.rank
        taken = footprint.working(self._backend, self._batch_tokens, has_output=is_first, has_experts=True)
        taken += is_first * (footprint.weights[EMBEDDING] + footprint.weights[blocks])
        rooms = self._group.messages.share(self._room(self._backend) - taken)
        costs = [
            footprint.weights[at] + footprint.experts[at] + self._layer_cache_bytes(at, tokens) for at in range(blocks)
        ]
        for leaf, table_bytes in footprint.on_demand.items():
            costs[leaf.layer or 0] -= table_bytes
        ends = balanced(costs, rooms)
        # A rank without a block would be idle, unless it is rank 0.
        ends = spread(ends, blocks) if blocks >= size else list(range(size))
        return list(self._group.messages.share(ends)[0])  # sizes differ from one kind of device to another
