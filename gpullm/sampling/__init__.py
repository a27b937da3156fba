"""The sampling of the next token from a model's logits."""

from gpullm.sampling.params import SamplingParams
from gpullm.sampling.sampler import DeviceSampling, Sampler, Samplers

__all__ = ["DeviceSampling", "Sampler", "Samplers", "SamplingParams"]
