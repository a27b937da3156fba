"""The router of a mixture of experts (MoE), which chooses each token's experts and weighs their results.

An architecture states in its `defaults` whichever of these keys its files leave out:

| Key | Default | |
| --- | --- | --- |
| `expert_gating_func` | 1 | `SOFTMAX` or `SIGMOID` turns the scores into probabilities |
| `expert_weights_norm` | True | The chosen experts' probabilities are divided by their sum |
| `expert_weights_scale` | 1 | And then multiplied by this |
| `expert_group_count`, `expert_group_used_count` | 1 | Only the experts in the best groups may be chosen |

The tensor `exp_probs_b.bias`, if there is one, is added to the probabilities for the choice, and not for the weights.
"""

from gpullm.errors import ModelError, UnsupportedError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.routing import MAX_GROUPS, Gating, mix_experts, select_experts
from gpullm.models.scope import Route, WeightScope

SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3
"""The values of `expert_gating_func`."""


class Router:
    """One layer's routing of a step's tokens. `route` has the experts that it chose."""

    def __init__(self, layer: WeightScope, scores: Tensor) -> None:
        """Choose experts by `scores`, which is `[tokens, experts]`."""
        self._scores, self._settings = scores, layer.settings
        settings, experts, key = layer.settings, scores.width, "expert_gating_func"
        function = settings.integer(key, 0, minimum=0) or settings.defaults.get(key, SOFTMAX)
        if function not in (SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN):
            raise UnsupportedError(f"{settings.name(key)} is {function}; gpullm has softmax (1, 3) and sigmoid (2)")
        self._gating: Gating = "sigmoid" if function == SIGMOID else "softmax"
        self._normalizes = settings.flag("expert_weights_norm", True) or function == SOFTMAX_OF_CHOSEN
        groups, used_groups = self._groups(experts)
        ids = select_experts(
            scores,
            settings.integer("expert_used_count", maximum=experts // groups * used_groups, at=layer.index),
            gating="none" if function == SOFTMAX_OF_CHOSEN else self._gating,
            bias=layer.table("exp_probs_b.bias", experts) if layer.has("exp_probs_b", "bias") else None,
            groups=groups,
            used_groups=used_groups,
        )
        self.route = Route(experts, ids)

    def mix(self, results: Tensor) -> Tensor:
        """Return the weighted sum of the experts' `results`, which are `[tokens, used, width]`."""
        return mix_experts(
            results, self._scores, self.route.ids, gating=self._gating, normalizes=self._normalizes, scale=self._scale
        )

    def weigh_inputs(self, x: Tensor) -> Tensor:
        """Return `x` times each chosen expert's weight, `[tokens, used, width]`. `add_up` then takes `mix`'s place."""
        if self._gating != "sigmoid" or self._normalizes:
            raise UnsupportedError(f"{self._settings.architecture} needs sigmoid gating without normalized weights")
        chosen = ops.get_rows(ops.reshape(self._scores, *self._scores.shape, 1), self.route.ids)
        return ops.reshape(x, x.rows, 1, -1) * ops.scale(ops.sigmoid(chosen), self._scale)

    def add_up(self, results: Tensor) -> Tensor:
        """Return the plain sum of the experts' `results`."""
        return mix_experts(results, self._scores, self.route.ids, gating="none", normalizes=False)

    @property
    def _scale(self) -> float:
        return self._settings.real("expert_weights_scale", 0) or 1.0

    def _groups(self, experts: int) -> tuple[int, int]:
        """Return the number of groups, and how many of them a token may use."""
        key = "expert_group_count"
        if (groups := self._settings.integer(key, 0, minimum=0, maximum=MAX_GROUPS)) <= 1:
            return 1, 1
        if experts % groups or experts == groups:
            raise ModelError(
                f"{self._settings.name(key)} is {groups}, which makes no equal groups of {experts} experts"
            )
        return groups, self._settings.integer("expert_group_used_count", maximum=groups)
