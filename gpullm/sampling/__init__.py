"""From logits to the next token."""

from gpullm.sampling.params import SamplingParams
from gpullm.sampling.sampler import CommonChain, Constraint, Sampler, Samplers

__all__ = ["CommonChain", "Constraint", "Sampler", "Samplers", "SamplingParams"]
