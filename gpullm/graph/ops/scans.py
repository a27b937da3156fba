"""The recurrent ops for users: one sequence or a batch of them, with the state as a plain tensor.

Each returns its result and the state after the last token. Without a `state`, it starts from zeros.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpullm import graph
from gpullm.graph.ops import recurrence
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.recurrence import Recurrence
from gpullm.graph.ops.views import floats, reshape
from gpullm.graph.tensor import Tensor, constant


def ssm_conv(x: Tensor, taps: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return a causal convolution of each channel of `[tokens, channels]` with its column of `[reach, channels]`.

    The last tap is for the token itself. The state is the `[reach - 1, channels]` latest inputs, oldest first.
    """
    batch, taps = _Batch("ssm_conv", x, 2), floats("ssm_conv", taps, axes=[2])
    if taps.shape[0] < 2:
        raise ValueError(f"ssm_conv: {taps} does not reach beyond the token itself")
    return batch.carry(recurrence.ssm_conv, [*batch.joined(x), taps], state, taps.shape[0] - 1, x.width)


def ssm_scan(
    x: Tensor, steps: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run Mamba's selective scan. `x` and `steps` are `[tokens, channels]`, and `b` and `c` are `[tokens, size]`.

    The state, like `a`, is `[size, channels]`. No softplus is applied to the steps.
    """
    batch, a = _Batch("ssm_scan", x, 2), floats("ssm_scan", a, axes=[2])
    return batch.carry(recurrence.ssm_scan, [*batch.joined(x, steps), a, *batch.joined(b, c)], state, *a.shape)


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule, for `[tokens, heads, size]`. `decay`, a logarithm, and `rate` are `[tokens, heads]`.

    `q` and `k` may have fewer heads, which repeat. The state is `[heads, size, size]`, by key and then by value.
    """
    batch = _Batch("gated_delta_net", v, 3)
    return batch.carry(recurrence.gated_delta_net, batch.joined(q, k, v, decay, rate), state, *v.shape[-2:], v.width)


def rwkv_wkv6(
    r: Tensor, k: Tensor, v: Tensor, bonus: Tensor, decay: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run RWKV 6's attention, for `[tokens, heads, size]`. `bonus` is `[heads, size]`, and `decay` is a factor.

    The state is `[heads, size, size]`, by key and then by value.
    """
    batch = _Batch("rwkv_wkv6", v, 3)
    inputs = [*batch.joined(r, k, v), bonus, *batch.joined(decay)]
    return batch.carry(recurrence.rwkv_wkv6, inputs, state, *v.shape[-2:], v.width)


class _Batch:
    """Sequences of one length as the runs of a step, each with a slot of its own."""

    def __init__(self, op: str, like: Tensor, axes: int) -> None:
        self._op, self._like = op, floats(op, like, axes=[axes, axes + 1])
        self._leading = like.shape[: 1 - axes]  # the batch if there is one, and the tokens

    def joined(self, *tensors: Tensor) -> list[Tensor]:
        for x in tensors:
            if floats(self._op, x).shape[: len(self._leading)] != self._leading:
                raise ValueError(f"{self._op}: {x} and {self._like} have different tokens")
        return [reshape(floats(self._op, x), -1, *x.shape[len(self._leading) :]) for x in tensors]

    def carry(
        self, op: Callable[..., Tensor], inputs: Sequence[Tensor], start: Tensor | None, *shape: int
    ) -> tuple[Tensor, Tensor]:
        *batch, tokens = self._leading
        slots = np.arange(math.prod(batch), dtype=np.int32)
        states = graph.state("F32", (len(slots), *shape))
        if start is not None:
            if (start := floats(self._op, start)).shape != (*batch, *shape):
                raise ValueError(f"{self._op}: the state must be {[*batch, *shape]}, not {start}")
            states = write_rows(states, reshape(start, states.shape), constant(slots))
        runs = np.stack([slots * tokens, (slots + 1) * tokens, slots if start else np.full_like(slots, -1)], axis=1)
        saves = np.full(len(slots) * tokens, -1, np.int32)
        saves[tokens - 1 :: tokens] = slots
        result = op(*inputs, Recurrence(states, constant(runs), constant(saves)))
        last = recurrence.saved_states(result, constant(slots))
        return reshape(result, self._like.shape), reshape(last, *batch, *shape)
