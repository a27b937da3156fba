"""The CPU's launchers for the kernels that choose experts and sum their results."""

from gpullm.backends.cpu.operands import array, length, repeating, tasks
from gpullm.backends.protocol import Operand
from kernels_cpu.team import Arguments, Launch


def select_experts(
    threads: int,
    output: Operand,
    scores: Operand,
    bias: Operand | None = None,
    *,
    is_sigmoid: bool,
    groups: int,
    used_groups: int,
) -> Launch:
    """Return the launch that chooses each token's experts."""
    experts, used = scores.tensor.width, output.tensor.width
    operands: Arguments = array(output), array(scores), *repeating(bias, scores), length(output)
    arguments, count = (*operands, experts, used, int(is_sigmoid), groups, used_groups), 8 * scores.tensor.size
    return Launch("routing.select_experts", arguments, tasks(threads, count), scratch_bytes=12 * experts + 8 * groups)


def mix_experts(
    threads: int,
    output: Operand,
    results: Operand,
    scores: Operand,
    ids: Operand,
    addend: Operand | None = None,
    *,
    gating: str,
    normalizes: bool,
    scale: float,
) -> Launch:
    """Return the launch that sums each token's experts, with the residual if that was fused."""
    (_, used, width), experts = results.tensor.shape, scores.tensor.width
    operands: Arguments = *map(array, (output, results, scores, ids)), *repeating(addend, scores), length(output)
    weighting = int(gating == "softmax"), int(gating == "sigmoid"), int(normalizes), scale
    arguments, count = (*operands, experts, used, width, *weighting), tasks(threads, results.tensor.size)
    return Launch("routing.mix_experts", arguments, count, scratch_bytes=4 * (used + experts))
