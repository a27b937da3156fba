"""From logits to the next token."""

from gpullm.sampling.params import SamplingParams
from gpullm.sampling.sampler import CommonChain, Sampler, Samplers

__all__ = ["CommonChain", "Sampler", "Samplers", "SamplingParams"]
