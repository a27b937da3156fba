"""Quantization with NumPy: the reference for the devices' kernels, and like them generic over the format.

1. Each group gets a step and an offset that put its ends on a target. A search tries every target: it rounds the
   values to levels, fits step and offset to those by least squares, and keeps the fit with the least error.
2. Steps and offsets are rounded to what the format stores. With sub-scales, the whole numbers next to the nearest
   are tried too, since the values may fall better among their levels.
3. Each value takes its nearest level, and the block's numbers are packed.

A value's squared error is weighted by `1 + (value / peak)**2`, where the peak is its group's largest. Steeper weights
cost weight error, and flatter ones raised SmolLM2's KL divergence with Q4_K and IQ4_NL.

Values are `[place in the group, group, block]`, so that a sum over a group adds whole arrays.
"""

from collections.abc import Iterable
from itertools import accumulate, product

import gguf
import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.quant.codec import block_values, decode, storage_bytes
from gpullm.quant.encodings import ENCODINGS, Encoding

ENCODABLE = ("F32", "F16", "BF16", "F8_E4M3", *ENCODINGS)

_VALUES_AT_A_TIME = 1 << 16  # keeps the temporaries in cache

Arrays = tuple[np.ndarray, ...]


def check_encodable(dtype: str) -> None:
    """Raise `UnsupportedError` unless gpullm can quantize to this type."""
    if dtype not in ENCODABLE:
        raise UnsupportedError(f"cannot encode {dtype}; the choices are {', '.join(ENCODABLE)}")


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Quantize float32 `[..., values]` to uint8 `[..., bytes]`.

    A block whose scale is a half decodes to nothing finite if that overflows, or if one of its values is not finite.
    """
    check_encodable(dtype)
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(values, np.float32)
        shape = encoded_shape(values.shape, dtype)
        if dtype == "F8_E4M3":
            return _e4m3_bits(values)
        if dtype not in ENCODINGS:
            return gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype]).view(np.uint8)
        encoding = ENCODINGS[dtype]
        blocks = values.reshape(-1, encoding.values // encoding.group, encoding.group)
        encoded, count = np.empty((len(blocks), len(encoding.packing)), np.uint8), _VALUES_AT_A_TIME // encoding.values
        for start in range(0, len(blocks), count):
            encoded[start : start + count] = _pack(_numbers(blocks[start : start + count].T.copy(), encoding), encoding)
    return encoded.reshape(shape)


def encoded_shape(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    """Return the shape in bytes of an encoded tensor. Its row length must be a multiple of the block size."""
    if shape[-1] % block_values(dtype):
        raise ValueError(
            f"a row of {shape[-1]} values is not a multiple of the {dtype} block size, {block_values(dtype)}"
        )
    return *shape[:-1], storage_bytes(dtype, shape[-1:])


def has_finite_scales(data: np.ndarray, dtype: str) -> bool:
    """Return whether these blocks' F16 scales are all finite, which is much quicker than decoding them."""
    packing = ENCODINGS[dtype].packing
    high_bytes = [byte for byte, terms in enumerate(packing) if terms[0].shift == 8]
    return not (data.reshape(-1, len(packing))[:, high_bytes] & 0x7C == 0x7C).any()


