"""From logits to the next token."""

from gpullm.sampling.params import SamplingParams
from gpullm.sampling.sampler import Sampler

__all__ = ["Sampler", "SamplingParams"]
