"""Idefics 3 and SmolVLM."""

import math

from PIL.Image import Image

from gpullm.graph import Tensor
from gpullm.models.layers import join_heads
from gpullm.vision.layers import Grid, VisionScope
from gpullm.vision.projector import EMBEDDING_MARK, Layout, Projector

_EDGE, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


class Idefics3(Projector):
    """SigLIP over square tiles of an image and an overview of it, with a pixel shuffle and a linear projection."""

    defaults = {"image_resize_algo": "lanczos"}
    architectures = ("llama",)
    placeholder = "<image>"
    special_tokens = (_EDGE,)

    def prepare(self) -> None:
        self.merge = self.settings.integer("projector.scale_factor", 2, maximum=64)
        self._side, self._tile = self.square_tokens(), self.settings.integer("image_size")
        self.tile_tokens = range(self._side**2, self._side**2 + 1)
        self._longest = min(self.settings.integer("preproc_image_size", 4 * self._tile), _LONGEST_EDGE)
        self._splits = self.settings.flag("image_splitting", True)

    def layout(self, width: int, height: int) -> Layout:
        grid, embeddings = self._sizes(width, height)[1], EMBEDDING_MARK * self._side**2
        text = f"{_EDGE}{_OVERVIEW}{embeddings}{_EDGE}"
        if grid.size == 1:
            return Layout(text, [Grid(self._side, self._side)])
        rows = (
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{embeddings}" for column in range(grid.columns))
            for row in range(grid.rows)
        )
        return Layout("\n".join([*rows, "", text]), [Grid(self._side, self._side)] * (grid.size + 1))

    def tiles(self, picture: Image) -> list[Image]:
        (size, grid), side = self._sizes(*picture.size), self._tile
        whole = self.resized(self.resized(picture, *size), grid.columns * side, grid.rows * side)
        corners = (grid.coordinates() * side).tolist() if grid.size > 1 else []
        crops = [whole.crop((left, top, left + side, top + side)) for top, left in corners]
        return [*crops, self.resized(whole, side, side)]

    def forward(self, top: VisionScope) -> list[Tensor]:
        return [top.linear(join_heads(top.batch.merged(self.siglip(top))), "mm.model.fc", self.model.hidden_size)]

    def _sizes(self, width: int, height: int) -> tuple[tuple[int, int], Grid]:
        """Return the size that an image is first scaled to, and the grid of tiles that it is then stretched over."""
        longest = self._longest
        while True:
            shorter = _other_side(longest, width, height)
            shorter = max(1, shorter + shorter % 2)
            size = (longest, shorter) if width >= height else (shorter, longest)
            if not self._splits:
                return size, Grid(1, 1)
            long_tiles = math.ceil(max(size) / self._tile)
            short_tiles = max(1, math.ceil(_other_side(long_tiles * self._tile, *size) / self._tile))
            grid = Grid(short_tiles, long_tiles) if size[0] >= size[1] else Grid(long_tiles, short_tiles)
            if grid.size == 1 or (grid.size + 1) * self._side**2 <= (self.max_tokens or math.inf):
                return size, grid
            longest = (long_tiles - 1) * self._tile


def _other_side(longest: int, width: int, height: int) -> int:
    """Return the shorter side that keeps the aspect ratio, with the rounding errors that the processor makes."""
    return int(longest / (width / height)) if width >= height else int(longest * (width / height))


PROJECTOR = Idefics3
