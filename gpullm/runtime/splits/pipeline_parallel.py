"""Pipeline parallelism: each rank runs some of the layers, and sends the residual stream on."""

from collections.abc import Mapping, Sequence

from gpullm.graph import Tensor, ordered
from gpullm.graph.definitions import FUSED_OPS
from gpullm.graph.ops.exchanges import receive, send
from gpullm.runtime.partition import localize
from gpullm.runtime.placement import layers_of
from gpullm.runtime.splits.share import Share, is_write


class PipelineParallel:
    """The `Split` for `split_mode="layer"`. `owners` has the rank of every layer."""

    def __init__(self, rank: int, owners: Mapping[int, int]) -> None:
        self._rank, self._owners = rank, owners

    def share(self, outputs: Sequence[Tensor]) -> Share:
        nodes = ordered(outputs)
        owners = {node: self._owners[layer] for node, layer in layers_of(nodes).items() if layer is not None}
        # What has no layer, such as a slot table, each rank works out for itself.
        homes = {node: owner for node, owner in owners.items() if node.inputs and not node.is_alias}
        for node in list(homes):
            if node.op == "mul" and (node.inputs[0].op, "mul") in FUSED_OPS:
                homes[node.inputs[0]] = homes[node]  # or a block's input would be sent twice, with and without its norm
        wanted = [(output, owners[output] if is_write(output) else 0) for output in outputs]
        copies = localize(nodes, homes, wanted, lambda node: receive(node, homes[node]))

        exchanges: list[Tensor] = []
        for node in (node for node in nodes if node in homes):
            for reader in sorted(copies[node].keys() - {homes[node]}):
                if self._rank == homes[node]:
                    exchanges.append(send(copies[node][self._rank], reader, len(exchanges)))
                elif self._rank == reader:
                    exchanges.append(copies[node][reader])
        writes = [copies[output][rank] for output, rank in wanted if is_write(output) and rank == self._rank]
        return Share(exchanges, writes, [[] if self._rank or is_write(x) else [copies[x][0]] for x in outputs])
