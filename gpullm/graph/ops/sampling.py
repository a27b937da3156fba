"""The op that samples the next token on the device. It is the engine's, and is not public."""

from gpullm.graph.ops.views import node
from gpullm.graph.tensor import Tensor

MAX_ADJUSTMENTS = 2048
"""The most tokens of one row whose logits may have a bias or a penalty."""

SETTINGS = "top_k", "top_p", "min_p", "temperature", "draw", "first_adjustment", "adjustment_count", "bitmask"
"""The columns of `sample`'s settings."""


def sample(logits: Tensor, settings: Tensor, adjustments: Tensor, bitmasks: Tensor) -> Tensor:
    """Return I32 `[rows, 2]`: each row's token, and 1. Where the best logit is not finite, both are 0.

    An adjustment is `token, bias, repeat, subtracted`: the logit gets the bias, is divided by `repeat` (or multiplied,
    if it is negative), and loses `subtracted`. A row of the I32 `bitmasks` has a bit for each token, from the lowest,
    and only tokens whose bit is set may be sampled. A `bitmask` of -1 allows all. Of equal logits, the lower token
    counts as the better.

    The filters apply in the order of `SETTINGS`. Of the tokens that are left, in order of id, the sample is the first
    at which the sum of probabilities exceeds `draw`. A temperature of 0 or less is greedy.
    """
    assert bitmasks.width == -(-logits.width // 32), "the kernels derive a bitmask's length from the vocabulary"
    return node("sample", "I32", (logits.shape[0], 2), logits, settings, adjustments, bitmasks, like=logits)
