"""The benchmark of drafting with an MTP head on the CPU, against the same request with `draft=None`.

    python -m bench.draft_speed [--shape qwen3.5-0.8b] [--type Q4_K_M] [--threads 2]

The model is synthetic, and runs at its full cost. Its last norms are zero, so its head always guesses token 0, and the
sampler's biases alone decide how often that is right. The two take turns, round by round.
"""

import argparse
import math
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from bench.shapes import SHAPES, Qwen35
from bench.synthetic import write_for_timing
from gpullm import LLM, Completion, SamplingParams

_COMMON_TOKEN, _RARE_TOKEN = 1000, 100_000  # in the head's shortlist, and beyond it
_CASES = {
    "Right 70% of the time": (0.7, _COMMON_TOKEN),
    "Right 70% of the time, in a text of rare tokens": (0.7, _RARE_TOKEN),
    "Right 90% of the time": (0.9, _COMMON_TOKEN),
    "Always wrong": (0.0, _COMMON_TOKEN),
}


@dataclass(frozen=True)
class _Indifferent(Qwen35):
    """A Qwen 3.5 whose logits, and whose head's, are all zero."""

    def gain(self, name: str) -> float:
        return 0 if name.endswith(("output_norm.weight", "shared_head_norm.weight")) else super().gain(name)


def saying_zero(share: float, other: int, tokens: int) -> SamplingParams:
    """Return the parameters under which a share of the tokens is token 0, and the rest are the `other`."""
    biases = {token: 50 + math.log(chance) for token, chance in ((0, share), (other, 1 - share)) if chance}
    return SamplingParams(max_tokens=tokens, temperature=1, top_p=1, min_p=0, logit_bias=biases, ignore_eos=True)


def seconds(completion: Completion) -> float:
    """Return a completion's time after its prompt."""
    return completion.timings.drafting + completion.timings.decode + completion.timings.sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="qwen3.5-0.8b", choices=[x for x in SHAPES if type(SHAPES[x]) is Qwen35])
    parser.add_argument("--type", default="Q4_K_M", type=str.upper)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shape, prompt = _Indifferent(**vars(SHAPES[arguments.shape]) | {"has_mtp": True}), list(range(300, 332))
    with tempfile.TemporaryDirectory() as folder:
        path = write_for_timing(Path(folder, "model.gguf"), shape, arguments.type)
        plain, drafting = (LLM(path, device="cpu", threads=arguments.threads, draft=x) for x in (None, "auto"))
        print("| Head | Tokens/s without | With | Accepted | Ratio |\n| --- | --- | --- | --- | --- |")
        with plain, drafting:
            for llm in plain, drafting:  # which touches the memory of the recurrent states
                llm.generate(prompt, saying_zero(0.8, _COMMON_TOKEN, 64))
            for name, (share, other) in _CASES.items():
                seeded = [replace(saying_zero(share, other, arguments.tokens), seed=x) for x in range(arguments.rounds)]
                pairs = [(plain.generate(prompt, params), drafting.generate(prompt, params)) for params in seeded]
                assert all(without.tokens == having.tokens for without, having in pairs)
                speeds = (arguments.tokens / statistics.median(map(seconds, side)) for side in zip(*pairs, strict=True))
                accepted, drafted = (
                    sum(getattr(x.usage, f"{kind}_tokens") for _, x in pairs) for kind in ("accepted", "drafted")
                )
                ratio = statistics.median(seconds(without) / seconds(having) for without, having in pairs)
                row = name, *(f"{speed:.1f}" for speed in speeds), f"{accepted} of {drafted}", f"{ratio:.2f}"
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
