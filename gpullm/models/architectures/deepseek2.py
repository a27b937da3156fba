"""DeepSeek V2, V3 and R1, GLM-4.7-Flash and Kimi K2."""

from gpullm.graph import Tensor, ops
from gpullm.graph.ops.rotary import yarn_magnitude
from gpullm.models.architectures.llama import Llama
from gpullm.models.experts import SIGMOID
from gpullm.models.latent_attention import latent_attention
from gpullm.models.layers import Layer
from gpullm.models.mtp import MtpHead
from gpullm.models.rope import Rope


class DeepSeek2(Llama):
    """Multi-head latent attention, and after a few dense layers a mixture of experts beside shared ones."""

    defaults = {"expert_weights_norm": False}
    mtp = MtpHead

    def prepare(self) -> None:
        settings = self.settings
        # Many files do not name their gating. Only the routers with a sigmoid have a bias.
        if f"blk.{self.layers - 1}.exp_probs_b.bias" in self.weights:
            settings.defaults["expert_gating_func"] = SIGMOID
        # YaRN's correction goes on whole scores, and not only on their rotated part. Its weight is stored as a tenth.
        weight = 10 * max(0, settings.real("rope.scaling.yarn_log_multiplier", 0))
        is_scaled = settings.text("rope.scaling.type", "linear") != "none"
        factor = max(1, settings.real("rope.scaling.factor", 1)) if is_scaled else 1
        self._gain = yarn_magnitude(factor, weight) ** 2
        if weight:
            settings.defaults["rope.scaling.yarn_attn_factor"] = 1.0
        rotated = settings.integer("rope.dimension_count", minimum=2, maximum=1 << 16)
        self._rope = Rope.read(settings, self.weights, rotated, neox=self.neox)

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        return latent_attention(x, layer, self._rope, gain=self._gain)

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.dense_or_mixture(x, ops.swiglu)


MODEL = DeepSeek2
