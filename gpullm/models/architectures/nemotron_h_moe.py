"""Nemotron 3 Nano and Super."""

from gpullm.graph import Tensor
from gpullm.models.architectures.nemotron_h import NemotronH, squared_relu
from gpullm.models.experts import SIGMOID
from gpullm.models.layers import Layer
from gpullm.models.mtp import MtpHead


class NemotronHMoe(NemotronH):
    """A Nemotron-H with sigmoid-routed experts, which may work in a smaller latent space, and a shared expert."""

    defaults = {"expert_gating_func": SIGMOID, "expert_weights_norm": False}
    mtp = MtpHead

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        if layer.index < self.layers:
            return super().block(x, layer)
        # The MTP head is two layers, which GGUF has as one block.
        x = x + self.attention(layer.rms_norm(x, "attn_norm"), layer)
        return x + self.feed_forward(layer.rms_norm(x, "post_attention_norm"), layer)

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        router, latent_size = layer.router(x), self.settings.integer("moe_latent_size", 0, minimum=0)
        latent = layer.linear(x, "ffn_latent_down", latent_size) if latent_size else x
        routed = router.mix(layer.ungated(latent, squared_relu, "_exps", layer.expert_size, router.route))
        routed = layer.linear(routed, "ffn_latent_up") if latent_size else routed
        return routed + layer.ungated(x, squared_relu, "_shexp", layer.shared_expert_size)


MODEL = NemotronHMoe
