"""The splitting of a text at the special tokens written out in it, before the tokenizer model sees it."""

import re
from collections.abc import Iterator
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from gguf import TokenType

from gpullm.files import Metadata
from gpullm.tokenizers.sealing import SEAL, unsealed
from gpullm.tokenizers.vocabulary import Vocabulary

_WHITESPACE = " \t\n\v\f\r"
_WITH_LSTRIP_MASK = {"jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert", "nomic-bert-moe", "jina-bert-v3"}


class _TokenGroup(NamedTuple):
    """Special tokens of one length and prefix, such as Gemma's thousands of `<unusedN>`. One search finds them all."""

    size: int  # in bytes, which is what orders them
    length: int
    start: str
    tokens: dict[str, int]


class SpecialTokenSplitter:
    """A finder of control and user-defined tokens in text, which honours lstrip, rstrip and single_word."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        texts = vocabulary.texts
        own = {texts[token]: token for token in reversed(vocabulary.of_kind(TokenType.USER_DEFINED))}
        literal = {texts[token]: token for token in sorted({*own.values(), *vocabulary.control}, reverse=True)}
        plain = {text: token for text, token in own.items() if token not in vocabulary.control}
        self.control = {text: token for text, token in literal.items() if text and token in vocabulary.control}
        self._groups = {True: _grouped(literal), False: _grouped(plain)}

        # Some tokens strip the whitespace beside them. Only our converter says which, and llama.cpp goes by names.
        name = metadata.text("general.name", "").lower()
        kinds = {metadata.text("tokenizer.ggml.pre", ""), metadata.text("general.architecture", "")}
        before = {"<mask>"} if kinds & _WITH_LSTRIP_MASK else set()
        before |= {"[MASK]"} if "modern-bert" in name else set()
        after = literal.keys() - {"<unk>", "<s>", "<|endoftext|>"} if re.search("phi-?3", name) else set()
        self._lstrip, self._rstrip = (
            metadata.ids(f"tokenizer.ggml.{side}_token_ids") or {literal[text] for text in named & literal.keys()}
            for side, named in (("lstrip", before), ("rstrip", after))
        )
        self._whole_words = metadata.ids("tokenizer.ggml.single_word_token_ids")

    def split(self, text: str, parse_special: bool) -> list[str | int]:
        """Return the special tokens and the texts between them. Longer tokens match first, wherever they are."""
        return self._split(text, self._groups[parse_special])

    def split_sealed(self, text: str) -> list[str | int]:
        """Split a rendered chat, in which only sealed control tokens count."""
        parts = self._split(text, self._sealed_groups)
        return [x for part in parts for x in (self.split(unsealed(part), False) if isinstance(part, str) else [part])]

    @cached_property
    def _sealed_groups(self) -> dict[str, list[_TokenGroup]]:
        return _grouped({SEAL + text: token for text, token in self.control.items()})

    def _split(self, text: str, all_groups: dict[str, list[_TokenGroup]]) -> list[str | int]:
        parts: list[str | int] = [text] if text else []
        found: list[_TokenGroup] = []
        for start, groups in all_groups.items():
            if start in text:
                found += [group for group in groups if group.start in text]
        if not found:
            return parts
        for group in sorted(found, key=lambda group: -group.size):
            parts = [piece for part in parts for piece in self._split_at(part, group) if piece != ""]
        return parts

    def _split_at(self, part: str | int, group: _TokenGroup) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        done, at = 0, part.find(group.start)
        while at >= 0:
            token = group.tokens.get(part[at : at + group.length])
            if token in self._whole_words and not part.startswith(SEAL, at):
                neighbours = part[max(0, at - 1) : at] + part[at + group.length : at + group.length + 1]
                token = None if re.search(r"\w", neighbours) else token
            if token is not None:
                yield part[done:at].rstrip(_WHITESPACE) if token in self._lstrip else part[done:at]
                yield token
                done = at + group.length
                while token in self._rstrip and done < len(part) and part[done] in _WHITESPACE:
                    done += 1
            at = part.find(group.start, max(done, at + 1))
        yield part[done:]


def _grouped(markers: dict[str, int]) -> dict[str, list[_TokenGroup]]:
    """Group tokens by their first two characters, so that most texts are searched for only a few."""
    alike: dict[tuple[str, int, int], dict[str, int]] = {}
    for text, token in sorted(markers.items(), key=lambda marker: marker[1]):
        if text:
            alike.setdefault((text[:2], len(text.encode(errors="replace")), len(text)), {})[text] = token
    groups: dict[str, list[_TokenGroup]] = {}
    for (start, size, length), tokens in alike.items():
        groups.setdefault(start, []).append(_TokenGroup(size, length, commonprefix(list(tokens)), tokens))  # noqa: RUF071
    return groups
