"""The wide fused ops, which the runtime makes for a back end that `supports` them."""

from collections.abc import Sequence
from dataclasses import replace

from gpullm.backends.bundles import Result, bundle
from gpullm.backends.lowering import EXPERT_PRODUCTS
from gpullm.graph import Tensor

MOST_PRODUCTS = 3


def products(members: Sequence[Tensor], gate: Tensor | None = None) -> Tensor:
    """Matrix products of one input, in one node: a bundle of their results, or what `gate` makes of the two.

    The inputs are so many `matrices`, the activations, and then what `extras` names: the `ids` of experts, or the
    `addend_0` of the first product, and so on. `gate` is an element-wise op and its options.
    """
    first = members[0]
    extras = {f"addend_{at}": member.inputs[-1] for at, member in enumerate(members) if member.op.endswith("_add")}
    extras |= {"ids": first.inputs[2]} if first.op in EXPERT_PRODUCTS else {}
    inputs = *(member.inputs[0] for member in members), first.inputs[1], *extras.values()
    options = {"matrices": len(members), "extras": tuple(extras), "gate": gate and (gate.op, *gate.options.values())}
    if gate or len(members) == 1:
        return replace(first, op="products", inputs=inputs, options=options)
    return bundle("products", [Result(member.dtype, member.shape) for member in members], inputs, options, first)


def rope_and_store(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """`q` and `k` are ropes by the same angles. The result is `q`, and on the way `k` and `v` go into their states.

    The inputs are those of `q`, then the keys before their rope, and the other arguments.
    """
    return replace(q, op="rope_and_store", inputs=(*q.inputs, k.inputs[0], v, keys, values, slots))
