"""EmbeddingGemma."""

from gpullm.models.architectures.gemma3 import Gemma3
from gpullm.models.weights import EMBEDDING


class GemmaEmbedding(Gemma3):
    """A Gemma 3 made an encoder: attention is bidirectional, and a sliding window is centered on its token."""

    defaults = Gemma3.defaults | {"attention.causal": False}
    has_non_causal_images = False

    def embedding_layer(self) -> int:
        """Place the embedding first, since no LM head runs."""
        return EMBEDDING


MODEL = GemmaEmbedding
