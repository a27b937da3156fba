"""The batch of tokens that a model's forward pass gets. It hides the KV cache and the attention mask."""

from collections.abc import Callable
from typing import Protocol

from gpullm.graph import Tensor
from gpullm.graph.ops.recurrence import Recurrence
from gpullm.graph.ops.sparse import Selection, Sparsity


class ForwardBatch(Protocol):
    """The inputs of one forward pass, and attention over the KV cache.

    A non-causal model gets batches of whole texts, in which each token attends to all of its own text. A sliding
    window then reaches half of its size to each side.
    """

    tokens: Tensor
    # Only a batch with images or input embeddings has these: `[tokens, 1 + deepstack layers, hidden size]`. They are
    # zero for text, and the other entries of `tokens` are 0.
    vectors: Tensor | None
    positions: Tensor
    output_rows: Tensor  # which tokens need logits or scores
    is_long: bool  # whether its sequences take LongRoPE's long factors

    @property
    def token_types(self) -> Tensor:
        """The token type ids: 1 for the second text of a pair, and otherwise 0."""

    @property
    def is_text(self) -> Tensor:
        """F32 `[tokens, 1]`: 0 for a token that comes with its `vectors`, and otherwise 1."""

    def rope_positions(self, axes: tuple[int, ...]) -> Tensor:
        """Return the positions for a RoPE whose pairs turn by these axes of M-RoPE. In text all axes are the same."""

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        k_shift: Callable[[Tensor, Tensor, bool], Tensor] | None,
        window: int | None = None,
        is_chunked: bool = False,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        sees_whole_images: bool = False,
        cache: str = "",
        selection: Selection | None = None,
    ) -> Tensor:
        """Add `k` and `v` to a layer's KV cache, then attend to the keys that each token may see there.

        `k_shift` updates cached keys when their positions are edited. Without it, positions cannot be edited. `bias`
        is `[tokens, heads, keys]`, as the op `attend` takes it. With `sees_whole_images`,
        an image's tokens also attend to those after them in the same image. If it `is_chunked`, the window does not
        slide, but starts at the last position that is a multiple of its size. A layer that runs more than once gives
        each further `cache` a name. With a `selection`, each token attends only to its part of that.
        """

    def attend_latent(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        latent_size: int,
        *,
        scale: float,
        k_shift: Callable[[Tensor, Tensor, bool], Tensor],
    ) -> Tensor:
        """Do what `attend` does for one KV head whose values are the first `latent_size` columns of its keys (MLA)."""

    def attend_again(self, layer: int, q: Tensor, *, scale: float, softcap: float = 0.0) -> Tensor:
        """Attend to the KV cache of an earlier layer, within its sliding window."""

    def open_cache(self, layer: int, kv_heads: int, head_size: int, *, window: int | None) -> None:
        """Let `attend_again` read the KV cache of a layer that this step does not run."""

    def store_hidden(self, layer: int, x: Tensor, *, only_outputs: bool = False) -> Tensor:
        """Keep a hidden state for each token, or for each output, in the token's slot. Return that write."""

    def previous_hidden(self, layer: int, size: int) -> Tensor:
        """Return the hidden state that is kept for the token before each, or zeros for a sequence's first."""

    def block_members(self, layer: int, k: Tensor, block_size: int) -> Tensor:
        """Cache an indexer's keys of `[tokens, 1, size]`, and return those of each token's block, on a second axis.

        Blocks count from a sequence's start. A token stands in for those of its block that come after it.
        """

    def block_positions(self, block_size: int, axes: tuple[int, ...]) -> Tensor:
        """Return what `rope_positions` does for the first token of each token's block."""

    def select_blocks(self, layer: int, q: Tensor, k: Tensor, sparsity: Sparsity) -> Selection:
        """Cache `k` as the key of each block that a token completes, and select the blocks that score best with `q`."""

    def store_cross(self, layer: int, k: Tensor, v: Tensor, *, has_window: bool) -> None:
        """Store the keys and values for a decoder layer's cross-attention, during the encoder's pass."""

    def attend_cross(self, layer: int, q: Tensor, kv_heads: int, *, scale: float, has_window: bool) -> Tensor:
        """Compute cross-attention over the keys and values that the encoder stored."""

    def text_means(self, x: Tensor) -> Tensor:
        """Return the mean of `[tokens, heads, size]` over each output row's text. The batch must be non-causal."""

    def distances(self, max_distance: int) -> Tensor:
        """Return the relative positions, I32 `[tokens, keys]`.

        Each is the key's position minus the token's, clipped to ±`max_distance`, plus `max_distance`.
        """

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        """Return a recurrent state of this shape, which each sequence carries between tokens. One op may use it."""
