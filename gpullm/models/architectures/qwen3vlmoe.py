"""Qwen3-VL's MoE text models."""

from gpullm.models.architectures.qwen3moe import Qwen3Moe
from gpullm.models.architectures.qwen3vl import Qwen3Vl


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    """A Qwen3-VL in which every feed-forward is a mixture of experts."""


MODEL = Qwen3VlMoe
