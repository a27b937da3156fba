"""The batch of tokens that a model's forward pass gets. It hides the KV cache, and who may attend to whom."""

from collections.abc import Callable
from typing import Protocol

from gpullm.graph import Tensor
from gpullm.graph.ops.recurrence import Recurrence


class ForwardBatch(Protocol):
    """The inputs of one forward pass, and attention over the cache.

    A model that is not causal gets batches of whole texts, in which each token sees all of its own text.
    """

    tokens: Tensor
    vectors: Tensor | None  # if given, these stand in for the tokens' embeddings
    positions: Tensor
    output_rows: Tensor  # which tokens need logits or scores
    is_long: bool  # whether its sequences take LongRoPE's long factors

    @property
    def token_types(self) -> Tensor:
        """The token type ids: 1 for the second text of a pair, and otherwise 0."""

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
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Add `k` and `v` to a layer's KV cache, then attend to all that each token may see there.

        `k_shift` is how these keys change when their positions are edited. Without it they cannot be. `bias` is
        `[tokens, heads, keys]`, with the keys as `distances` has them.
        """

    def attend_again(self, layer: int, q: Tensor, *, scale: float, softcap: float = 0.0) -> Tensor:
        """Attend to the KV cache of an earlier layer, within its window."""

    def store_cross(self, layer: int, k: Tensor, v: Tensor, *, has_window: bool) -> None:
        """In an encoder's pass, store the keys and values for a decoder layer's cross-attention."""

    def attend_cross(self, layer: int, q: Tensor, kv_heads: int, *, scale: float, has_window: bool) -> Tensor:
        """Attend to what the encoder stored."""

    def distances(self, farthest: int) -> Tensor:
        """Return I32 `[tokens, keys]`: a key's position less the token's, clipped to ±`farthest`, plus `farthest`."""

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        """Return a state of this shape that each sequence carries from token to token, for one op to use."""
