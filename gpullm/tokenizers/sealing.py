"""A prompt in which only the control tokens that bear a seal count, and the text of any other stays text.

The seal is half of a UTF-16 pair, which no checked text of a user's can hold. A template can therefore cut, join and
rewrite such texts as it likes, and they never come to make a control token.
"""

SEAL = "\ud800"


def unsealed(text: str) -> str:
    return text.replace(SEAL, "")
