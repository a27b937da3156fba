"""The wide fused ops, which the runtime makes for a back end that `supports` them."""

from collections.abc import Sequence
from dataclasses import replace

from gpullm.backends.bundles import Result, bundle
from gpullm.graph import Tensor

MAX_PRODUCTS = 3


def products(members: Sequence[Tensor], gate: Tensor | None = None) -> Tensor:
    """Matrix products of one input, in one node: a bundle of their results, or what `gate` makes of the two.

    The inputs are so many `matrices`, the activations, and then what `extras` names: the `ids` of experts, or the
    `addend_0` of the first product, and so on. `gate` is an element-wise op and its options.
    """
    first = members[0]
    extras = {f"addend_{at}": x.input("addend") for at, x in enumerate(members) if "addend" in x.input_names}
    extras |= {"ids": first.input("ids")} if first.definition.is_expert_matmul else {}
    inputs = *(member.input("matrix") for member in members), first.input("x"), *extras.values()
    options = {"matrices": len(members), "extras": tuple(extras), "gate": gate and (gate.op, *gate.options.values())}
    if gate or len(members) == 1:
        return replace(first, op="products", inputs=inputs, options=options)
    return bundle("products", [Result(member.dtype, member.shape) for member in members], inputs, options, first)


def rope_and_store(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """`q` and `k` are ropes by the same angles. The result is `q`, and on the way `k` and `v` go into their states.

    The inputs are those of `q`, then the keys before their rope, and the other arguments. It also takes over RMS norms
    of each head: those of `q` and `k`, whose weights come last, and with them one of `v` that has no weight.
    """
    heads = [q.input("x"), k.input("x"), v]
    norms = heads[:2] if all(x.op == "rms_norm_mul" and x.input("weight").size == x.width for x in heads[:2]) else []
    norms += [v] if norms and v.op == "rms_norm" else []
    if any(norm.options != norms[0].options for norm in norms):
        norms = []
    heads[: len(norms)] = (norm.input("x") for norm in norms)
    inputs = heads[0], *q.inputs[1:], *heads[1:], keys, values, slots, *(norm.input("weight") for norm in norms[:2])
    options = {**q.options, "norms": len(norms), **(norms[0].options if norms else {})}
    return replace(q, op="rope_and_store", inputs=inputs, options=options)
