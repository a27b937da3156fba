"""Op cases for the recurrent ops."""

import numpy as np
import torch
from torch.nn import functional

from gpullm.graph import constant, ops, placeholder, state
from gpullm.graph.ops import recurrence
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.views import node, strided
from gpullm.models.architectures import qwen35
from tests.backends.op_cases.table import FLOAT16, add

SLOTS = 11


def convolution(make, channels, reach):
    (x, values), (taps, weights) = make.rows(channels), make.fixed(reach, channels)
    return (x, taps), (reach - 1, channels), convolving(values, weights)


def convolving(x, taps):
    def run(old, tokens):
        window = torch.cat([old, x[tokens]])
        return functional.conv1d(window.T, taps.T[:, None], groups=x.shape[1]).T, window[1 - len(taps) :]

    return run


def scan(make, channels, size):
    """Define the selective scan in closed form: each input has decayed by the steps since."""
    steps = make.feed(make.random.uniform(0.001, 1, (make.tokens, channels)))
    a = make.hold(-make.random.uniform(0.01, 8, (size, channels)))
    tensors, (x, steps, a, b, c) = zip(make.rows(channels), steps, a, make.rows(size), make.rows(size), strict=True)

    def run(old, tokens):
        elapsed = steps[tokens].cumsum(0)[:, None] * a
        fades = (elapsed[:, None] - elapsed).exp().permute(2, 3, 0, 1).tril()
        states = old * elapsed.exp() + torch.einsum("ncts,sn,sc->tnc", fades, b[tokens], (steps * x)[tokens])
        return torch.einsum("tn,tnc->tc", c[tokens], states), states[-1]

    return tensors, (size, channels), run


