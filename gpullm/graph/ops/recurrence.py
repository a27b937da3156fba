"""Ops that carry a state from each token to the next. A step may hold several sequences, each as one run of tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gpullm.graph.ops import checks
from gpullm.graph.ops.views import floats, node
from gpullm.graph.tensor import Tensor


class Recurrence(NamedTuple):
    """The slots where the runs of a step find and leave their recurrent states. The op writes `states` in place.

    No two tokens save to one slot, and none saves to a slot that a run starts from, except that run's own last token.
    """

    states: Tensor  # a state, F32 `[slots, ...]`
    runs: Tensor  # I32 `[runs, 3]`: the first token, the stop, and the slot to start from, or -1 for zeros
    saves: Tensor  # I32 `[tokens]`: the slot that gets the state after this token, or -1 for none


def ssm_conv(x: Tensor, taps: Tensor, recurrence: Recurrence) -> Tensor:
    """Return a causal convolution of each channel of `[tokens, channels]` with its column of `[reach, channels]`.

    The last tap is for the token itself. The state is the `[reach - 1, channels]` latest inputs, oldest first.
    """
    (tokens, channels), reach = checks.tensor("ssm_conv", x, axes=[2]).shape, taps.shape[0]
    operands = {"x": (x, (tokens, channels)), "taps": (taps, (reach, channels))}
    return _carried("ssm_conv", x, operands, recurrence, reach - 1, channels)


def ssm_scan(x: Tensor, steps: Tensor, a: Tensor, b: Tensor, c: Tensor, recurrence: Recurrence) -> Tensor:
    """Run Mamba's selective scan. `x` and `steps` are `[tokens, channels]`, and `b` and `c` are `[tokens, size]`.

    The state, like `a`, is `[size, channels]`. It becomes `state * exp(step * a) + outer(b, step * x)`, and the result
    is `c @ state`.
    """
    (tokens, channels), size = checks.tensor("ssm_scan", x, axes=[2]).shape, a.shape[0]
    operands = {"x": (x, x.shape), "steps": (steps, x.shape), "a": (a, (size, channels))}
    operands |= {"b": (b, (tokens, size)), "c": (c, (tokens, size))}
    return _carried("ssm_scan", x, operands, recurrence, size, channels)


def ssd_scan(xbc: Tensor, steps: Tensor, a: Tensor, d: Tensor, recurrence: Recurrence) -> Tensor:
    """Run Mamba-2's scan (state-space duality, SSD), and return `[tokens, heads, head size]`.

    A row of `xbc` is a token's `x` for each head, then its `b` for each group, and then its `c` for each group. A group
    is a run of adjacent heads. `steps` is `[tokens, heads]`, and `a` and `d` are `[heads]`. Each head's state is
    `[size, head size]`. It becomes `state * exp(step * a) + outer(b, step * x)`, and the result is `c @ state + d * x`.
    """
    (tokens, width), (_, heads, size, head_size) = (
        checks.tensor("ssd_scan", xbc, axes=[2]).shape,
        recurrence.states.shape,
    )
    groups, rest = divmod(width - heads * head_size, 2 * size)
    if groups < 1 or rest or heads % groups:
        raise ValueError(
            f"ssd_scan: {xbc} is not {heads} heads of {head_size}, then b and c of {size} for equal groups"
        )
    operands = {"xbc": (xbc, xbc.shape), "steps": (steps, (tokens, heads)), "a": (a, (heads,)), "d": (d, (heads,))}
    scan = _carried("ssd_scan", xbc, operands, recurrence, heads, size, head_size)
    return replace(scan, shape=(tokens, heads, head_size), options={"groups": groups})


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, recurrence: Recurrence, group: int = 1
) -> Tensor:
    """Run the gated delta rule. `v` is `[tokens, heads, size]`, and `decay` and `rate` are `[tokens, heads]`.

    `q` and `k` are `[tokens, key heads, size]`, and head `h` uses key head `h // group % key heads`. Each head's state
    is `[size, size]`, by key and then by value. It is multiplied by `exp(decay)`, and then gains
    `outer(k, rate * (v - k @ state))`. The result is `q @ state / sqrt(size)`.
    """
    (tokens, heads, size), (_, kv_heads, _) = (checks.tensor("gated_delta_net", x, axes=[3]).shape for x in (v, k))
    if heads % (group * kv_heads):
        raise ValueError(f"gated_delta_net: the heads of {v} are not a multiple of those of {k}")
    operands = {"q": (q, (tokens, kv_heads, size)), "k": (k, (tokens, kv_heads, size)), "v": (v, v.shape)}
    operands |= {"decay": (decay, (tokens, heads)), "rate": (rate, (tokens, heads))}
    return replace(_carried("gated_delta_net", v, operands, recurrence, heads, size, size), options={"group": group})


def rwkv_wkv6(r: Tensor, k: Tensor, v: Tensor, bonus: Tensor, decay: Tensor, recurrence: Recurrence) -> Tensor:
    """Run RWKV 6's attention. `bonus` is `[heads, size]`, and the others are `[tokens, heads, size]`.

    Each head's state is `[size, size]`, by key and then by value. The result is `r @ (state + outer(bonus * k, v))`,
    and the state then becomes `decay[:, None] * state + outer(k, v)`.
    """
    _, heads, size = checks.tensor("rwkv_wkv6", v, axes=[3]).shape
    operands = {"r": (r, v.shape), "k": (k, v.shape), "v": (v, v.shape)}
    operands |= {"bonus": (bonus, (heads, size)), "decay": (decay, v.shape)}
    return _carried("rwkv_wkv6", v, operands, recurrence, heads, size, size)


def saved_states(result: Tensor, slots: Tensor) -> Tensor:
    """Return these slots of the states, as the recurrent op that gave `result` has left them."""
    states = result.input("states")
    return node("saved_states", "F32", (*slots.shape, *states.shape[1:]), result, states, slots, like=slots)


def _carried(
    op: str, like: Tensor, operands: Mapping[str, tuple[Tensor, tuple[int, ...]]], recurrence: Recurrence, *shape: int
) -> Tensor:
    """Check and return the node of a recurrent op.

    Each operand comes with the shape that it must have, and `shape` is that of one state.
    """
    states, runs, saves = recurrence
    inputs = [floats(op, x) for x, _ in operands.values()]
    assert states.owner.op == "state" and states.dtype == "F32" and not states.view
    wanted = {
        **operands,
        "the states": (states, (states.shape[0], *shape)),
        "the runs": (checks.indexes(op, runs), (runs.shape[0], 3)),
        "the saves": (checks.indexes(op, saves), like.shape[:1]),
    }
    for name, (x, sizes) in wanted.items():
        if x.shape != sizes:
            raise ValueError(f"{op}: {name} must be {list(sizes)}, not {x}")
    return node(op, "F32", like.shape, *inputs, *recurrence, like=like)
