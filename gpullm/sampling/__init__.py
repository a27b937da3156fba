"""The sampling of the next token from a model's logits."""

from gpullm.sampling.params import SamplingParams
from gpullm.sampling.sampler import DeviceSampling, Sampler, SamplerFactory

__all__ = ["DeviceSampling", "Sampler", "SamplerFactory", "SamplingParams"]
