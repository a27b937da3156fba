"""What batching, prefix reuse and drafts gain, each over the same requests without it, in one run.

    python -m bench.engine_speed MODEL [--device cuda] [--draft SMALLER_MODEL]

The two ways take turns, round by round. All requests use the default samplers, with fixed seeds.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

from gpullm import LLM, SamplingParams
from gpullm.benchmark.ceilings import seconds

Way = Callable[[], object]


def comparisons(llm: LLM) -> dict[str, tuple[Way, Way]]:
    text = llm.tokenizer.encode(topics["objects"])
    plain = SamplingParams(max_tokens=64, seed=0, ignore_eos=True, cache_prompt=False, draft_tokens=0)

    def one_by_one(prompts: list[list[int]]) -> None:
        for prompt in prompts:
            llm.generate(prompt, plain)

    pairs: dict[str, tuple[Way, Way]] = {}
    for count in (8, 32):
        prompts = [text[at : at + 8] for at in range(count)]
        pairs[f"{count} requests in a batch"] = (
            partial(one_by_one, prompts),
            partial(llm.generate_batch, prompts, plain),
        )
    first_token = replace(plain, max_tokens=1)
    changes = {
        "First token after a cached prompt of 512": (text[:512], first_token, replace(first_token, cache_prompt=True)),
        "Drafts, repeating a text": (text[:96] * 3 + text[:16], plain, replace(plain, draft_tokens=None)),
        "Drafts, writing freely": (text[:16], plain, replace(plain, draft_tokens=None)),
    }
    for name, (prompt, without, having) in changes.items():
        if name.startswith("Drafts"):  # so that only decoding is timed
            without, having = replace(without, cache_prompt=True), replace(having, cache_prompt=True)
        pairs[name] = partial(llm.generate, prompt, without), partial(llm.generate, prompt, having)
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Seconds: the median of {arguments.rounds}\n\n| Work | Without | With | Ratio |\n| --- | --- | --- | --- |")
    with LLM(arguments.model, device=arguments.device, draft=arguments.draft) as llm:
        for name, ways in comparisons(llm).items():
            _warm_up, *rounds = ([seconds(way) for way in ways] for _ in range(1 + arguments.rounds))
            without, having = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {without:.3f} | {having:.3f} | {without / having:.2f} |", flush=True)


if __name__ == "__main__":
    main()
