"""Gemma 4's unified models, which have no vision encoder."""

from gpullm.graph import Tensor, ops
from gpullm.vision.layers import VisionScope
from gpullm.vision.projectors.gemma4v import Gemma4Base

_EPSILON = 1e-5  # of the layer norms. The file's is that of the RMS norm.


class Gemma4Unified(Gemma4Base):
    """A linear embedding of all the pixels of a token, with its position."""

    def prepare(self) -> None:
        super().prepare()
        self.patch_size, self.merge = self.token_pixels, 1

    def forward(self, top: VisionScope) -> list[Tensor]:
        def norm(x: Tensor, number: int) -> Tensor:
            return top.affine(ops.norm(x, epsilon=_EPSILON), f"v.patch_norm.{number}")

        x = norm(top.linear(norm(top.batch.pixels, 1), "v.patch_embd"), 2)
        return [self.project(norm(self.positioned(x, top), 3), top)]


PROJECTOR = Gemma4Unified
