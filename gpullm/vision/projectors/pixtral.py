"""Pixtral, and Mistral 3, which adds a patch merger to it."""

import math

from gpullm.graph import Tensor, ops
from gpullm.models.layers import join_heads
from gpullm.vision.layers import COLUMN, ROW, Grid, VisionScope
from gpullm.vision.projector import EMBEDDING_MARK, Layout, Projector

_BREAK, _END = "[IMG_BREAK]", "[IMG_END]"
_ACTIVATIONS = {"gelu": ops.gelu_erf, "gelu_pytorch_tanh": ops.gelu, "silu": ops.silu}
_GATES = {"gelu": ops.geglu_erf, "gelu_pytorch_tanh": ops.geglu, "silu": ops.swiglu}


class Pixtral(Projector):
    """A ViT with 2-D RoPE over an image of any shape. In the prompt, a token ends each row."""

    architectures = ("llama", "mistral3")
    placeholder = "[IMG]"
    special_tokens = (_BREAK, _END)

    def prepare(self) -> None:
        self.weights.skip("v.token_embd.img_break")  # a copy of the text model's
        self.merge = self.settings.integer("spatial_merge_size", 1, maximum=64)
        self._longest = self.settings.integer("preproc_image_size", self.settings.integer("image_size"), maximum=8192)
        most = math.ceil(self._longest / self.token_pixels) ** 2
        self.tile_tokens = range(1, min(most, self.max_tokens or most) + 1)

    def layout(self, width: int, height: int) -> Layout:
        longest, unit = self._longest, self.token_pixels
        while True:
            ratio = max(1, max(width, height) / longest)
            grid = Grid(*(max(1, math.ceil(int(side / ratio) / unit)) for side in (height, width)))
            if grid.size in self.tile_tokens:
                return Layout(_BREAK.join([EMBEDDING_MARK * grid.columns] * grid.rows) + _END, [grid])
            longest = (max(grid) - 1) * unit

    def forward(self, top: VisionScope) -> list[Tensor]:
        gate = self.choice("activation", _GATES, "gelu" if self.metadata.flag("clip.use_gelu", False) else "silu")
        rope = top.batch.rope(self.rope_frequencies(top, 10000, alternate=True), (ROW, COLUMN), neox=False)
        x = top.rms_norm(self.embed_patches(top, top.batch.pixels), "v.pre_ln")
        for layer in self.blocks(top):
            q, k, v = layer.qkv(layer.rms_norm(x, "ln1"))
            x = x + layer.attend(rope(q), rope(k), v)
            x = x + layer.gated_mlp(layer.rms_norm(x, "ln2"), gate)
        if self.merge > 1 or top.has("mm.patch_merger"):
            epsilon = self.settings.positive("projector.layer_norm_epsilon", top.epsilon)
            x = top.affine(ops.rms_norm(x, epsilon=epsilon), "mm.input_norm")
            x = top.linear(join_heads(ops.transpose(top.batch.merged(x))), "mm.patch_merger")
        activation, size = self.choice("projector.activation", _ACTIVATIONS, "gelu"), self.model.hidden_size
        return [top.linear(activation(top.linear(x, "mm.1", size)), "mm.2", size)]


PROJECTOR = Pixtral
