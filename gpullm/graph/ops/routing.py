"""The two ends of a mixture of experts: choosing each token's experts, and summing their results.

Both start from the router's scores, so no tensor of weights is ever written.
"""

from typing import Literal

from gpullm.graph.ops import checks
from gpullm.graph.ops.rows import soft_max, top_k
from gpullm.graph.ops.views import floats, node
from gpullm.graph.tensor import Tensor

Gating = Literal["none", "softmax", "sigmoid"]
"""What turns a token's scores into its experts' probabilities."""

MAX_GROUPS = 32  # one lane of a warp scores each


def select_experts(
    scores: Tensor,
    used: int,
    *,
    gating: Gating = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    used_groups: int = 1,
) -> Tensor:
    """Return the `used` experts of each token that have the largest probability plus `bias`, largest first.

    `scores` is `[tokens, experts]`. With `groups` of consecutive experts, only those in the best `used_groups` compete.
    A group is as good as its best expert, as in DeepSeek V2, or with a bias as the sum of its best two, as in V3.
    """
    op = "select_experts"
    scores, groups = floats(op, scores, axes=[2]), checks.integer(op, "groups", groups, maximum=MAX_GROUPS)
    size, is_uneven = divmod(scores.width, groups)
    if is_uneven or (groups > 1 and size < 2) or (bias and bias.shape != (scores.width,)):
        raise ValueError(f"{op}: {scores} does not suit {groups} groups" + f" and {bias}" * bool(bias))
    checks.integer(op, "used", used, maximum=size * checks.integer(op, "used_groups", used_groups, maximum=groups))
    options = {"groups": groups, "used_groups": used_groups}
    if bias:
        inputs = soft_max(scores) if gating == "softmax" else scores, floats(op, bias)
        return node(op, "I32", (scores.rows, used), *inputs, like=scores, is_sigmoid=gating == "sigmoid", **options)
    # Probabilities are in the order of their scores.
    if used_groups == groups:
        return top_k(scores, used)
    return node(op, "I32", (scores.rows, used), scores, like=scores, is_sigmoid=False, **options)


def mix_experts(
    results: Tensor,
    scores: Tensor,
    ids: Tensor,
    *,
    gating: Gating = "softmax",
    normalizes: bool = True,
    scale: float = 1.0,
) -> Tensor:
    """Return `scale` times the sum over `u` of `results[t, u]`, weighted by the probability of the expert `ids[t, u]`.

    `results` is `[tokens, used, width]`, as `mul_mat_id` gives them, and `scores` is `[tokens, experts]`. If it
    `normalizes`, a token's weights are divided by their sum. With the gating "none", each is 1.
    """
    results, scores = floats("mix_experts", results, axes=[3]), floats("mix_experts", scores, axes=[2])
    tokens, used, width = results.shape
    if checks.indexes("mix_experts", ids, below=scores.width).shape != (tokens, used) or scores.rows != tokens:
        raise ValueError(f"mix_experts: {results} does not suit {scores} and {ids}")
    options = {"gating": gating, "normalizes": normalizes, "scale": checks.real("mix_experts", "scale", scale)}
    return node("mix_experts", "F32", (tokens, width), results, scores, ids, like=results, **options)
