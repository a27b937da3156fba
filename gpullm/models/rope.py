"""A model's rotary positions, from its metadata."""

from dataclasses import dataclass

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.graph import Tensor, constant
from gpullm.graph.ops.rotary import rope_by, rope_frequencies, yarn_magnitude, yarn_ramp
from gpullm.models.weights import Weights
from gpullm.quant import decode


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    magnitude: float = 1.0
    neox: bool = False

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        return rope_by(x, positions, self.frequencies, neox=self.neox, magnitude=self.magnitude)

    def turn(self, rotated: Tensor, distances: Tensor) -> Tensor:
        """Rotate further. The magnitude is in there already."""
        return rope_by(rotated, distances, self.frequencies, neox=self.neox)

    @classmethod
    def read(cls, metadata: Metadata, architecture: str, weights: Weights, head_size: int) -> "Rope":
        stem = f"{architecture}.rope"
        rotated = metadata.integer(f"{stem}.dimension_count", head_size, minimum=2, maximum=head_size)
        base = metadata.positive(f"{stem}.freq_base", 10000)
        scaling = metadata.text(f"{stem}.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise UnsupportedError(f"the rope scaling {scaling!r} is not supported; none, linear and yarn are")
        factor = 1.0
        if scaling != "none":  # zero means unscaled
            factor = metadata.real(f"{stem}.scaling.factor", metadata.real(f"{stem}.scale_linear", 0)) or 1
        spared, magnitude = _yarn(metadata, architecture, rotated, base, factor) if scaling == "yarn" else (0.0, 1.0)
        frequencies = rope_frequencies(rotated, base, 1 / factor, spared)
        if "rope_freqs.weight" in weights:
            frequencies /= decode(weights.get("rope_freqs.weight", rotated // 2).read(), "F32")
        magnitude *= metadata.positive(f"{stem}.scaling.attn_factor", 1)
        return cls(constant(frequencies.astype(np.float32), name="rope frequencies"), magnitude)


def _yarn(metadata: Metadata, architecture: str, rotated: int, base: float, factor: float) -> tuple[np.ndarray, float]:
    """How far each pair is spared the scaling, and the whole of the magnitude."""
    stem = f"{architecture}.rope.scaling"
    if base <= 1 or factor < 1:
        raise ModelError(f"YaRN needs {architecture}.rope.freq_base above 1, and {stem}.factor of at least 1")
    context = metadata.integer(f"{stem}.original_context_length", metadata.integer(f"{architecture}.context_length"))
    turns = metadata.positive(f"{stem}.yarn_beta_fast", 32), metadata.positive(f"{stem}.yarn_beta_slow", 1)
    # Of the two mscale values, GGUF keeps only the divisor's. A magnitude that is given outright replaces both.
    implied = yarn_magnitude(factor) / yarn_magnitude(factor, max(0, metadata.real(f"{stem}.yarn_log_multiplier", 0)))
    ramp = yarn_ramp(rotated, base, context, *turns, rounds=metadata.flag(f"{stem}.yarn_truncate", True))
    return ramp * metadata.real(f"{stem}.yarn_ext_factor", 1), metadata.positive(f"{stem}.yarn_attn_factor", implied)
