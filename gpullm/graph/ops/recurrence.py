"""Ops that carry a state from each token to the next. A step may hold several sequences, each as one run of tokens."""

from typing import NamedTuple

from gpullm.graph.ops.views import node
from gpullm.graph.tensor import Tensor


class Recurrence(NamedTuple):
    """Where the runs of a step find their states, and where they leave them. The op writes `states` in place.

    No two tokens save to one slot, and none saves to a slot that a run starts from, except that run's own last token.
    """

    states: Tensor  # a state, F32 `[slots, ...]`
    runs: Tensor  # I32 `[runs, 3]`: the first token, the stop, and the slot to start from, or -1 for zeros
    saves: Tensor  # I32 `[tokens]`: the slot that gets the state after this token, or -1 for none


def ssm_conv(x: Tensor, taps: Tensor, recurrence: Recurrence) -> Tensor:
    """A causal convolution of each channel of `[tokens, channels]` with its column of `[reach, channels]`.

    The last tap is for the token itself. The state is the `[reach - 1, channels]` latest inputs, oldest first.
    """
    return node("ssm_conv", "F32", x.shape, x, taps, *recurrence, like=x)


def ssm_scan(x: Tensor, steps: Tensor, a: Tensor, b: Tensor, c: Tensor, recurrence: Recurrence) -> Tensor:
    """Mamba's selective scan. `x` and `steps` are `[tokens, channels]`, and `b` and `c` are `[tokens, size]`.

    The state, like `a`, is `[size, channels]`. It becomes `state * exp(step * a) + outer(b, step * x)`, and the result
    is `c @ state`.
    """
    return node("ssm_scan", "F32", x.shape, x, steps, a, b, c, *recurrence, like=x)


def gated_delta_net(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, recurrence: Recurrence) -> Tensor:
    """The gated delta rule. `v` is `[tokens, heads, size]`, and `decay` and `rate` are `[tokens, heads]`.

    `q` and `k` are `[tokens, key heads, size]`, and head `h` uses key head `h % key heads`. Each head's state is
    `[size, size]`, by key and then by value. It is multiplied by `exp(decay)`, and then gains
    `outer(k, rate * (v - k @ state))`. The result is `q @ state / sqrt(size)`.
    """
    return node("gated_delta_net", "F32", v.shape, q, k, v, decay, rate, *recurrence, like=v)


def rwkv_wkv6(r: Tensor, k: Tensor, v: Tensor, bonus: Tensor, decay: Tensor, recurrence: Recurrence) -> Tensor:
    """RWKV 6's attention. `bonus` is `[heads, size]`, and the others are `[tokens, heads, size]`.

    Each head's state is `[size, size]`, by key and then by value. The result is `r @ (state + outer(bonus * k, v))`,
    and the state then becomes `decay[:, None] * state + outer(k, v)`.
    """
    return node("rwkv_wkv6", "F32", v.shape, r, k, v, bonus, decay, *recurrence, like=v)