def _numbers(x: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return the blocks' codes and scales as int32 `[number, block]`, in the order of `packing.Numbers`."""
    origin, span = _ends(x, encoding)
    poison = (x - x).sum(0)  # zero, unless a value is not finite
    if encoding.searches:
        groups = _Groups(x, encoding)
        step, offset = groups.search(origin, span)
    else:
        step, offset = span / encoding.targets[0][1], origin

    if encoding.sub_scales:
        scale = _common_scale(step, encoding) - poison.sum(0, keepdims=True)
        minimum_scale = _common_scale(-offset, encoding)
        sub_scale, minimum = groups.choose_factors(step, offset, scale, minimum_scale)
        step, offset = scale * sub_scale, -minimum_scale * minimum
        factors = sub_scale + encoding.sub_scale_zero, minimum, _half_bits(scale), _half_bits(minimum_scale)
    else:
        bits, step = _stored_scale(step - poison, encoding)
        factors = bits, _half_bits(offset), bits[:0], bits[:0]
    codes = _nearest((x - offset) * _reciprocal(step), encoding, encoding.codes)
    return np.concatenate([codes.swapaxes(0, 1).reshape(encoding.values, -1), *factors]).astype(np.int32)


def _ends(x: np.ndarray, encoding: Encoding) -> Arrays:
    """Return the first end of each group, and the distance to the second."""
    if encoding.anchor == "range":
        lowest = np.minimum(x.min(0), 0) if encoding.sub_scales else x.min(0)  # a minimum can only be subtracted
        return lowest, x.max(0) - lowest
    span = np.abs(x).cumsum(0)[-1] / len(x) if encoding.anchor == "mean" else _peak(x)
    return np.zeros_like(span), span if encoding.anchor == "peak" else np.abs(span)


class _Groups:
    """Groups of values with their weights. Errors omit the weighted sum of the values' squares, which is constant."""

    def __init__(self, x: np.ndarray, encoding: Encoding) -> None:
        self._x, self._encoding = x, encoding
        self._weights = np.square(x * _reciprocal(_peak(x))) + 1
        self._total_weight, self._total = self._weights.sum(0), (self._weights * x).sum(0)

    def search(self, origin: np.ndarray, span: np.ndarray) -> Arrays:
        steps = ((first, span / (second - first)) for first, second in self._encoding.targets)
        return _best(self._refitted(step, origin - first * step) for first, step in steps)

    def choose_factors(
        self, step: np.ndarray, offset: np.ndarray, scale: np.ndarray, minimum_scale: np.ndarray
    ) -> Arrays:
        def tried(sub_scale: np.ndarray, minimum: np.ndarray) -> Arrays:
            line = scale * sub_scale, -minimum_scale * minimum
            return self._error(self._sums(*line), *line), sub_scale, minimum

        def neighbours(wanted: np.ndarray, moves: Iterable[int]) -> list[np.ndarray]:
            allowed = self._encoding.sub_scales
            return [_clamped(np.rint(wanted) + move, allowed[0], allowed[-1]) for move in moves]

        sub_scales = neighbours(step * _reciprocal(scale), (0, -1, 1))
        moves = (0, -1, 1) if self._encoding.anchor == "range" else (0,)
        return _best(
            tried(*pair) for pair in product(sub_scales, neighbours(-offset * _reciprocal(minimum_scale), moves))
        )

    def _refitted(self, step: np.ndarray, offset: np.ndarray) -> Arrays:
        sums = levels, squares, products = self._sums(step, offset)
        if self._encoding.anchor == "range":
            # Where all the levels are equal, their spread is only rounding error.
            spread = self._total_weight * squares - levels * levels
            slope = (self._total_weight * products - levels * self._total) / spread
            slope = np.where(spread > 1e-4 * levels * levels, slope, 0)
            offset = np.minimum((self._total - slope * levels) / self._total_weight, 0)
        step = (products - offset * levels) * _reciprocal(squares)
        return self._error(sums, step, offset), step, offset

    def _sums(self, step: np.ndarray, offset: np.ndarray) -> Arrays:
        """Return the weighted sums of the nearest levels, of their squares, and of their products with the values."""
        levels = _nearest((self._x - offset) * _reciprocal(step), self._encoding, self._encoding.levels)
        weighted = self._weights * levels
        return weighted.sum(0), (weighted * levels).sum(0), (weighted * self._x).sum(0)

    def _error(self, sums: Arrays, step: np.ndarray, offset: np.ndarray) -> np.ndarray:
        levels, squares, products = sums
        of_offset = offset * (offset * self._total_weight - 2 * self._total)
        return step * (step * squares + 2 * (offset * levels - products)) + of_offset


def _best(candidates: Iterable[Arrays]) -> Arrays:
    """Return, for each group, the first candidate with the least error. The error leads a candidate, and is dropped."""
    errors, *choices = map(np.array, zip(*candidates, strict=True))
    return tuple(np.take_along_axis(choice, errors.argmin(0)[None], 0)[0] for choice in choices)


def _nearest(positions: np.ndarray, encoding: Encoding, table: Iterable[int]) -> np.ndarray:
    """Return the entry of `table` for the level that is nearest to each position."""
    entries, levels = np.array(table, np.float32), encoding.levels
    if encoding.thresholds:
        indexes = np.zeros(positions.shape, np.uint8)
        for threshold in encoding.thresholds:
            indexes += positions >= threshold
        return entries[indexes]
    below, above, lift = encoding.rounding
    nudges = np.where(positions < 0, np.float32(below), np.float32(above))
    return np.trunc(_clamped(positions, levels[0], levels[-1]) + nudges) + (entries[0] - levels[0] - lift)


def _common_scale(wanted: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return the F16 scale that a block's groups share.

    Half the smallest F16 subnormal is added, so that a tiny scale is rounded up and its largest sub-scale is not
    clipped.
    """
    scale = _peak(wanted)[None] / encoding.largest_sub_scale
    return (scale + np.copysign(np.float32(2**-25), scale)).astype(np.float16).astype(np.float32)


def _stored_scale(step: np.ndarray, encoding: Encoding) -> Arrays:
    """Return the scale's bits, and the step to find levels by.

    ggml's formulas find them before they round to a half.
    """
    if encoding.scale_type == "E8M0":  # rounded down; this and the next are stored doubled, since FP4's levels are
        exponent = step.view(np.int32) >> 23 & 0xFF
        return exponent + (exponent > 0), (exponent << 23).view(np.float32)
    if encoding.scale_type == "E4M3":
        bits = _e4m3_bits(step * 2)
        return bits, decode(bits, "F8_E4M3") / 2
    return _half_bits(step), step.astype(np.float16).astype(np.float32) if encoding.searches else step


def _pack(numbers: np.ndarray, encoding: Encoding) -> np.ndarray:
    number, shift, mask, weight = map(
        np.array, zip(*(term for terms in encoding.packing for term in terms), strict=True)
    )
    starts = list(accumulate(map(len, encoding.packing[:-1]), initial=0))
    totals = np.add.reduceat((numbers[number].T >> shift & mask) * weight, starts, axis=1)
    return np.ceil(totals - 1e-3)  # thirds are not exact


def _e4m3_bits(values: np.ndarray) -> np.ndarray:
    """Round to E4M3: to nearest, ties to even, and saturating."""
    magnitude = np.fmin(np.abs(values), 448)
    exponent = np.maximum((magnitude.view(np.int32) >> 23) - 127, -6)
    bits = (exponent + 6) * 8 + np.rint(np.ldexp(magnitude, 3 - exponent)) + 128 * np.signbit(values)
    return np.where(np.isnan(values), 0x7F, bits).astype(np.uint8)


def _half_bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).view(np.uint16)


def _peak(values: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, np.abs(values).argmax(0)[None], 0)[0]


def _reciprocal(values: np.ndarray) -> np.ndarray:
    """Return `1 / values`, or zero where that would overflow."""
    return np.where(np.abs(values) >= np.finfo(np.float32).tiny, 1 / values, 0)


def _clamped(values: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    """Clamp values. Unlike `np.clip`, this lets no NaN through."""
    return np.fmin(np.fmax(values, lowest), highest)
