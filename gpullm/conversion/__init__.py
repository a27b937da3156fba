"""Making GGUF files: from checkpoints, from other GGUF files, and from whatever a user calls a model."""

from gpullm.conversion.sources import locate

__all__ = ["locate"]