def dual_scan(make, heads, groups, size, head_size):
    """Define Mamba-2's scan by its dual form, which is attention with a mask that decays."""
    steps = make.feed(make.random.uniform(0.001, 1, (make.tokens, heads)))
    a, widths = make.hold(-make.random.uniform(0.01, 2, heads)), [heads * head_size, groups * size, groups * size]
    tensors, (xbc, steps, a, d) = zip(make.rows(sum(widths)), steps, a, make.fixed(heads), strict=True)
    x, b, c = (
        part.unflatten(1, (n, -1)) for part, n in zip(xbc.split(widths, 1), (heads, groups, groups), strict=True)
    )
    b, c = (part.repeat_interleave(heads // groups, 1) for part in (b, c))

    def run(old, tokens):
        elapsed, values = (steps[tokens].cumsum(0) * a).T, (steps[..., None] * x)[tokens]
        mask = (elapsed[:, :, None] - elapsed[:, None]).exp().tril()
        attended = torch.einsum("hts,shp->thp", mask * torch.einsum("thn,shn->hts", c[tokens], b[tokens]), values)
        recalled = torch.einsum("ht,thn,hnp->thp", elapsed.exp(), c[tokens], old)
        new = old * elapsed[:, -1, None, None].exp() + torch.einsum("hs,shn,shp->hnp", mask[:, -1], b[tokens], values)
        return attended + recalled + d[:, None] * x[tokens], new

    return tensors, (heads, size, head_size), run


def delta_rule(make, heads, kv_heads, size):
    q, k = (make.rows(kv_heads, size, spread=size**-0.5) for _ in range(2))
    decay, rate = (make.feed(sign * make.random.uniform(0, 1, (make.tokens, heads))) for sign in (-1, 1))
    tensors, (q, k, v, decay, rate) = zip(q, k, make.rows(heads, size), decay, rate, strict=True)
    return tensors, (heads, size, size), householder(q, k, v, decay, rate)


def householder(q, k, v, decay, rate, group=1):
    """Define the delta rule as the paper writes it, with a Householder matrix for each token."""
    _, heads, size = v.shape
    q, k = (x.repeat_interleave(group, 1).repeat(1, heads // group // x.shape[1], 1)[..., None] for x in (q, k))

    def run(old, tokens):
        results = []
        for token in range(tokens.start, tokens.stop):
            written = rate[token, :, None, None] * k[token]
            kept = decay[token, :, None, None].exp() * (torch.eye(size) - written @ k[token].mT)
            old = kept @ old + written @ v[token, :, None]
            results.append((q[token].mT @ old)[:, 0] / size**0.5)
        return torch.stack(results), old

    return run


def wkv(make, heads, size):
    decay = make.feed(make.random.uniform(0.3, 1, (make.tokens, heads, size)))
    operands = *(make.rows(heads, size) for _ in range(3)), make.fixed(heads, size), decay
    tensors, (r, k, v, bonus, decay) = zip(*operands, strict=True)

    def run(old, tokens):
        results = []
        for token in range(tokens.start, tokens.stop):
            own = (r[token] * bonus * k[token]).sum(-1, keepdim=True) * v[token]
            results.append(own + torch.einsum("hk,hkv->hv", r[token], old))
            old = decay[token].diag_embed() @ old + torch.einsum("hk,hv->hkv", k[token], v[token])
        return torch.stack(results), old

    return tensors, (heads, size, size), run


RULES = {
    "ssm_conv": convolution,
    "ssm_scan": scan,
    "ssd_scan": dual_scan,
    "gated_delta_net": delta_rule,
    "rwkv_wkv6": wkv,
}


def plan(tokens):
    """Return the runs, and the slot that each token saves to. Slots 0 to 3 hold states, and the rest are undefined."""
    if tokens == 1:
        return [(0, 1, 2)], {0: 2}
    runs = [(0, 1, 0), (1, 3, -1), (3, 4, 1), (4, 6, 1), (6, 7, -1), (7, tokens, 2)]
    return runs, {0: 0, 1: 4, 2: 5, 3: 6, 6: 7, 7: 8, tokens - 2: 9, tokens - 1: 2}


def carry(make, shape, run, runs, saves):
    """Return states of which four are defined, the results that `run` gives for these runs, and the states after it."""
    rows, values = make.fixed(4, *shape)
    results, after = [], dict(enumerate(values))
    for first, stop, slot in runs:
        old = values[slot] if slot >= 0 else torch.zeros_like(values[0])
        results.append(run(old, slice(first, stop))[0])
        after |= {saves[token]: run(old, slice(first, token + 1))[1] for token in range(first, stop) if token in saves}
    poison = constant(np.full((SLOTS - 4, *shape), np.nan, np.float32))
    states = write_rows(
        state("F32", (SLOTS, *shape)), ops.concat([rows, poison]), constant(np.arange(SLOTS, dtype="i4"))
    )
    return states, torch.cat(results), after


def tables(make, runs, saves):
    """Return a plan as the `runs` and `saves` of a `Recurrence`."""
    run_count = placeholder("I32", (1,))
    table = placeholder("I32", (min(8, make.capacity), 3), length=run_count)
    make.inputs |= {run_count: np.array([len(runs)], np.int32), table: np.array(runs, np.int32)}
    return table, make.feed([saves.get(token, -1) for token in range(make.tokens)])[0]


def saved(last, states, after):
    """Return the defined states as they are once `last` has been computed, and what they should be."""
    slots = constant(np.array(list(after), np.int32))
    rows = node("saved_states", "F32", (len(after), *states.shape[1:]), last, states, slots, like=slots)
    return rows, torch.stack(list(after.values()))


def recurrent(make, *, op, axes, gives):
    """Start runs from zeros, a shared slot and their own slot. They save on the way, at the end or never."""
    inputs, shape, run = RULES[op](make, *axes)
    states, results, after = carry(make, shape, run, *plan(make.tokens))
    output = getattr(recurrence, op)(*inputs, recurrence.Recurrence(states, *tables(make, *plan(make.tokens))))
    return (output, results) if gives == "results" else saved(output, states, after)


def delta_net(make, *, axes, gives, group=1, steps=None, edit=None):
    """Build a Gated DeltaNet between its projections, and return its results, its `memory` or its `window`.

    `steps` replaces the `plan`. `edit` may change the values of the projections and the taps.
    """
    (heads, kv_heads, size), steps, tokens = axes, steps or plan(make.tokens), make.tokens
    channels = (2 * kv_heads + heads) * size
    shapes = {"x": channels, "steps": heads, "rates": heads, "gate": heads * size}
    values = {name: make.random.normal(0, 1, (tokens, width)) for name, width in shapes.items()}
    values |= {"taps": make.random.normal(0, 0.5, (4, channels))}
    if edit:
        edit(values)
    operands = [make.feed(values[name]) for name in shapes]
    operands += make.hold(values["taps"]), make.hold(-np.geomspace(0.01, 1, heads)), make.fixed(size, mean=1)
    tensors, (x, step, rate, gate, taps, a, weight) = zip(*operands, strict=True)

    window, qkv, windows = carry(make, (3, channels), convolving(x, taps), *steps)
    q, k, v = functional.silu(qkv).view(tokens, -1, size).split([kv_heads, kv_heads, heads], 1)
    q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
    rule = householder(q, k, v, functional.softplus(step) * a, rate.sigmoid(), group)
    memory, y, memories = carry(make, (heads, size, size), rule, *steps)
    expected = functional.silu(gate) * functional.rms_norm(y, [size], weight, 1e-3).flatten(1)

    (x, step, rate, gate, taps, a, weight), walk = tensors, tables(make, *steps)
    qkv = recurrence.ssm_conv(x, taps, recurrence.Recurrence(window, *walk))
    decay, rate = ops.softplus(step) * a, ops.sigmoid(rate)
    y = qwen35.delta_rule(qkv, decay, rate, recurrence.Recurrence(memory, *walk), 1e-6, group)
    output = ops.swiglu(gate, ops.reshape(ops.rms_norm(y, epsilon=1e-3) * weight, gate.shape))
    if gives == "results":
        return output, expected
    return saved(output, memory, memories) if gives == "memory" else saved(output, window, windows)


def in_two_calls(make, *, op, axes, batch):
    """Call the public op twice, with the second call continuing from the state that the first returned."""
    inputs, shape, run = RULES[op](make, *axes)
    count = int(np.prod(batch))
    length, held = make.tokens // count, {x: constant(make.inputs[x.owner]) for x in inputs if x.length}
    whole = {
        x: ops.reshape(strided(stored, x.shape, x.layout), count, length, *x.shape[1:]) for x, stored in held.items()
    }

    def call(tokens, start):
        parts = (whole[x][slice(None) if batch else 0, tokens] if x.length else x for x in inputs)
        return getattr(ops, op)(*parts, start)

    first, middle = call(slice(3), None)
    second, last = call(slice(3, None), middle)
    assert last.shape == (*batch, *shape)
    expected = [run(torch.zeros(shape).double(), slice(at, at + length)) for at in range(0, make.tokens, length)]
    output = ops.concat([ops.reshape(x, count, -1) for x in (first, second, last)], axis=1)
    return output, torch.stack([torch.cat([results.flatten(), new.flatten()]) for results, new in expected])


AXES = {
    "ssm_conv": [(200, 4), (70, 2)],
    "ssm_scan": [(128, 16), (48, 32)],
    "ssd_scan": [(4, 2, 128, 64), (6, 3, 16, 80)],
    "gated_delta_net": [(2, 1, 128), (6, 2, 16)],
    "rwkv_wkv6": [(2, 64), (3, 32)],
}
for op, (real, tiny) in AXES.items():
    for gives in ("results", "states"):
        add(recurrent, [(1, 1), (14, 16)], op=op, axes=real, gives=gives, repeats=gives == "results")
        add(recurrent, [(45, 64)], op=op, axes=tiny, gives=gives, repeats=False)
    for batch in ((), (2,)) if hasattr(ops, op) else ():
        add(in_two_calls, [(10, 10)], op=op, axes=tiny, batch=batch, repeats=False)
for gives in ("results", "memory", "window"):
    add(delta_net, [(1, 1), (14, 16)], axes=(2, 1, 128), gives=gives, repeats=gives == "results")
    add(delta_net, [(75, 80)], cuda_tolerance=FLOAT16, axes=(4, 2, 32), gives=gives, repeats=gives == "results")
add(delta_net, [(75, 80)], cuda_tolerance=FLOAT16, axes=(4, 2, 32), gives="results", group=2, repeats=False)
