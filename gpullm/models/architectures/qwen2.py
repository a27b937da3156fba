"""Qwen 1.5, 2 and 2.5, QwQ, and the models that were distilled into them."""

from gpullm.models.architectures.llama import Llama


class Qwen2(Llama):
    """A Llama whose Q, K and V have biases, and whose rope pairs the halves of a head."""

    neox = True


MODEL = Qwen2
