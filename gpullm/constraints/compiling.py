"""From what a request asks for to a constraint, compiling each one once."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

from gpullm.arguments import require_unicode
from gpullm.constraints.classes import class_schema
from gpullm.constraints.frames import ANSWER, MAX_CHARACTERS, Frame, token_rule
from gpullm.constraints.gbnf import Tokens, read_gbnf
from gpullm.constraints.json_schema import json_lark, rewritten_schema, schema_text
from gpullm.constraints.lark import grammar_lark, split_tokens, token_references
from gpullm.constraints.matching import Compiled, Constraint
from gpullm.constraints.patterns import translate_pattern
from gpullm.constraints.vocabulary import Vocabulary
from gpullm.errors import UnsupportedError
from gpullm.tokenizers import Tokenizer

_KEPT = 32


class Constraints:
    """The constraints of one model. Any thread may use it, and it costs nothing until the first constraint."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = functools.cache(lambda: Vocabulary(tokenizer))
        self._compile = functools.lru_cache(_KEPT)(lambda *source: _compile(vocabulary(), *source))
        self._class_text = functools.lru_cache(_KEPT)(lambda model: schema_text(class_schema(model)))
        self._lock = threading.Lock()

    def start(
        self,
        *,
        json_schema: Mapping[str, Any] | type | None,
        grammar: str | None,
        regex: str | None,
        frame: Frame | None = None,
    ) -> Constraint | None:
        """A constraint for one request, or None if it asks for none. A frame says where in the text the others apply.

        A mistake raises `ValueError`, and a sound schema, grammar or regex that cannot be enforced `UnsupportedError`.
        """
        sources = {"json_schema": json_schema, "grammar": grammar, "regex": regex}
        given = [kind for kind, source in sources.items() if source is not None]
        if not given and frame is None:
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
        around = ("", ()) if frame is None else (frame.lark, tuple(frame.tokens.values()))
        with self._lock:
            return Constraint(self._compile(kind, text, is_class, *around))


def _compile(
    vocabulary: Vocabulary, kind: str, text: str, is_class: bool, frame: str, frame_tokens: tuple[int, ...]
) -> Compiled:
    require_unicode(kind, text + frame)
    rules = read_gbnf(text, vocabulary.tokenizer) if kind == "grammar" else {}
    markers = {token: Tokens(((token, token),), is_negated=False) for token in frame_tokens}
    references = list(dict.fromkeys([*token_references(rules), *markers.values()]))
    token_sets, named, stand_ins = split_tokens(references, vocabulary) if references else (None, None, {})
    lark = frame + "".join(f"{token_rule(token)}: {stand_ins[marker]}\n" for token, marker in markers.items())
    head = ANSWER if frame else "start"
    if kind == "json_schema":
        lark += f"{head}: {json_lark(rewritten_schema(text, is_class=is_class))}"
    elif kind == "grammar":
        lark += f"{head}: {grammar_lark(rules, stand_ins)}"
    elif kind == "regex":
        lark += f"{head}: /{translate_pattern(text)}/"
    compiled = Compiled(vocabulary, kind, lark, token_sets, named)
    if Constraint(compiled).is_stuck:
        raise ValueError(f"{kind} matches no text that this model's tokens can spell")
    return compiled
