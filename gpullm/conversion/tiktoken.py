"""The reading of a vocabulary in tiktoken's form, for checkpoints that have no tokenizer.json.

Each line of the file is a token's bytes in base 64, and its rank, which is also its id. No merges are listed. tiktoken
joins whichever neighbours make the token of the lowest rank, so every way to cut a token into two others is a merge.
"""

import base64
from typing import Any

from gpullm.errors import ModelError
from gpullm.files.checkpoint import ModelFolder
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS
from gpullm.tokenizers.bpe import spell_bytes

FILE = "tiktoken.model"

_MAX_TOKEN_BYTES = 4096


def definition(folder: ModelFolder, pre_tokenizer: str) -> dict[str, Any]:
    """Return what tokenizer.json would hold. The pre-tokenizer must be named, since the checkpoint has it as code."""
    ranks = _ranks(folder)
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    added = folder.json("tokenizer_config.json").get("added_tokens_decoder", {})
    patterns = PRE_TOKENIZERS[pre_tokenizer].patterns
    steps = [{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}} for pattern in patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    return {
        "model": {"type": "BPE", "vocab": ranks, "merges": merges},
        "added_tokens": [{"special": True, **token, "id": int(index)} for index, token in added.items()],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, to_bytes]},
        "post_processor": None,
    }


def _ranks(folder: ModelFolder) -> dict[str, int]:
    """Return each token's rank, by its byte-level spelling."""
    try:
        pairs = map(str.split, filter(str.strip, folder.text(FILE).splitlines()))
        ranks = {spell_bytes(base64.b64decode(token, validate=True)): int(rank) for token, rank in pairs}
    except ValueError:
        raise ModelError(f"each line of {FILE} must be a token in base 64 and its rank") from None
    if not 0 < max(map(len, ranks), default=0) <= _MAX_TOKEN_BYTES:
        raise ModelError(f"{FILE} must have tokens, of at most {_MAX_TOKEN_BYTES} bytes each")
    return ranks
