"""LFM2-8B-A1B and LFM2-24B-A2B."""

from gpullm.models.architectures.lfm2 import Lfm2


class Lfm2Moe(Lfm2):
    """An LFM2 whose feed-forwards, after the first few, are mixtures of experts with sigmoid routing and a bias."""


MODEL = Lfm2Moe
