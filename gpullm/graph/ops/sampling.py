"""Picking the next token on the device. This op is the engine's, and is not public."""

from gpullm.graph.ops.views import node
from gpullm.graph.tensor import Tensor

MOST_ADJUSTMENTS = 256
"""The tokens of one row whose logits may be adjusted."""


def pick(logits: Tensor, settings: Tensor, adjustments: Tensor) -> Tensor:
    """I32 `[rows, 2]`: each row's token, and 1. Where the best logit is not finite, two zeros.

    A row of `settings` is `top_k, top_p, min_p, temperature, draw`, then the first of its `adjustments` and their
    number. An adjustment is `token, bias, repeat, subtracted`: the logit gets the bias, is divided by `repeat` (or
    multiplied, if negative), and loses `subtracted`. Of equal logits, the lower token counts as the better.

    The filters apply in that order. Of the tokens that are left, in their own order, the first is picked at which the
    sum of probabilities exceeds `draw`. A temperature of 0 or less picks the best.
    """
    return node("pick", "I32", (logits.shape[0], 2), logits, settings, adjustments, like=logits)
