"""Refusing a text that is far beyond the context, at the cost of tokenizing only its start."""

from gpullm.errors import ContextOverflowError
from gpullm.tokenizers import Infill, Tokenizer

_FEWEST_CHARACTERS = 1 << 16
_CHARACTERS_FOR_A_TOKEN = 8  # more than a usual text has, so one that fits is not tokenized twice


def refuse_huge(prompt: object, tokenizer: Tokenizer, context: int) -> None:
    """Of a string or an `Infill`. What passes may still be too long."""
    if isinstance(prompt, Infill):
        prompt = "".join([*(file[1] for file in prompt.files), prompt.prefix, prompt.suffix])
    length = max(_CHARACTERS_FOR_A_TOKEN * context, _FEWEST_CHARACTERS)
    while isinstance(prompt, str) and length < len(prompt):
        # With a wide margin, since the cut may break one token into several.
        if (count := len(tokenizer.encode(prompt[:length]))) > 2 * context:
            raise ContextOverflowError(
                f"the first {length} of {len(prompt)} characters already have {count} tokens, "
                f"and the context is {context}"
            )
        length *= 2
