"""The tags between which models think and answer, and where a prompt leaves off among them."""

import enum
import re
from dataclasses import dataclass

from gpullm.chat.parts import ReplyParts
from gpullm.chat.scanner import Parsing, Scanner
from gpullm.constraints.builder import GrammarBuilder, either, quoted


class Phase(enum.Enum):
    """The position of a prompt's end relative to the reasoning block."""

    UNDECIDED = enum.auto()  # the model may reason first, or not
    OPENED = enum.auto()
    REASONING = enum.auto()  # some of it is in the prompt
    CLOSED = enum.auto()
    ANSWERING = enum.auto()


@dataclass(frozen=True)
class ReasoningTags:
    """One model family's reasoning tags, with their parser and grammar rules."""

    opener: str
    closer: str
    margin: str = ""  # before the opener
    label: str = ""  # after the opener
    lead: str = ""  # what the model writes before the closer
    gap: str = ""  # after the closer
    may_recur: bool = False  # whether the model also reasons, or closes its reasoning again, within its answer

    def phase(self, prompt: str, prefill: str | None) -> Phase:
        """Return the phase in which a prompt ends.

        `prefill` is the message that is continued. Earlier ones are not searched, since a user may write a tag.
        It is None for a plain prompt, which is open if its last tag is the opener.
        """
        if prefill is None:
            _, opener, rest = prompt.rpartition(self.opener)
            prefill = opener + rest if opener and self.closer not in rest else ""
        prefill, end = prefill.strip(), prompt.rstrip()
        before = end.removesuffix(prefill).rstrip()
        is_open = before.endswith(self.opener + self.label) or prefill.startswith(self.opener)
        if is_open and self.closer not in prefill:
            return Phase.REASONING if prefill.removeprefix(self.opener + self.label) else Phase.OPENED
        if prompt.endswith(self.closer):
            return Phase.CLOSED
        return Phase.ANSWERING if prefill or end.endswith(self.closer) else Phase.UNDECIDED

    def read(self, phase: Phase, scanner: Scanner, parts: ReplyParts, *call_openers: str) -> Parsing[str]:
        """Read the reasoning that a reply may start with. Return the opener of a call, if one has ended it."""
        if phase is Phase.UNDECIDED:
            whitespace = yield from scanner.whitespace()
            found = yield from scanner.take(self.opener, self.closer)  # MiniMax-M3 closes what it never opened
            if found == self.opener:
                return (yield from self.read_opened(scanner, parts, *call_openers))
            if not found:
                parts.answer.add(whitespace)
                return ""
            phase = Phase.CLOSED
        if phase is Phase.CLOSED:
            yield from self._read_gap(scanner)
        if phase in (Phase.CLOSED, Phase.ANSWERING):
            return ""
        return (yield from self._read_rest(scanner, parts, call_openers, is_start=phase is Phase.OPENED))

    def read_opened(self, scanner: Scanner, parts: ReplyParts, *call_openers: str) -> Parsing[str]:
        """Read reasoning as `read` does, from after the opener."""
        while self.label and (yield from scanner.take(self.opener)):  # Gemma 4 sometimes opens a channel twice
            pass
        yield from scanner.drop(self.label)
        return (yield from self._read_rest(scanner, parts, call_openers, is_start=True))

    def closing(self, unread: str) -> list[str]:
        """Return the texts that close the reasoning. The `unread` text before them may be the start of the closer."""
        is_begun = unread and self.closer.startswith(unread)
        return [self.closer.removeprefix(unread)] if is_begun else [self.lead, self.closer]

    def rule(self, phase: Phase, builder: GrammarBuilder, *, is_exact: bool) -> str:
        """Return the rule for what comes before the answer. An answer that is free text covers the gap itself."""
        gap = quoted(self.gap) if is_exact and self.gap else ""
        if phase in (Phase.CLOSED, Phase.ANSWERING):
            return gap if phase is Phase.CLOSED else ""
        rest = f"{builder.until(self.closer)} {gap}"
        return f"({self._opener_rule(builder)} {rest})?" if phase is Phase.UNDECIDED else rest

    def rule_up_to(self, call_opener: str, phase: Phase, builder: GrammarBuilder) -> str:
        """Return the rule for reasoning that a call's opener ends, or nothing if the reply can have no reasoning."""
        if phase in (Phase.CLOSED, Phase.ANSWERING):
            return ""
        return f"{self._opener_rule(builder) if phase is Phase.UNDECIDED else ''} {builder.until(call_opener)}"

    def recurring_rule(self, builder: GrammarBuilder) -> str:
        """Return the rule for free text with these tags in it. As text, they need none."""
        tags = [builder.until(tag) for tag in (self.opener, self.closer) if self.may_recur and tag in builder.tokens]
        return f"{either(tags)}*" if tags else ""

    def _opener_rule(self, builder: GrammarBuilder) -> str:
        return builder.until(self.opener, f"{quoted(self.margin)}?") if self.margin else builder.marker(self.opener)

    def _read_rest(
        self, scanner: Scanner, parts: ReplyParts, call_openers: tuple[str, ...], *, is_start: bool
    ) -> Parsing[str]:
        parts.is_reasoning = True
        if is_start:
            yield from scanner.whitespace()
        found = yield from scanner.until(parts.reasoning.add, self.closer, *call_openers)
        parts.is_reasoning = not found
        if found in call_openers:
            return found
        yield from self._read_gap(scanner)
        return ""

    def _read_gap(self, scanner: Scanner) -> Parsing[None]:
        for character in self.gap:
            yield from scanner.take(character)


@dataclass(frozen=True)
class AnswerTags:
    """The markup around an answer. Most models have none.

    With `openers`, a reply is a series of messages, each of which begins by saying whether it is reasoning, answer or
    a call. `joint` then ends an answer that another message follows.
    """

    openers: tuple[str, ...] = ()
    joint: str = ""
    closer: str = ""  # at the end of the reply


REASONING_TAGS = (
    ReasoningTags("<|channel>", "<channel|>", label="thought", lead="\n", may_recur=True),  # Gemma 4
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<think>", "</think>", lead="\n", gap="\n\n"),
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", lead="\n", gap="\n"),  # Apriel
)
"""The tags of models whose templates may not write reasoning, so that no probe shows them."""

ANSWER_TAGS = {
    "<response></response>": AnswerTags(("<response>",), closer="</response>"),  # Granite 3
    "[END FINAL RESPONSE]": AnswerTags(closer="[END FINAL RESPONSE]"),  # Apriel 1.5
}
"""The tags that only a template's own system message asks for, by its words."""

_THINKING = r"((?!\|)[\w:|]{0,20}(?:think|thought|reason)[\w:|]{0,20})"
_CLOSER, _LAST_OPENER = re.compile(f"</{_THINKING}>"), re.compile(rf"<{_THINKING}>\s*\Z")


def tags_in_source(source: str) -> ReasoningTags | None:
    """Return the listed tags that a template mentions, or else a pair whose name says that it is for reasoning."""
    listed = (tags for tags in REASONING_TAGS if tags.opener in source or tags.closer in source)
    return next(listed, None) or _pair(_CLOSER.search(source))


def tags_opened_by(prompt: str) -> ReasoningTags | None:
    """Return the pair whose opener ends a prompt. Some templates have a pair for each reasoning effort."""
    return _pair(_LAST_OPENER.search(prompt[-100:]))


def _pair(name: re.Match[str] | None) -> ReasoningTags | None:
    return ReasoningTags(f"<{name[1]}>", f"</{name[1]}>", lead="\n", gap="\n\n") if name else None
