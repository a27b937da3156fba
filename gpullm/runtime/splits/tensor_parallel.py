"""Tensor parallelism: each rank runs some of the heads and some columns of each feed-forward, in every layer.

    residual ─ norm ─┬─ rows of Q, K, V ─ their heads ─ columns of the output ─┬─ all-reduce ─ residual
      (on all ranks) └─ (the other ranks, with other rows) ────────────────────┘

On a rank, a node is there whole, or as a slice, or as a term of a sum over the ranks. A matmul with cut columns gives
a term, and asks for a slice of its input. That request passes back through the graph until it reaches weights. The term
passes forward for as long as ops are linear, so that experts, biases and adapters need no all-reduce of their own.
"""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from gpullm.graph import Tensor, constant, count_uses, ops, ordered
from gpullm.graph.ops.exchanges import all_reduce, receive, send
from gpullm.graph.ops.indexing import stored_rows
from gpullm.runtime.splits.cuts import Cuts
from gpullm.runtime.splits.share import Share, is_write
from gpullm.runtime.splits.slicing import Cut, needs, on_slices, piece_of, slice_of


class TensorParallel:
    """The `Split` for `split_mode="row"`, which shards weights and caches at the given cuts."""

    def __init__(self, rank: int, cuts: Cuts) -> None:
        self.rank, self.cuts = rank, cuts
        # All graphs must read the same leaves, since those are what is uploaded.
        self._pieces: WeakKeyDictionary[Tensor, dict[Cut, Tensor]] = WeakKeyDictionary()
        self._ownership: dict[Cut, tuple[Tensor, Tensor]] = {}

    def share(self, outputs: Sequence[Tensor]) -> Share:
        return _Rewriting(self, outputs).share

    def piece(self, leaf: Tensor, cut: Cut) -> Tensor:
        """Return a cut of a constant or a state, as the same leaf for every graph."""
        if cut not in (pieces := self._pieces.setdefault(leaf, {})):
            pieces[cut] = piece_of(leaf, cut)
        return pieces[cut]

    def look_up(self, matrix: Tensor, tokens: Tensor) -> Tensor:
        """Return the rows of a vocabulary that this rank has, and zeros for the other tokens."""
        if (cut := self.cuts.vocabularies[matrix][self.rank]) not in self._ownership:
            rows = np.arange(matrix.shape[0], dtype=np.int32)[:, None] - cut.start
            is_own = (rows >= 0) & (rows < cut.stop - cut.start)
            self._ownership[cut] = constant(rows * is_own), constant(is_own.astype(np.float32))
        own_rows, factors = (stored_rows(table, tokens) for table in self._ownership[cut])
        return ops.get_rows(self.piece(matrix, cut), ops.reshape(own_rows, -1)) * factors


