"""The benchmark of batching, prefix reuse, drafts and mixed LoRAs, each against the same requests without it.

    python -m bench.engine_speed MODEL [--device cuda] [--draft SMALLER_MODEL]

The two ways take turns, round by round. All requests use the default samplers, with fixed seeds.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

from bench.synthetic import finish
from gpullm import LLM, Adapter, SamplingParams
from gpullm.benchmark.ceilings import seconds

Way = Callable[[], object]


def random_loras(llm: LLM, model: str, count: int, rank: int) -> list[Adapter]:
    """Load so many different LoRAs in float16, each of which changes every matrix of every block."""
    reader, random, adapters = gguf.GGUFReader(model), np.random.default_rng(0), []
    matrices = [one for one in reader.tensors if one.name.startswith("blk.") and len(one.shape) == 2]
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            path = Path(folder, f"{index}.gguf")
            file = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
            file.add_type("adapter")
            file.add_string("adapter.type", "lora")
            for matrix in matrices:
                columns, rows = matrix.shape
                for half, shape in ("a", (rank, columns)), ("b", (rows, rank)):
                    file.add_tensor(f"{matrix.name}.lora_{half}", random.normal(0, 0.02, shape).astype(np.float16))
            finish(file)
            adapters.append(llm.load_adapter(path))
    return adapters


def comparisons(llm: LLM, adapters: list[Adapter]) -> dict[str, tuple[Way, Way]]:
    """Return each kind of work without its feature and with it."""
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
    adapted = [replace(plain, adapters=[adapter]) for adapter in adapters]
    batch = partial(llm.generate_batch, [text[at : at + 8] for at in range(len(adapters))])
    pairs[f"{len(adapters)} LoRAs in a batch, against one"] = partial(batch, adapted[0]), partial(batch, adapted)
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Seconds: the median of {arguments.rounds}\n\n| Work | Without | With | Ratio |\n| --- | --- | --- | --- |")
    with LLM(arguments.model, device=arguments.device, draft=arguments.draft) as llm:
        for name, ways in comparisons(llm, random_loras(llm, arguments.model, 8, arguments.lora_rank)).items():
            _warm_up, *rounds = ([seconds(way) for way in ways] for _ in range(1 + arguments.rounds))
            without, having = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {without:.3f} | {having:.3f} | {without / having:.2f} |", flush=True)


if __name__ == "__main__":
    main()
