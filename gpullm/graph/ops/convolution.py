"""Ops over sliding windows. A window is a view, so none of these has a kernel of its own."""

import math
from collections.abc import Sequence

from gpullm.graph.ops import checks
from gpullm.graph.ops.assembly import onto, pad
from gpullm.graph.ops.matmul import float_matmul
from gpullm.graph.ops.rows import max_rows, mean, sum_rows
from gpullm.graph.ops.views import floats, permute, reshape, strided, transpose
from gpullm.graph.tensor import Layout, Tensor

Sizes = int | Sequence[int]


def im2col(x: Tensor, kernel: Sizes, *, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1) -> Tensor:
    """Return each window of `[batch, channels, height, width]` as a row: `[batch, rows, columns, channels * window]`.

    `[batch, channels, length]` gives `[batch, windows, channels * window]`. A convolution is `mul_mat` of these rows.
    """
    x = floats("im2col", x, axes=[3, 4])
    places = len(x.shape) - 2
    windows = _windows("im2col", x, places, kernel, stride, padding, dilation, 0)
    by_place = permute(windows, 0, *range(2, 2 + places), 1, *range(-places, 0))
    return reshape(by_place, *by_place.shape[: 1 + places], -1)


def pool_2d(x: Tensor, kind: str, kernel: Sizes, *, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """Return the `"max"` or `"avg"` of each window in the last two axes. By default, windows do not overlap.

    Padding counts as zeros in an average, and not at all in a maximum.
    """
    x = floats("pool_2d", x, axes=[2, 3, 4])
    if kind not in ("max", "avg"):
        raise ValueError(f"pool_2d: kind must be 'max' or 'avg', not {kind!r}")
    reduce, filler = (max_rows, -math.inf) if kind == "max" else (mean, 0)
    windows = _windows("pool_2d", x, 2, kernel, kernel if stride is None else stride, padding, 1, filler)
    return reduce(reshape(windows, *windows.shape[:-2], -1))[..., 0]


def _windows(
    op: str, x: Tensor, axes: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, filler: float
) -> Tensor:
    """Return a view in which the last `axes` are the windows' places, and as many more are a window's values."""
    sizes, steps = checks.integers(op, "kernel", kernel, axes), checks.integers(op, "stride", stride, axes)
    gaps, margins = checks.integers(op, "dilation", dilation, axes), checks.integers(op, "padding", padding, axes, 0)
    padded = pad(x, [(margin, margin) for margin in (0,) * (len(x.shape) - axes) + margins], value=filler)
    offset, strides = padded.layout
    last = range(-axes, 0)
    counts = [(padded.shape[axis] - gaps[axis] * (sizes[axis] - 1) - 1) // steps[axis] + 1 for axis in last]
    if min(counts) < 1:
        raise ValueError(f"{op}: a window of {list(sizes)} does not fit in {x}")
    moves = (strides[axis] * factors[axis] for factors in (steps, gaps) for axis in last)
    return strided(padded, (*x.shape[:-axes], *counts, *sizes), Layout(offset, (*strides[:-axes], *moves)))


def conv_transpose_1d(kernel: Tensor, x: Tensor, *, stride: int = 1, padding: int = 0, dilation: int = 1) -> Tensor:
    """Return the transposed convolution of `x` with `kernel`.

    `kernel` is `[channels, outputs, taps]`. `[channels, length]`, or a batch of those, becomes `[outputs, ...]`.
    """
    op = "conv_transpose_1d"
    kernel, x = floats(op, kernel, axes=[3]), floats(op, x, axes=[2, 3])
    stride, dilation = checks.integer(op, "stride", stride), checks.integer(op, "dilation", dilation)
    (channels, outputs, taps), length = kernel.shape, x.width
    if x.shape[-2] != channels:
        raise ValueError(f"{op}: the channels of {kernel} and {x} differ")
    reach = dilation * (taps - 1) + 1
    full = (length - 1) * stride + reach
    padding = checks.integer(op, "padding", padding, 0, (full - 1) // 2)

    # Cut into runs of `stride` taps, the kernel's run `r` sends input `i` to run `i + r` of the output. Runs that meet
    # there are laid side by side and summed, so no product with an inserted zero is computed unless there is dilation.
    runs = -(-reach // stride)
    taps_last = Layout(0, (1, runs * stride * channels, dilation * channels))
    spread = reshape(onto(0, (outputs, runs * stride, channels), kernel, taps_last), -1, channels)
    products = reshape(float_matmul(op, spread, transpose(x)), -1, length, outputs, runs, stride)
    shape = (products.shape[0], outputs, (length + runs - 1) * stride, runs)
    per_entry, per_output, per_place, _ = Layout.dense(shape).strides
    shifted = Layout(0, (per_entry, stride * per_place, per_output, stride * per_place + 1, per_place))
    summed = sum_rows(onto(0, shape, products, shifted))[:, :, padding : full - padding, 0]
    return reshape(summed, *x.shape[:-2], outputs, -1)
