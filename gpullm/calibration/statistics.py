"""The Hessians of a model's matmul inputs over a text, gathered in as many passes as a bound on memory needs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpullm.calibration.subject import MAX_STEP_TOKENS, Subject
from gpullm.files.imatrix import Sums
from gpullm.graph import Tensor, ops, ordered
from gpullm.progress import Progress, track
from gpullm.quant.feedback import Moments

MAX_HESSIAN_BYTES = 4 << 30
MAX_ACTIVATION_BYTES = 1 << 30  # of one step, which the device keeps until its end

_BAND, _EXPERT_BAND = 2048, 256  # an expert sees too few tokens to tell more correlations from chance


class _Tap(NamedTuple):
    """The input of a matmul."""

    x: Tensor
    ids: Tensor | None  # of the experts that each token meets


class _Input(NamedTuple):
    """All the inputs of a tensor. Tensors that have the same ones, as Q, K and V do, share their Hessians."""

    taps: tuple[_Tap, ...]
    matrices: int
    columns: int

    @property
    def bands(self) -> list[slice]:
        """Runs of whole blocks of 256 columns, of about equal length."""
        blocks = -(-self.columns // 256)
        count = -(-self.columns // (_BAND if self.matrices == 1 else _EXPERT_BAND))
        edges = [min(blocks * at // count * 256, self.columns) for at in range(count + 1)]
        return list(map(slice, edges, edges[1:]))

    @property
    def hessian_bytes(self) -> int:
        return 4 * self.matrices * sum((band.stop - band.start) ** 2 for band in self.bands)


class _Hessians:
    """The running sums for one `_Input`."""

    def __init__(self, source: _Input) -> None:
        self._bands = source.bands
        self._products = [np.zeros((source.matrices, *[x.stop - x.start] * 2), np.float32) for x in self._bands]
        self.sums = Sums(np.zeros((source.matrices, source.columns)), np.zeros(source.matrices))

    def add(self, x: np.ndarray, ids: np.ndarray | None) -> None:
        """Add a step's inputs. A stack's are `[tokens, 1 or used, columns]`, or without `ids` one for each matrix."""
        if x.ndim == 2:
            self._add_rows(0, x)
            return
        ids = np.broadcast_to(np.arange(x.shape[1]), x.shape[:2]) if ids is None else ids
        pairs = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
        for matrix in np.unique(ids):
            self._add_rows(matrix, pairs[ids == matrix])

    def moments(self) -> list[list[Moments]]:
        return [[Moments(band[at], count) for band in self._products] for at, count in enumerate(self.sums.counts)]

    def _add_rows(self, matrix: int, rows: np.ndarray) -> None:
        self.sums.squares[matrix] += np.einsum("ij,ij->j", rows, rows)
        self.sums.counts[matrix] += len(rows)
        for band, products in zip(self._bands, self._products, strict=True):
            products[matrix] += rows[:, band].T @ rows[:, band]


class Statistics:
    """An `Importance` that runs the text when it is asked. Ask in the order of `shapes`, or passes are repeated."""

    def __init__(
        self, subject: Subject, chunks: Sequence[list[int]], shapes: Mapping[str, tuple[int, ...]], progress: Progress
    ) -> None:
        self._subject, self._chunks, self._progress = subject, chunks, progress
        self._graph = subject.graph(MAX_STEP_TOKENS if subject.model.is_causal else 1)
        forward = self._graph.forward
        self._inputs = _inputs_of(forward.logits or forward.final, shapes, subject)
        self._passes = _passes(self._inputs)
        self._held: dict[str, list[list[Moments]]] = {}
        self._sums: dict[str, Sums] = {}
        self.names = self._inputs.keys()

    def __call__(self, name: str) -> list[list[Moments]] | None:
        if name in self._inputs and name not in self._held:
            self._gather(next(at for at, names in enumerate(self._passes) if name in names))
        return self._held.get(name)

    def sums(self) -> dict[str, Sums]:
        """Return what an importance matrix holds."""
        for name in self._inputs:
            if name not in self._sums:
                self(name)
        return self._sums

    def _gather(self, number: int) -> None:
        self._held.clear()
        names = self._passes[number]
        hessians = {source: _Hessians(source) for source in dict.fromkeys(self._inputs[name] for name in names)}
        nodes = _nodes_of(hessians)
        program = self._subject.program([ops.cont(node) for node in nodes])
        stage = "Calibrating" + f", pass {number + 1} of {len(self._passes)}" * (len(self._passes) > 1)

        def add(tokens: list[int]) -> None:  # a function, so that a step's activations are freed before the next one's
            arrays = self._subject.run(self._graph, program, [tokens], self._graph.key.outputs)
            values = dict(zip(nodes, arrays, strict=True))
            for source, running in hessians.items():
                for x, ids in source.taps:
                    running.add(values[x], values[ids] if ids else None)

        for tokens in track(self._chunks, stage, self._progress):
            add(tokens)
        self._held = {name: hessians[self._inputs[name]].moments() for name in names}
        self._sums |= {name: hessians[self._inputs[name]].sums for name in names}


def _inputs_of(output: Tensor, shapes: Mapping[str, tuple[int, ...]], subject: Subject) -> dict[str, _Input]:
    """Return the inputs of each tensor that a matmul reads with its rows as the file has them."""
    taps: defaultdict[str, dict[_Tap, None]] = defaultdict(dict)
    for node in ordered([output]):
        if node.op in ("mul_mat", "mul_mat_id", "mul_mat_heads"):
            matrix, x, *ids = node.inputs
            name = subject.stored_name(matrix)
            if name in shapes and _stack_of(shapes[name]) == _stack_of(matrix.shape):
                taps[name][_Tap(x, ids[0] if ids else None)] = None
    return {name: _Input(tuple(taps[name]), *_stack_of(shape)) for name, shape in shapes.items() if name in taps}


def _stack_of(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-2]), shape[-1]


def _passes(inputs: Mapping[str, _Input]) -> list[list[str]]:
    """Divide the tensors into runs whose Hessians and activations each fit their bound."""
    passes: list[list[str]] = []
    sources: set[_Input] = set()
    nodes: set[Tensor] = set()
    hessian_bytes = activation_bytes = 0
    for name, source in inputs.items():
        own = set(_nodes_of([source]))
        hessian_bytes += source.hessian_bytes * (source not in sources)
        activation_bytes += sum(node.nbytes for node in own - nodes)
        if not passes or hessian_bytes > MAX_HESSIAN_BYTES or activation_bytes > MAX_ACTIVATION_BYTES:
            passes.append([])
            sources, nodes = set(), set()
            hessian_bytes, activation_bytes = source.hessian_bytes, sum(node.nbytes for node in own)
        sources.add(source)
        nodes |= own
        passes[-1].append(name)
    return passes


def _nodes_of(sources: Iterable[_Input]) -> list[Tensor]:
    return list(dict.fromkeys(node for source in sources for tap in source.taps for node in tap if node))
