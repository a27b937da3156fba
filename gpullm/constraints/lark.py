"""The translation of a GBNF grammar to llguidance's Lark, with the same language.

GBNF has no lexer. llguidance has one, which takes the longest lexeme and never backtracks, so `[a-z]+ "x"` as two
lexemes matches nothing. Two forms are safe from that: one lexeme for the whole text, which is the faster but cannot
recurse or name tokens, and one lexeme for each character.
"""

import graphlib
import sys
from collections.abc import Iterator, Mapping

import numpy as np

from gpullm.constraints.gbnf import Characters, Item, Rules, Text, Tokens
from gpullm.constraints.patterns import MAX_REPEATS, literal
from gpullm.constraints.recursion import without_right_recursion
from gpullm.constraints.vocabulary import PLACEHOLDERS, GuidanceVocabulary
from gpullm.errors import UnsupportedError

# llguidance follows rules by recursion, and a stack overflow would end the process.
MAX_CHAIN = 500
_MAX_LEXEME_CHAIN = 50

_SURROGATES = 0xD800, 0xDFFF


def token_references(rules: Rules) -> list[Tokens]:
    """Return the distinct token references of a grammar."""
    atoms = (item.atom for rule in rules.values() for items in rule for item in items if item.max_count != 0)
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Tokens)))


def grammar_lark(rules: Rules, placeholders: Mapping[Tokens, str]) -> str:
    """Return the body of the first rule, and then the other rules."""
    names_tokens = bool(token_references(rules))
    rules = _reachable(without_right_recursion(rules))
    is_one_lexeme = not names_tokens and _fits_one_lexeme(rules)
    names = {name: f"{'R' if is_one_lexeme else 'r'}{index}" for index, name in enumerate(rules)}
    lexemes: dict[str, str] = {}

    def lexeme(regex: str) -> str:
        """Return a regex inline, or as a shared rule so that each use is not one of llguidance's 65,000 symbols."""
        return f"/{regex}/" if is_one_lexeme else lexemes.setdefault(regex, f"c{len(lexemes)}")

    def spell(item: Item) -> str:
        if item.max_count == 0:
            return '""'
        match item.atom:
            case str(name):
                atom = names[name]
            case Text(""):
                atom = '""'
            case Text(text):
                pieces = [_literal(character) for character in text]
                atom = " ".join(map(lexeme, ["".join(pieces)] if is_one_lexeme else pieces))
            case Characters() as characters:
                atom = lexeme(_class(characters))
            case Tokens() as tokens:
                atom = placeholders[tokens]
        return atom if item[1:] == (1, 1) else f"({atom}){{{item.min_count},{item.max_count or ''}}}"

    lines = [names["root"]]
    for name, rule in rules.items():
        lines.append(f"{names[name]}: " + " | ".join(" ".join(map(spell, items)) or '""' for items in rule))
    lines += [f"{name}: /{regex}/" for regex, name in lexemes.items()]
    return "\n".join(lines)


def _calls(rule: list[list[Item]]) -> Iterator[str]:
    return (item.atom for items in rule for item in items if isinstance(item.atom, str))


def _reachable(rules: Rules) -> Rules:
    """Return the rules reachable from root, in llguidance's order, so that the depth here is the depth there."""
    reached, stack = {"root": rules["root"]}, [_calls(rules["root"])]
    while stack:
        if (name := next(stack[-1], None)) is None:
            stack.pop()
        elif name not in reached:
            reached[name] = rules[name]
            stack.append(_calls(rules[name]))
            if len(stack) > MAX_CHAIN:
                raise UnsupportedError(f"grammar has a chain of more than {MAX_CHAIN} rules and groups")
    return reached


def _fits_one_lexeme(rules: Rules) -> bool:
    """Return whether the grammar has no recursion, and is small enough with every rule inlined."""
    calls = {name: list(_calls(rule)) for name, rule in rules.items()}
    chains: dict[str, int] = {}
    sizes: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            chains[name] = 1 + max((chains[called] for called in calls[name]), default=0)
            own = sum(item[1:] != (1, 1) for items in rules[name] for item in items)
            sizes[name] = 1 + own + sum(sizes[called] for called in calls[name])
    except graphlib.CycleError:
        return False
    return chains["root"] <= _MAX_LEXEME_CHAIN and sizes["root"] <= MAX_REPEATS


def _literal(character: str) -> str:
    if _SURROGATES[0] <= ord(character) <= _SURROGATES[1]:
        raise ValueError(f"grammar has {character!a}, which is a lone surrogate; write the character with \\U")
    return literal(character)


def _class(characters: Characters) -> str:
    ranges = [
        f"{literal(chr(max(first, low)))}-{literal(chr(min(last, high)))}"
        for first, last in characters.ranges
        for low, high in ((0, _SURROGATES[0] - 1), (_SURROGATES[1] + 1, sys.maxunicode))
        if max(first, low) <= min(last, high)
    ]
    if ranges:
        return f"[{'^' * characters.is_negated}{''.join(ranges)}]"
    if not characters.is_negated:
        first, last = characters.ranges[0]
        raise ValueError(f"grammar has the range {chr(first)!a} to {chr(last)!a}, which holds no character")
    return "(?s:.)"


def split_tokens(
    references: list[Tokens], vocabulary: GuidanceVocabulary
) -> tuple[np.ndarray, np.ndarray, dict[Tokens, str]]:
    """Split the tokens into sets that no reference tells apart, since llguidance gives a token to one lexeme only.

    Returns `token_sets` and `named` as `CompiledGrammar` describes them, and the Lark for each reference.
    """
    too_many = UnsupportedError(f"grammar tells apart more than {PLACEHOLDERS} tokens or sets of tokens")
    if len(references) > 2 * PLACEHOLDERS:
        raise too_many
    matches = np.zeros((len(references), vocabulary.size), bool)
    for row, reference in zip(matches, references, strict=True):
        for first, last in reference.ranges:
            row[first : last + 1] = True
    named = np.asarray(matches.any(axis=0))
    is_usable = named | vocabulary.is_text
    is_usable[vocabulary.end_tokens] = False
    token_sets = np.zeros(vocabulary.size, np.int64)
    for row, reference in zip(matches, references, strict=True):
        row[:] = (row != reference.is_negated) & is_usable
        if not row.any():
            raise ValueError("grammar asks for an end token, but those are allowed only once the grammar is complete")
        token_sets = np.unique(2 * token_sets + row, return_inverse=True)[1]
    if token_sets.max() >= PLACEHOLDERS:
        raise too_many
    token_sets[~matches.any(axis=0)] = -1
    placeholders = {
        reference: "("
        + " | ".join(f"<[{vocabulary.first_placeholder + index}]>" for index in np.unique(token_sets[row]))
        + ")"
        for row, reference in zip(matches, references, strict=True)
    }
    return token_sets, named, placeholders
