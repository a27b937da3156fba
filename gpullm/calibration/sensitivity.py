"""How much each tensor's rounding costs the model, measured by rounding that tensor alone."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gpullm.backends.cpu.encoding import HostEncoder
from gpullm.calibration.subject import MAX_TEXTS, Subject
from gpullm.conversion.rounding import Rounder
from gpullm.engine.tasks import log_softmax
from gpullm.graph import Tensor, constant, ordered, rewrite
from gpullm.quant import block_values, storage_bytes
from gpullm.quant.feedback import Importance

PROBE_TYPE = "Q4_0"
PROBE_TOKENS = 64  # of each text, whose second half is scored


class Probes:
    """Runs a few short texts with one tensor rounded, and compares the outputs with those of the unrounded model."""

    def __init__(
        self, subject: Subject, texts: Sequence[list[int]], encoder: HostEncoder, importance: Importance | None
    ) -> None:
        self._subject, self._texts, self._encoder, self._importance = subject, texts, encoder, importance
        self._graph = subject.graph(MAX_TEXTS * PROBE_TOKENS // 2)
        self._output = self._graph.forward.logits or self._graph.forward.final
        self._leaves: defaultdict[str, list[Tensor]] = defaultdict(list)
        for node in ordered([self._output]):
            # A table that is read on demand is too large to round twice.
            if node.op == "constant" and not node.options and not node.width % block_values(PROBE_TYPE):
                self._leaves[subject.stored_name(node)].append(node)
        self._truth = self._run(self._output)

    def divergence(self, name: str, shape: tuple[int, ...]) -> float | None:
        """Return the mean KL divergence with this tensor in `PROBE_TYPE`, or None if that changes nothing.

        A model without logits gives the relative squared error of its final states instead.
        """
        if not (rounded := {leaf: self._rounded(leaf, name, shape) for leaf in self._leaves[name]}):
            return None
        (output,) = rewrite(
            [self._output], lambda node, _: node.with_inputs(tuple(rounded.get(x, x) for x in node.inputs))
        )
        if np.array_equal(actual := self._run(output), self._truth):
            return None
        if self._graph.forward.logits:
            return max(0, float(np.vdot(np.exp(self._truth), self._truth - actual)) / len(actual))
        return float(np.square(actual - self._truth).sum() / np.square(self._truth).sum())

    def _run(self, output: Tensor) -> np.ndarray:
        subject, scored = self._subject, PROBE_TOKENS // 2 if self._graph.forward.logits else 1
        (values,) = subject.run(self._graph, subject.program([output]), self._texts, scored)
        return log_softmax(values) if self._graph.forward.logits else values.astype(np.float64)

    def _rounded(self, leaf: Tensor, name: str, stored: tuple[int, ...]) -> Tensor:
        assert leaf.reader
        has_stored_rows = (leaf.shape[:-2], leaf.width) == (stored[:-2], stored[-1])
        rounder = Rounder(self._encoder, name, leaf.shape, PROBE_TYPE, self._importance if has_stored_rows else None)
        row_bytes = storage_bytes(leaf.dtype, [leaf.width])
        data = np.empty((leaf.rows, storage_bytes(PROBE_TYPE, [leaf.width])), np.uint8)
        for start, stop in rounder.runs():
            with leaf.reader(start * row_bytes, stop * row_bytes) as rows:
                data[start:stop] = rounder.encode(self._encoder.decode(rows.reshape(-1, row_bytes), leaf.dtype), start)
        return constant(data.reshape(*leaf.shape[:-1], -1), PROBE_TYPE, name=leaf.name, layer=leaf.layer)
