"""Op cases for convolutions and pooling."""

import torch
from torch.nn import functional

from gpullm.graph import ops
from tests.backends.op_cases.table import (
    WHOLE,
    add,
)


def im2col(make, *, kernel, stride, padding, dilation):
    x, values = make.fixed(2, 3, 11, 13)
    columns = functional.unfold(values, kernel, dilation, padding, stride).mT
    windows = ops.im2col(x, kernel, stride=stride, padding=padding, dilation=dilation)
    shape = functional.conv2d(values, torch.zeros(1, 3, *kernel).double(), None, stride, padding, dilation).shape[2:]
    return windows, columns.unflatten(1, shape)


def convolution_by_im2col(make):
    (x, values), (kernel, taps) = make.fixed(2, 3, 37), make.fixed(5, 3, 4)
    windows = ops.im2col(x, 4, stride=2, padding=1, dilation=3)
    return ops.transpose(ops.mul_mat(ops.reshape(kernel * 1, 5, -1), windows)), functional.conv1d(
        values, taps, None, 2, 1, 3
    )


def pool_2d(make, *, kind, kernel, stride, padding):
    x, values = make.fixed(2, 2, 9, 11, mean=-2)
    pool = functional.max_pool2d if kind == "max" else functional.avg_pool2d
    return ops.pool_2d(x, kind, kernel, stride=stride, padding=padding), pool(values, kernel, stride, padding)


def conv_transpose_1d(make, *, batch, taps, stride, padding, dilation):
    (kernel, kernel_values), (x, values) = make.fixed(3, 2, taps), make.fixed(*batch, 3, 13)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return ops.conv_transpose_1d(kernel, x, **options), functional.conv_transpose1d(values, kernel_values, **options)


add(im2col, WHOLE, 0, kernel=(3, 3), stride=1, padding=0, dilation=1)
add(im2col, WHOLE, 0, kernel=(2, 5), stride=(3, 2), padding=(1, 4), dilation=(2, 1))
add(convolution_by_im2col, WHOLE)
for kind in ("max", "avg"):
    add(pool_2d, WHOLE, kind=kind, kernel=2, stride=None, padding=0)
    add(pool_2d, WHOLE, kind=kind, kernel=(3, 5), stride=(2, 3), padding=(1, 2))
for batch, taps, stride, padding, dilation in (
    ((), 5, 1, 0, 1),
    ((), 7, 3, 0, 1),
    ((), 2, 5, 0, 1),
    ((2,), 4, 2, 3, 3),
):
    add(conv_transpose_1d, WHOLE, batch=batch, taps=taps, stride=stride, padding=padding, dilation=dilation)
