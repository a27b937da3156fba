"""Run GGUF language models from Python, on NVIDIA GPUs and on CPUs."""

from gpullm.engine import Chunk, Completion, Timings, Usage
from gpullm.errors import ContextOverflowError, DeviceError, Error, ModelError, UnsupportedError
from gpullm.llm import LLM, TokenSequence
from gpullm.sampling import SamplingParams
from gpullm.tokenizers import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "DeviceError",
    "Error",
    "ModelError",
    "SamplingParams",
    "Timings",
    "TokenSequence",
    "Tokenizer",
    "UnsupportedError",
    "Usage",
]
