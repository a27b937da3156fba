"""Run GGUF language models from Python, on NVIDIA GPUs and on CPUs."""

from gpullm import ops
from gpullm.backends import DeviceInfo, devices
from gpullm.chat import Chat, ToolCall
from gpullm.engine import Activity, Chunk, Completion, DevicePlan, Timings, TokenLogprob, Usage
from gpullm.errors import CancelledError, ContextOverflowError, DeviceError, Error, ModelError, UnsupportedError
from gpullm.llm import LLM
from gpullm.models import Adapter
from gpullm.sampling import SamplingParams
from gpullm.sequence import TokenSequence
from gpullm.tokenizers import Infill, Tokenizer
from gpullm.version import __version__ as __version__

__all__ = [
    "LLM",
    "Activity",
    "Adapter",
    "CancelledError",
    "Chat",
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "DeviceError",
    "DeviceInfo",
    "DevicePlan",
    "Error",
    "Infill",
    "ModelError",
    "SamplingParams",
    "Timings",
    "TokenLogprob",
    "TokenSequence",
    "Tokenizer",
    "ToolCall",
    "UnsupportedError",
    "Usage",
    "devices",
    "ops",
]
