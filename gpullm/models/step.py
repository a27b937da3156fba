"""A batch of tokens, as a model sees it. The caches, and who may attend to whom, are hidden behind its methods."""

from collections.abc import Callable
from typing import Protocol

from gpullm.graph import Tensor
from gpullm.graph.ops.recurrence import Recurrence


class Step(Protocol):
    """A model that is not causal gets steps of whole texts, in which each token sees all of its own text."""

    tokens: Tensor
    vectors: Tensor | None  # if given, these stand in for the tokens' embeddings
    positions: Tensor
    output_rows: Tensor  # which tokens need logits or scores
    is_long: bool  # whether its sequences take LongRoPE's long factors

    @property
    def segments(self) -> Tensor:
        """1 for the second text of a pair, and otherwise 0."""

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        turn: Callable[[Tensor, Tensor, bool], Tensor] | None,
        window: int | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Add `k` and `v` to a layer's cache, then attend to all that each token may see there.

        `turn` is how these keys change when their positions are edited. Without it they cannot be. All of a model's
        windows have one size. `bias` is `[tokens, heads, keys]`, with the keys as `distances` has them.
        """

    def attend_again(self, layer: int, q: Tensor, *, scale: float, softcap: float = 0.0) -> Tensor:
        """Attend to the cache of an earlier layer, within its window."""

    def store_source(self, layer: int, k: Tensor, v: Tensor) -> None:
        """In an encoder's step, keep what a layer of the decoder is to attend to. The heads are as that layer's own."""

    def attend_source(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        """Attend to what the encoder stored, after the layer's own `attend`."""

    def distances(self, most: int) -> Tensor:
        """I32 `[tokens, keys]`: a key's position less the token's, clipped to `most` either way, plus `most`."""

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        """A state of this shape that each sequence carries from token to token, for one op to use."""
