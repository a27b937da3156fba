"""Protection against control-token injection: in a rendered chat, only the control tokens that bear a seal count.

The text of any other stays text. The seal is a lone surrogate, which no validated user text can hold. A template can
therefore cut, join and rewrite user text as it likes, and it never becomes a control token.
"""

SEAL = "\ud800"

HOLE = "\ud804"
"""The character that stands for a token which has no text, such as an image's."""


def unsealed(text: str) -> str:
    """Return the text without its seals."""
    return text.replace(SEAL, "")
