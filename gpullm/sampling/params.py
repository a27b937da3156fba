"""What a request may say about how to generate."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpullm.arguments import flag, real_number, whole_number


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A sampler left at None takes the file's `general.sampling.*` value, or else llama.cpp's default.

    Attributes:
        max_tokens: The most tokens to generate. With None, go on until the model stops or the context is full.
        temperature: Divides the logits, after the filters. At 0 or less, the likeliest token is taken. Default 0.8.
        top_k: Keep this many tokens. At 0 or less, keep all. Default 40.
        top_p: Keep the fewest likeliest tokens whose probabilities reach this sum. Default 0.95.
        min_p: Keep the tokens that are at least this likely, relative to the likeliest. Default 0.05.
        seed: Makes the random draws repeatable.
        stop: End before the first of these strings, which is left out of the text.
        ignore_eos: Never pick a token that ends generation.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        stop = (self.stop,) if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) for text in stop):
            raise TypeError("stop must be a string or a list of strings")
        if "" in stop:
            raise ValueError("stop must not hold an empty string")
        checked = {
            "max_tokens": whole_number("max_tokens", self.max_tokens, 0),
            "temperature": real_number("temperature", self.temperature),
            "top_k": whole_number("top_k", self.top_k),
            "top_p": real_number("top_p", self.top_p, 0, 1),
            "min_p": real_number("min_p", self.min_p, 0, 1),
            "seed": whole_number("seed", self.seed, 0),
            "stop": tuple(stop),
            "ignore_eos": flag("ignore_eos", self.ignore_eos),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
