"""Finding the special tokens that are written out in a text, before any scheme sees it."""

import re

from gguf import TokenType

from gpullm.files import Metadata
from gpullm.tokenizers.vocabulary import Vocabulary

_BLANKS = " \t\n\v\f\r"
_WITH_GREEDY_MASK = {"jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert", "nomic-bert-moe", "jina-bert-v3"}


class Markers:
    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        texts = vocabulary.texts
        literal = {
            token for token in (*vocabulary.control, *vocabulary.of_kind(TokenType.USER_DEFINED)) if texts[token]
        }
        # With and without the control tokens, by their first two characters, which many share.
        self._markers: dict[bool, dict[str, list[tuple[str, int]]]] = {True: {}, False: {}}
        for token in sorted(literal):
            for parse_special in {True, token in vocabulary.control}:
                self._markers[parse_special].setdefault(texts[token][:2], []).append((texts[token], token))

        # Some tokens swallow the white space beside them. No key says so, and llama.cpp goes by these names.
        name = metadata.text("general.name", "").lower()
        kinds = {metadata.text("tokenizer.ggml.pre", ""), metadata.text("general.architecture", "")}
        self._swallow_before = {"<mask>"} if kinds & _WITH_GREEDY_MASK else set()
        self._swallow_before |= {"[MASK]"} if "modern-bert" in name else set()
        self._swallow_after = {texts[token] for token in literal} if re.search("phi-?3", name) else set()
        self._swallow_after -= {"<unk>", "<s>", "<|endoftext|>"}

    def split(self, text: str, parse_special: bool) -> list[str | int]:
        """Tokens, and the texts between them. Longer tokens are found first, wherever they are."""
        parts: list[str | int] = [text] if text else []
        found = []
        for start, markers in self._markers[parse_special].items():
            if start in text:
                found += [marker for marker in markers if marker[0] in text]
        found.sort(key=lambda pair: -len(pair[0].encode()))
        for marker, token in found:
            parts = [piece for part in parts for piece in self._split_at(part, marker, token)]
        return parts

    def _split_at(self, part: str | int, marker: str, token: int) -> list[str | int]:
        if isinstance(part, int) or marker not in part:
            return [part]
        texts = part.split(marker)
        if marker in self._swallow_before:
            texts[:-1] = [text.rstrip(_BLANKS) for text in texts[:-1]]
        if marker in self._swallow_after:
            texts[1:] = [text.lstrip(_BLANKS) for text in texts[1:]]
        pieces: list[str | int] = [piece for text in texts for piece in (token, text)]
        return [piece for piece in pieces[1:] if piece != ""]