class _Rewriting:
    """The rewriting of one graph for one rank. Every node gets a whole version, which stays unused if it is cut."""

    def __init__(self, split: TensorParallel, outputs: Sequence[Tensor]) -> None:
        self._split, self._rank, self._cuts = split, split.rank, split.cuts
        self._wholes: dict[Tensor, Tensor] = {}
        self._slices: dict[tuple[Tensor, Cut], Tensor] = {}
        self._terms: dict[Tensor, Tensor] = {}  # until they are summed
        self._exchanges: list[Tensor] = []
        self._uses, nodes = count_uses(outputs), ordered(outputs)
        # An adapter's matmul of the same input is cut like the model's own.
        matmuls = (
            node.inputs for node in nodes if node.definition.is_matmul and node.input("matrix") in self._cuts.columns
        )
        self._cut_inputs = {_rows_of(x): self._cuts.columns[matrix][self._rank] for matrix, x, *_ in matmuls}
        for node in nodes:
            if term := self._term(node):
                self._terms[node] = term
            elif node.op == "mul_mat" and node.input("matrix") in self._cuts.vocabularies:
                self._wholes[node] = self._logits(node)
            else:
                inputs = tuple(map(self._whole, node.inputs))
                self._wholes[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
        writes = [self._slice(x, self._cuts.states[x.owner.name][self._rank]) for x in outputs if is_write(x)]
        self.share = Share(self._exchanges, writes, [[] if is_write(x) else self._output(x) for x in outputs])

    def _whole(self, node: Tensor) -> Tensor:
        if node not in self._wholes:
            self._wholes[node] = all_reduce(self._terms[node], len(self._exchanges))
            self._exchanges.append(self._wholes[node])
        return self._wholes[node]

    def _slice(self, node: Tensor, cut: Cut) -> Tensor:
        if cut.shape(node) == node.shape:
            return self._whole(node)
        if node.definition.is_persistent:
            return self._split.piece(node, cut)
        if (node, cut) not in self._slices:
            if node in self._terms or (wanted := needs(node, cut)) is None:
                self._slices[node, cut] = slice_of(self._whole(node), cut)
            else:
                pairs = zip(node.inputs, wanted, strict=True)
                inputs = [self._slice(source, own) if own else self._whole(source) for source, own in pairs]
                self._slices[node, cut] = on_slices(node, cut, inputs)
        return self._slices[node, cut]

    def _term(self, node: Tensor) -> Tensor | None:
        """Return this rank's term, if the node is a sum over the ranks."""
        if node.definition.is_matmul and (cut := self._cut_inputs.get(_rows_of(node.input("x")))):
            matrix, x, *ids = node.inputs
            inputs = self._slice(matrix, cut), ops.cont(self._slice(x, cut)), *map(self._whole, ids)
            return replace(node, inputs=inputs)
        if node.op == "get_rows" and node.input("matrix") in self._cuts.vocabularies:
            return self._split.look_up(*map(self._whole, node.inputs))
        terms = [at for at, x in enumerate(node.inputs) if x in self._terms and self._uses[x] == 1]
        if not terms or not _is_linear(node, terms):
            return None
        sources = [self._terms[x] if at in terms else self._whole(x) for at, x in enumerate(node.inputs)]
        if node.op == "add" and len(terms) == 1 and self._rank:  # what all ranks have is added only once
            return sources[terms[0]]
        return replace(node, inputs=tuple(sources))

    def _logits(self, matmul: Tensor) -> Tensor:
        """Gather the logits of a sharded vocabulary. Only rank 0 has them, and only it runs what follows."""
        matrix, x = matmul.inputs
        cuts = [cut._replace(axis=-1) for cut in self._cuts.vocabularies[matrix]]
        inputs = self._slice(matrix, cuts[self._rank]._replace(axis=-2)), self._whole(x)
        pieces = self._collect(matmul, replace(matmul, shape=cuts[self._rank].shape(matmul), inputs=inputs), cuts)
        return ops.concat(pieces, -1) if pieces else matmul

    def _output(self, node: Tensor) -> list[Tensor]:
        if node.op == "gather" and (cuts := self._cuts.states.get(node.input("source").name)):
            return self._collect(node, self._slice(node, cuts[self._rank]), cuts)
        whole = self._whole(node)
        return [] if self._rank else [whole]

    def _collect(self, node: Tensor, own: Tensor, cuts: Sequence[Cut]) -> list[Tensor]:
        """Return the distinct slices of a node, on rank 0."""
        senders = [rank for rank, cut in enumerate(cuts) if not rank or cut != cuts[rank - 1]]
        # Rank 0 sends too, or it would compute its own slice only after it has waited for the others'.
        if self._rank in senders:
            self._exchanges.append(send(own, 0, len(self._exchanges)))
        if self._rank:
            return []
        arrivals = [receive(replace(node, shape=cuts[rank].shape(node)), rank) for rank in senders[1:]]
        self._exchanges += arrivals
        return [own, *arrivals]


def _rows_of(x: Tensor) -> tuple[Tensor, int]:
    """Return what identifies a matmul's input rows.

    A stack of adapters reads the same ones in another shape, and a rotated matrix in another basis.
    """
    source = x.inputs[0] if x.op == "reshape" else x
    return _rows_of(source.input("x")) if source.op == "hadamard" else (source, x.width)


def _is_linear(node: Tensor, positions: Sequence[int]) -> bool:
    """Return whether a node is linear in the inputs at these positions, but for an addend."""
    if node.op in ("add", "mul"):
        return all(node.inputs[at].shape == node.shape for at in positions) and (node.op, len(positions)) != ("mul", 2)
    if node.op == "scale":
        return not node.options["bias"]
    if node.definition.is_matmul:
        return positions == [1] and node.input("matrix").width < node.width  # the second of an adapter's two
    return positions == [0] and node.definition.is_linear
