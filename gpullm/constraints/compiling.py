"""Compilation of a request's schema, grammar or regex to a `Constraint`, with an LRU cache."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

from gpullm.arguments import require_unicode
from gpullm.constraints.builder import ANSWER, MAX_CHARACTERS, GrammarBuilder, token_rule
from gpullm.constraints.gbnf import Tokens, read_gbnf
from gpullm.constraints.json_schema import json_lark, rewritten_schema, schema_text
from gpullm.constraints.lark import grammar_lark, split_tokens, token_references
from gpullm.constraints.matching import CompiledGrammar, Constraint
from gpullm.constraints.patterns import translate_pattern
from gpullm.constraints.pydantic_schema import class_schema
from gpullm.constraints.vocabulary import GuidanceVocabulary
from gpullm.errors import UnsupportedError
from gpullm.tokenizers import Tokenizer

_CACHE_SIZE = 32


class Constraints:
    """The constraint compiler of one model. Thread-safe, and free until the first constraint."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = functools.cache(lambda: GuidanceVocabulary(tokenizer))
        self._compile = functools.lru_cache(_CACHE_SIZE)(lambda *source: _compile(vocabulary(), *source))
        self._class_text = functools.lru_cache(_CACHE_SIZE)(lambda model: schema_text(class_schema(model)))
        self._lock = threading.Lock()

    def start(
        self,
        *,
        json_schema: Mapping[str, Any] | type | None,
        grammar: str | None,
        regex: str | None,
        outer: GrammarBuilder | None = None,
    ) -> Constraint | None:
        """Return a constraint for one request, or None if it asks for none.

        An `outer` grammar says where in the text the schema, grammar or regex applies.

        An invalid source raises `ValueError`, and a valid one that cannot be enforced raises `UnsupportedError`.
        """
        sources = {"json_schema": json_schema, "grammar": grammar, "regex": regex}
        given = [kind for kind, source in sources.items() if source is not None]
        if not given and outer is None:
            return None
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        kind, text = (given[0], sources[given[0]]) if given else ("the grammar of the tools", "")
        is_class = isinstance(json_schema, type) and hasattr(json_schema, "model_json_schema")
        if json_schema is not None:
            text = self._class_text(json_schema) if is_class else schema_text(json_schema)
        if not isinstance(text, str):
            raise TypeError(f"{kind} must be a string, not {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise UnsupportedError(f"{kind} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
        around = ("", ()) if outer is None else (outer.lark, tuple(outer.tokens.values()))
        with self._lock:
            return Constraint(self._compile(kind, text, is_class, *around))


def _compile(
    vocabulary: GuidanceVocabulary, kind: str, text: str, is_class: bool, outer: str, marker_tokens: tuple[int, ...]
) -> CompiledGrammar:
    require_unicode(kind, text + outer)
    rules = read_gbnf(text, vocabulary.tokenizer) if kind == "grammar" else {}
    markers = {token: Tokens(((token, token),), is_negated=False) for token in marker_tokens}
    references = list(dict.fromkeys([*token_references(rules), *markers.values()]))
    token_sets, named, placeholders = split_tokens(references, vocabulary) if references else (None, None, {})
    lark = outer + "".join(f"{token_rule(token)}: {placeholders[marker]}\n" for token, marker in markers.items())
    head = ANSWER if outer else "start"
    if kind == "json_schema":
        lark += f"{head}: {json_lark(rewritten_schema(text, is_class=is_class))}"
    elif kind == "grammar":
        lark += f"{head}: {grammar_lark(rules, placeholders)}"
    elif kind == "regex":
        lark += f"{head}: /{translate_pattern(text)}/"
    compiled = CompiledGrammar(vocabulary, kind, lark, token_sets, named)
    if Constraint(compiled).is_stuck:
        raise ValueError(f"{kind} matches no text that this model's tokens can spell")
    return compiled
