"""The markers between which models reason, and where a prompt leaves off among them."""

import enum
from dataclasses import dataclass

from gpullm.chat.parts import Passage
from gpullm.chat.scanner import Reading, Scanner
from gpullm.constraints.frames import Frame, quoted


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # the model may reason first, or not
    OPENED = enum.auto()
    REASONING = enum.auto()  # some of it is in the prompt
    CLOSED = enum.auto()
    ANSWERING = enum.auto()


@dataclass(frozen=True)
class Tags:
    opener: str
    closer: str
    label: str = ""  # after the opener
    gap: str = ""  # after the closer

    def phase(self, prompt: str, said: str) -> Phase:
        """`said` is the message that is continued. Earlier ones are not searched, since a user may write a tag."""
        said, end = said.strip(), prompt.rstrip()
        before = end.removesuffix(said).rstrip()
        is_open = before.endswith(self.opener + self.label) or said.startswith(self.opener)
        if is_open and self.closer not in said:
            return Phase.REASONING if said.removeprefix(self.opener + self.label) else Phase.OPENED
        if prompt.endswith(self.closer):
            return Phase.CLOSED
        return Phase.ANSWERING if said or end.endswith(self.closer) else Phase.UNDECIDED

    def read(self, phase: Phase, scanner: Scanner, reasoning: Passage, answer: Passage) -> Reading[None]:
        if phase is Phase.UNDECIDED:
            blanks = yield from scanner.blanks()
            if not (yield from scanner.take(self.opener)):
                answer.add(blanks)
                return
            yield from scanner.drop(self.label)
        if phase in (Phase.UNDECIDED, Phase.OPENED):
            yield from scanner.blanks()
        if phase is not Phase.ANSWERING:
            if phase is not Phase.CLOSED:
                yield from scanner.until(reasoning.add, self.closer)
            for character in self.gap:
                yield from scanner.take(character)

    def rule(self, phase: Phase, frame: Frame, *, is_exact: bool) -> str:
        """What comes before the answer. Where that is free text, it takes in the gap too."""
        gap = quoted(self.gap) if is_exact and self.gap else ""
        if phase in (Phase.CLOSED, Phase.ANSWERING):
            return gap if phase is Phase.CLOSED else ""
        rest = f"{frame.until(self.closer)} {gap}"
        return f"({frame.marker(self.opener)} {rest})?" if phase is Phase.UNDECIDED else rest


TAGS = (
    Tags("<|channel>", "<channel|>", label="thought"),  # Gemma 4
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<think>", "</think>", gap="\n\n"),
)
