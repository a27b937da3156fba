"""A loss and an optimiser, made of other ops."""

from gpullm.graph.ops import checks
from gpullm.graph.ops.elementwise import apply, exp, log, relu, scale, sqr, sqrt
from gpullm.graph.ops.elementwise import step as is_positive
from gpullm.graph.ops.rows import max_rows, sum, sum_rows
from gpullm.graph.ops.views import floats
from gpullm.graph.tensor import Tensor


def cross_entropy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean over rows of `-sum(labels * log_softmax(logits))`, as `[1]`. The labels are probabilities."""
    logits, labels = floats("cross_entropy_loss", logits), floats("cross_entropy_loss", labels)
    if logits.shape != labels.shape:
        raise ValueError(f"cross_entropy_loss: the shapes of {logits} and {labels} differ")
    shifted = logits - max_rows(logits)
    terms = labels * (log(sum_rows(exp(shifted))) - shifted)
    # A label of zero counts for nothing, even against a logit of minus infinity.
    return scale(sum(relu(apply("hide", terms, 1 - is_positive(labels)))), 1 / logits.rows)


def opt_step_adamw(
    weights: Tensor,
    gradients: Tensor,
    first_moments: Tensor,
    second_moments: Tensor,
    *,
    step: int,
    learning_rate: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Take one AdamW step, and return the new weights, first moments and second moments. `step` counts from 1."""
    op = "opt_step_adamw"
    weights, gradients, first, second = (floats(op, x) for x in (weights, gradients, first_moments, second_moments))
    if not weights.shape == gradients.shape == first.shape == second.shape:
        raise ValueError(f"{op}: the shapes of {weights}, {gradients}, {first} and {second} differ")
    step, rate = checks.integer(op, "step", step), checks.real(op, "learning_rate", learning_rate, 0)
    beta1, beta2 = checks.real(op, "beta1", beta1, 0, 1 - 1e-9), checks.real(op, "beta2", beta2, 0, 1 - 1e-9)
    epsilon, decay = checks.real(op, "epsilon", epsilon, 0), checks.real(op, "weight_decay", weight_decay, 0)
    first = first * beta1 + gradients * (1 - beta1)
    second = second * beta2 + sqr(gradients) * (1 - beta2)
    direction = first / scale(sqrt(second), (1 - beta2**step) ** -0.5, epsilon)
    return weights * (1 - rate * decay) - direction * (rate / (1 - beta1**step)), first, second
