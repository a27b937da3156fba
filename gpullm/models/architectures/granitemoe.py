"""Granite 3's MoE models."""

from gpullm.models.architectures.granite import Granite


class GraniteMoe(Granite):
    """A Granite whose feed-forwards are mixtures of experts, with or without a shared one."""


MODEL = GraniteMoe
