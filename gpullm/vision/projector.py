"""The base class of every projector: how an image is resized and written in a prompt, and the encoder's graph."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import ProjectorFile, fingerprint
from gpullm.graph import Tensor, constant, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.ops.rotary import rope_frequencies
from gpullm.models import Model
from gpullm.models.settings import Settings
from gpullm.models.weights import Weights
from gpullm.tokenizers.sealing import HOLE
from gpullm.vision.layers import Grid, PatchBatch, VisionScope, siglip_block

if TYPE_CHECKING:
    from PIL.Image import Image

EMBEDDING_MARK = HOLE
"""The character that stands for one embedding in a `Layout`."""

_AUDIO = "a.", "mm.a."
_FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}  # by Pillow's numbers

_T = TypeVar("_T")


class Layout(NamedTuple):
    """An image as a prompt has it."""

    text: str  # with special tokens written out, and an `EMBEDDING_MARK` for each embedding
    tiles: list[Grid]  # the tokens of each pass of the encoder, in the order of the marks


class Projector(ABC):
    """A vision encoder with its projection into a text model's embeddings. It knows no device or weight format."""

    defaults: ClassVar[Mapping[str, object]] = {}  # for keys under `clip.vision.` that its files may leave out
    architectures: ClassVar[tuple[str, ...]]  # of the text models that it works with
    placeholder: ClassVar[str]  # what the chat template writes for an image
    special_tokens: ClassVar[tuple[str, ...]]  # in its layouts, each of which the vocabulary must have

    # These are set by `prepare`.
    merge: int  # the patches along one side of a token
    tile_tokens: range  # how many tokens one tile may have

    digest = ""  # a hash of all the weights, which the loader computes

    def __init__(self, file: ProjectorFile, model: Model, max_tokens: int | None) -> None:
        self.metadata, self.model, self.max_tokens = file.metadata, model, max_tokens
        self.settings = Settings(file.metadata, self.defaults, stem="clip.vision")
        self.weights = Weights(file, "the projector's metadata, or the text model's")
        self.weights.skip(*_AUDIO)
        self._fingerprint, self._constants = fingerprint(file, file.metadata), dict[str, Tensor]()
        if model.architecture not in self.architectures:
            raise ModelError(f"this projector is for {' or '.join(self.architectures)}, not for {model.architecture}")
        if (size := self.settings.integer("projection_dim", model.hidden_size)) != model.hidden_size:
            raise ModelError(f"this projector is for a model with a hidden size of {size}, not {model.hidden_size}")
        self.patch_size = self.settings.integer("patch_size", maximum=256)
        self.hidden_size = self.settings.integer("embedding_length")
        mean, deviation = (self.metadata.numbers(f"clip.vision.image_{key}", 3, 0.5) for key in ("mean", "std"))
        if not (np.isfinite([mean, deviation]).all() and min(deviation) > 0):
            raise ModelError("clip.vision.image_mean must be finite, and clip.vision.image_std above zero")
        self._mean, self._deviation = (np.array(values, np.float32)[:, None, None] for values in (mean, deviation))
        self._filter = self.choice("image_resize_algo", _FILTERS, "bicubic")
        self.prepare()
        if max_tokens and max_tokens < self.tile_tokens[0]:
            raise ValueError(f"image_max_tokens is {max_tokens}, and this model needs {self.tile_tokens[0]} at least")

    @property
    def token_pixels(self) -> int:
        """The pixels along one side of a token."""
        return self.patch_size * self.merge

    @property
    def identity(self) -> str:
        """A hash of all that an image's embeddings depend on, apart from the image."""
        return hashlib.sha256(f"{self._fingerprint} {self.digest} {self.max_tokens}".encode()).hexdigest()

    def graph(self, tokens: int) -> tuple[PatchBatch, list[Tensor]]:
        """Build the graph for a tile of up to so many tokens. This checks the tensors against the metadata."""
        batch = PatchBatch(tokens, self.merge, self.patch_size)
        outputs = self.forward(VisionScope(self.settings, self.weights, (), 0, batch=batch))
        if len(outputs) != 1 + self.model.deepstack_layers:
            layers = self.model.deepstack_layers
            raise ModelError(f"this projector has {len(outputs) - 1} deepstack layers, and the text model {layers}")
        self.weights.refuse_unused()
        return batch, outputs

    def patches(self, tile: "Image") -> tuple[np.ndarray, Grid]:
        """Return a tile's normalized patches, each by channel, row and column, and their grid."""
        size = self.patch_size
        grid = Grid(tile.height // size, tile.width // size)
        levels = np.asarray(tile).reshape(grid.rows, size, grid.columns, size, 3).transpose(0, 2, 4, 1, 3)
        values = (levels.astype(np.float32, order="C") / 255 - self._mean) / self._deviation
        return values.reshape(grid.size, -1), grid

    # What each projector defines.

    @abstractmethod
    def prepare(self) -> None:
        """Read and check its settings, and set `merge` and `tile_tokens`."""

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """Return how an image of this size is written in a prompt."""

    def tiles(self, picture: "Image") -> "list[Image]":
        """Resize and cut an RGB image into the tiles of its layout, as the model's processor does. Most have one."""
        (grid,) = self.layout(*picture.size).tiles
        return [self.resized(picture, grid.columns * self.token_pixels, grid.rows * self.token_pixels)]

    @abstractmethod
    def forward(self, top: VisionScope) -> list[Tensor]:
        """Return a tile's embeddings, and then those for any deepstack layers, each `[tokens, text hidden size]`."""

    # Building blocks for those.

    def choice(self, key: str, choices: Mapping[str, _T], default: str) -> _T:
        """Read a setting that names one of the `choices`, and return what it names."""
        if (name := self.settings.text(key, default)) not in choices:
            raise UnsupportedError(f"{self.settings.name(key)} is {name!r:.80}; the choices are {', '.join(choices)}")
        return choices[name]

    def resized(self, picture: "Image", width: int, height: int) -> "Image":
        """Resize an image with the processor's filter."""
        return picture.resize((width, height), self._filter)

    def constant(self, name: str, values: Callable[[], np.ndarray]) -> Tensor:
        """Return an F32 leaf that is computed once, so that all graphs share it and only the first reads the file."""
        if name not in self._constants:
            self._constants[name] = constant(values().astype(np.float32), name=name, layer=0)
        return self._constants[name]

    def embed_patches(self, top: VisionScope, pixels: Tensor, kernels: Sequence[str] = ("weight",)) -> Tensor:
        """Apply the patch embedding: a convolution whose stride is its size, which is one matmul.

        A convolution over several frames has a kernel for each. An image is every frame, so they are summed.
        """

        def summed() -> np.ndarray:
            shape = self.hidden_size, 3, self.patch_size, self.patch_size
            return np.sum([self.weights.values(f"v.patch_embd.{name}", *shape) for name in kernels], axis=0)

        kernel = self.constant("v.patch_embd.weight", lambda: summed().reshape(self.hidden_size, -1))
        return top.biased(ops.mul_mat(kernel, pixels), "v.patch_embd")

    def rope_frequencies(self, top: VisionScope, base: float, *, alternate: bool = False) -> Tensor:
        """Return the frequencies of a 2-D RoPE, first for one axis and then for the other.

        Each axis has every second frequency of a plain RoPE: the same ones, or if they `alternate`, one half each.
        """
        if top.head_size % 4:
            raise ModelError(f"2-D RoPE needs a head size that is a multiple of 4, not {top.head_size}")
        plain = rope_frequencies(top.head_size, self.metadata.positive("clip.rope.freq_base", base), 1, 0)
        return self.constant("rope frequencies", lambda: np.concatenate([plain[::2], plain[int(alternate) :: 2]]))

    def blocks(self, top: VisionScope, kind: type[VisionScope] = VisionScope) -> Iterator[VisionScope]:
        """Yield the scope of each block."""
        for index in range(self.settings.integer("block_count", maximum=1024)):
            yield kind(self.settings, self.weights, (), 0, f"v.blk.{index}.", batch=top.batch)

    def siglip(self, top: VisionScope) -> Tensor:
        """Run SigLIP, whose tiles are squares of one size, with a learned embedding for each patch's place."""
        patches = (self.settings.integer("image_size") // self.patch_size) ** 2
        places = top.batch.per_patch("I32", lambda grid: np.arange(grid.size))
        table = top.table("v.position_embd.weight", patches, self.hidden_size)
        x = self.embed_patches(top, top.batch.pixels) + stored_rows(table, places)
        for layer in self.blocks(top):
            x = siglip_block(x, layer)
        return top.layer_norm(x, "v.post_ln")

    def square_tokens(self) -> int:
        """Return the tokens along one side of a square tile of `image_size`."""
        side, rest = divmod(self.settings.integer("image_size", maximum=8192), self.token_pixels)
        if rest:
            raise ModelError(f"{self.settings.name('image_size')} is not a whole number of tokens")
        return side
