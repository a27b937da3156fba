"""sentence-transformers' `Dense` modules, which turn a text's pooled vector into its embedding."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpullm.models.settings import Settings
from gpullm.models.weights import Weights

FIRST_NUMBER = 2
"""The tensors are `dense_2`, `dense_3` and so on, since the model and its pooling are the modules before them."""

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray] | None] = {
    "identity": None,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2,
}
"""By the lower-case names of torch's classes, which are the values of the keys `dense_N_activation`."""


class Dense(NamedTuple):
    """A linear layer and its activation. It runs on the host, as pooling does, and once for a whole text."""

    weight: np.ndarray  # `[outputs, inputs]`
    bias: np.ndarray
    activation: Callable[[np.ndarray], np.ndarray] | None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y: np.ndarray = x @ self.weight.T + self.bias
        return self.activation(y) if self.activation else y


def read_dense(settings: Settings, weights: Weights, size: int) -> list[Dense]:
    """Return a file's modules in order, for vectors of this size. One with no activation is folded into the next."""
    modules, number = list[Dense](), FIRST_NUMBER
    while f"{(name := f'dense_{number}')}.weight" in weights:
        outputs = weights.rows(f"{name}.weight")
        scale = weights.values(f"{name}.scale", 1) if f"{name}.scale" in weights else np.float32(1)
        weight = weights.values(f"{name}.weight", outputs, size) * scale  # which also copies it out of the file
        bias = np.zeros(outputs, np.float32)
        bias += weights.values(f"{name}.bias", outputs) if f"{name}.bias" in weights else 0
        if modules and not modules[-1].activation:
            earlier = modules.pop()
            weight, bias = weight @ earlier.weight, weight @ earlier.bias + bias
        modules.append(Dense(weight, bias, settings.choice(f"{name}_activation", ACTIVATIONS, "identity")))
        size, number = outputs, number + 1
    return modules
