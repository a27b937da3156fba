"""Gemma 3."""

from gpullm.graph import Tensor, ops
from gpullm.vision.layers import Grid, VisionScope
from gpullm.vision.projector import EMBEDDING_MARK, Layout, Projector

_START, _END = "<start_of_image>", "<end_of_image>"


class Gemma3(Projector):
    """SigLIP over an image that is stretched to a square, with average pooling and a linear projection."""

    defaults = {"image_resize_algo": "bilinear"}
    architectures = ("gemma3",)
    placeholder = _START
    special_tokens = (_START, _END)

    def prepare(self) -> None:
        self.merge = self.settings.integer("projector.scale_factor", 4, maximum=64)
        self._side = self.square_tokens()
        self.tile_tokens = range(self._side**2, self._side**2 + 1)

    def layout(self, width: int, height: int) -> Layout:
        return Layout(f"\n\n{_START}{EMBEDDING_MARK * self._side**2}{_END}\n\n", [Grid(self._side, self._side)])

    def forward(self, top: VisionScope) -> list[Tensor]:
        x = top.rms_norm(top.batch.pooled(self.siglip(top)), "mm.soft_emb_norm")
        matrix = top.table("mm.input_projection.weight", x.width, self.model.hidden_size, transposed=True)
        return [ops.mul_mat(matrix, x)]


PROJECTOR = Gemma3
