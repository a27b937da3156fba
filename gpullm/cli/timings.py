"""The report of where the time went."""

import logging
from collections import Counter

from gpullm.engine import Chunk, Completion
from gpullm.llm import LLM

logger = logging.getLogger(__name__)

_STAGES = ("planning", "prompt", "drafting", "decode", "sampling")


class TimingTotals:
    """Token counts and timings, summed over any number of requests."""

    def __init__(self, llm: LLM) -> None:
        self._devices = ", ".join(share.device for share in llm.placement)
        self._tokens: Counter[str] = Counter()
        self._expert_hits = self._expert_lookups = 0
        self._seconds = dict.fromkeys(("load", *_STAGES, "total"), 0.0)

    def add_cached(self, count: int) -> None:
        """Count prompt tokens that came from the prompt cache."""
        self._tokens.update(prompt_tokens=count, cached_tokens=count)

    def add(self, last: Chunk | Completion) -> None:
        """Add a finished request."""
        assert last.usage and last.timings
        # The first token of a reply comes from the prompt's step.
        self._tokens.update(vars(last.usage), decoded=max(0, last.usage.completion_tokens - 1))
        self._expert_hits += last.timings.expert_hits
        self._expert_lookups += last.timings.expert_hits + last.timings.expert_misses
        self._seconds["load"] = last.timings.load
        for stage in (*_STAGES, "total"):
            self._seconds[stage] += getattr(last.timings, stage)

    def summary(self) -> str:
        """Return one line with the token counts and their rates."""
        tokens, seconds = self._tokens, self._seconds
        prompt, cached = tokens["prompt_tokens"], tokens["cached_tokens"]
        decoding = seconds["decode"] + seconds["sampling"] + seconds["drafting"]
        of_prompt = [f"{cached} cached"] if cached else []
        if prompt > cached and seconds["prompt"]:
            of_prompt.append(f"{(prompt - cached) / seconds['prompt']:.0f}/s")
        of_reply = [f"{tokens['decoded'] / decoding:.1f}/s"] if tokens["decoded"] and decoding else []
        if tokens["drafted_tokens"]:
            of_reply.append(f"{tokens['accepted_tokens']} of {tokens['drafted_tokens']} draft tokens accepted")
        counts = (f"{prompt} prompt tokens", of_prompt), (f"{tokens['completion_tokens']} generated", of_reply)
        parts = [text + f" ({', '.join(more)})" * bool(more) for text, more in counts]
        if self._expert_lookups:
            parts.append(f"{self._expert_hits / self._expert_lookups:.0%} hits in the expert cache")
        return f"{self._devices}: {', '.join(parts)}"

    def report(self) -> None:
        """Log the summary, and the seconds spent in each stage."""
        logger.info("%s", self.summary())
        spent = {stage: f"{stage} {seconds:.2f}" for stage, seconds in self._seconds.items() if seconds}
        if load := spent.pop("load", None):
            logger.info("seconds: %s; then %s", load, ", ".join(spent.values()))
