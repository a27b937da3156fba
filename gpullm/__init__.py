"""Run GGUF language models from Python, on NVIDIA GPUs and on CPUs."""

from gpullm import ops
from gpullm.backends import DeviceInfo, devices
from gpullm.engine import Chunk, Completion, DevicePlan, Timings, Usage
from gpullm.errors import CancelledError, ContextOverflowError, DeviceError, Error, ModelError, UnsupportedError
from gpullm.llm import LLM, TokenSequence
from gpullm.sampling import SamplingParams
from gpullm.tokenizers import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CancelledError",
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "DeviceError",
    "DeviceInfo",
    "DevicePlan",
    "Error",
    "ModelError",
    "SamplingParams",
    "Timings",
    "TokenSequence",
    "Tokenizer",
    "UnsupportedError",
    "Usage",
    "devices",
    "ops",
]
