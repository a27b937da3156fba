"""Rotary position embeddings (RoPE) and their scalings, read from a model's metadata."""

from dataclasses import dataclass

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.graph import Tensor, constant
from gpullm.graph.ops.rotary import rope_by, rope_frequencies, yarn_magnitude, yarn_ramp
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.settings import Settings
from gpullm.models.weights import Weights

FACTORS, LONG_FACTORS = "rope_freqs.weight", "rope_factors_long.weight"
MROPE_SECTIONS = "rope.dimension_sections"


@dataclass(frozen=True)
class Rope:
    """Rotates queries and keys by their positions. The two sets of frequencies differ only with LongRoPE."""

    frequencies: Tensor
    long_frequencies: Tensor
    magnitude: float = 1.0
    neox: bool = False
    axes: tuple[int, ...] = ()  # with M-RoPE, whether each pair turns by time (0), by row (1) or by column (2)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.at(x, batch.rope_positions(self.axes), batch)

    def at(self, x: Tensor, positions: Tensor, batch: ForwardBatch) -> Tensor:
        """Rotate by given positions, which need not be the tokens' own."""
        frequencies = self.long_frequencies if batch.is_long else self.frequencies
        return rope_by(x, positions, frequencies, neox=self.neox, magnitude=self.magnitude)

    def k_shift(self, rotated: Tensor, distances: Tensor, is_long: bool) -> Tensor:
        """Rotate cached keys by a further `distances` positions. They are already scaled by the magnitude."""
        return rope_by(rotated, distances, self.long_frequencies if is_long else self.frequencies, neox=self.neox)

    @classmethod
    def read(
        cls,
        settings: Settings,
        weights: Weights,
        head_size: int,
        *,
        neox: bool = False,
        is_local: bool = False,
        is_scaled: bool = True,
        has_mrope: bool = False,
    ) -> "Rope":
        """Build a layer's RoPE from the metadata. A sliding-window layer `is_local`, and may have its own keys."""
        base, rotated = settings.positive("rope.freq_base", 10000), "rope.dimension_count"
        if is_local:
            base = settings.positive("rope.freq_base_swa", base)
            rotated += "_swa" if settings.integer(f"{rotated}_swa", 0, minimum=0) else ""
        size = settings.integer(rotated, head_size, minimum=2, maximum=head_size)
        plain, magnitude = _scaled(settings, size, base) if is_scaled else (rope_frequencies(size, base, 1, 0), 1.0)
        sets = [plain / factors for factors in _factors(settings, weights, size // 2)] if is_scaled else [plain]
        if not all(((frequencies >= 0) & (frequencies < 1e6)).all() for frequencies in sets):
            raise ModelError(f"the keys under {settings.name('rope')} give frequencies that are negative or enormous")
        tensors = [constant(frequencies.astype(np.float32), name="rope frequencies") for frequencies in sets]
        return cls(tensors[0], tensors[-1], magnitude, neox, _mrope_axes(settings, size // 2) if has_mrope else ())


class NoPe:
    """Takes the place of RoPE in a layer with no positional encoding, whose cached keys hold at any position."""

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return x

    def k_shift(self, keys: Tensor, distances: Tensor, is_long: bool) -> Tensor:
        """Return the keys as they are."""
        return keys


def _mrope_axes(settings: Settings, pairs: int) -> tuple[int, ...]:
    """Return each pair's axis in interleaved M-RoPE. Pairs cycle over the three, and time has any left over."""
    if not (sections := settings.integers(MROPE_SECTIONS)):
        return ()
    if len(sections) < 3:
        raise ModelError(f"{settings.name(MROPE_SECTIONS)} must have a number for time, for rows and for columns")
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _scaled(settings: Settings, size: int, base: float) -> tuple[np.ndarray, float]:
    scaling = settings.text("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"the rope scaling {scaling!r} is not supported; none, linear, yarn and longrope are")
    factor = 1.0
    if scaling in ("linear", "yarn"):  # zero means unscaled
        factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 0)) or 1
    extrapolation, magnitude = _yarn(settings, size, base, factor) if scaling == "yarn" else (0.0, 1.0)
    magnitude *= settings.positive("rope.scaling.attn_factor", 1)
    return rope_frequencies(size, base, 1 / factor, extrapolation), magnitude


def _yarn(settings: Settings, size: int, base: float, factor: float) -> tuple[np.ndarray, float]:
    """Return YaRN's extrapolation weight for each pair, and its whole attention factor."""
    if base <= 1 or factor < 1:
        raise ModelError(f"YaRN needs {settings.name('rope.freq_base')} above 1, and a factor of at least 1")
    stem = "rope.scaling.yarn"
    turns = settings.positive(f"{stem}_beta_fast", 32), settings.positive(f"{stem}_beta_slow", 1)
    # Of the two mscale values, GGUF keeps only the divisor's. A magnitude that is given outright replaces both.
    implied = yarn_magnitude(factor) / yarn_magnitude(factor, max(0, settings.real(f"{stem}_log_multiplier", 0)))
    ramp = yarn_ramp(size, base, original_context(settings), *turns, rounds=settings.flag(f"{stem}_truncate", True))
    return ramp * settings.real(f"{stem}_ext_factor", 1), settings.positive(f"{stem}_attn_factor", implied)


def _factors(settings: Settings, weights: Weights, pairs: int) -> list[np.ndarray]:
    """Return what divides each pair's frequency. LongRoPE has two sets: for short sequences, and for long ones."""

    def read(name: str) -> np.ndarray:
        if not ((factors := weights.values(name, pairs)) > 0).all():
            raise ModelError(f"the values of the tensor {name} must be above zero")
        return factors

    if LONG_FACTORS in weights or settings.text("rope.scaling.type", "") == "longrope":
        long, short = map(read, (LONG_FACTORS, "rope_factors_short.weight"))
        return [short, long]
    return [read(FACTORS) if FACTORS in weights else np.ones(pairs)]


def original_context(settings: Settings) -> int:
    """Return the context length that the model was trained on before its RoPE was scaled."""
    return settings.integer("rope.scaling.original_context_length", settings.integer("context_length"))
