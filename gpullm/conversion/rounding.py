"""The rounding of one tensor's rows to a type, with or without what calibration has found."""

import math

import numpy as np

from gpullm.backends.cpu.encoding import HostEncoder
from gpullm.errors import ModelError
from gpullm.quant.feedback import CALIBRATED_ENCODINGS, Band, Importance, Moments, plan_bands

_VALUES_AT_A_TIME = 1 << 20


class Rounder:
    """Encodes runs of a tensor's rows. Each matrix of a stack is planned when its rows come, so they go in order."""

    def __init__(
        self, encoder: HostEncoder, name: str, shape: tuple[int, ...], dtype: str, importance: Importance | None
    ) -> None:
        self._encoder, self._name, self._shape, self._dtype = encoder, name, shape, dtype
        self._importance = importance if dtype in CALIBRATED_ENCODINGS else None
        self._planned: dict[int, list[Band]] = {}

    def runs(self) -> list[tuple[int, int]]:
        """Return the starts and stops of the runs of rows to encode at a time."""
        # A task of calibrated rounding takes 16 whole rows, so it needs more values to keep many threads busy.
        values = _VALUES_AT_A_TIME * (16 if self._importance else 1)
        rows, count = math.prod(self._shape[:-1]), max(1, values // self._shape[-1])
        return [(start, min(start + count, rows)) for start in range(0, rows, count)]

    def encode(self, values: np.ndarray, start: int) -> np.ndarray:
        """Return the bytes of these rows, the first of which is row `start` of the tensor."""
        if not self._importance:
            return self._encoder.encode(values, self._dtype)
        if not np.isfinite(values).all():
            raise ModelError(f"the tensor {self._name!r} has a weight that is NaN or infinite")
        height = self._shape[-2]
        parts = np.split(values, range(height - start % height, len(values), height))
        numbered = enumerate(parts, start // height)
        return np.concatenate([self._encoder.encode_calibrated(x, self._dtype, self._bands(at)) for at, x in numbered])

    def _bands(self, matrix: int) -> list[Band]:
        assert self._importance
        if matrix not in self._planned:
            known = self._importance(self._name)
            moments = known[matrix] if known else [Moments(np.ones(self._shape[-1], np.float32))]
            self._planned = {matrix: plan_bands(moments, self._dtype)}
        return self._planned[matrix]
