"""Writing GGUF files, from Hugging Face checkpoints or other GGUF files, and resolving model names to them."""

from gpullm.conversion.sources import locate

__all__ = ["locate"]
