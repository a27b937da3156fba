"""From logits to the next token."""

from gpullm.sampling.params import SamplingParams
from gpullm.sampling.sampler import DeviceSampling, Sampler, Samplers

__all__ = ["DeviceSampling", "Sampler", "Samplers", "SamplingParams"]
