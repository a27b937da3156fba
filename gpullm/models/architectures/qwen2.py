"""Qwen 1.5, 2 and 2.5, QwQ, and the models that were distilled into them."""

from gpullm.models.architectures.llama import Llama


class Qwen2(Llama):
    """A Llama with biases on Q, K and V, and NeoX-style RoPE."""

    neox = True


MODEL = Qwen2
