"""`gpullm perplexity`: how well a model predicts a text, alone or beside another."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from typer import Option

from gpullm.benchmark import perplexity as method
from gpullm.benchmark.perplexity import SHORTEST_CHUNK, Comparison, Estimate, mean, perplexity_of
from gpullm.cli import options, reading
from gpullm.cli.additions import Adapting
from gpullm.cli.continuation import has_encoder
from gpullm.cli.progress import ProgressDisplay
from gpullm.errors import UnsupportedError
from gpullm.progress import track

logger = logging.getLogger(__name__)

_USUAL_CHUNK = 512

Figures = dict[str, Estimate | float]

_LABELS = {
    "perplexity": "Perplexity",
    "base_perplexity": "Perplexity of the base",
    "perplexity_ratio": "Ratio of the two",
    "kl_divergence": "KL divergence, mean",
    "kl_divergence_median": "  median",
    "kl_divergence_99": "  99th percentile",
    "kl_divergence_maximum": "  maximum",
    "probability_change": "Change in the right token's probability, mean",
    "probability_change_rms": "  root mean square",
    "same_best_token": "Share with the same best token",
}


@options.with_shared
def perplexity(
    running: options.Running,
    adapting: Adapting,
    file: Annotated[Path | None, Option("-f", "--file", help="The text, such as WikiText-2's wiki.test.raw.")] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Or the text itself.")] = None,
    most_chunks: Annotated[int, Option("--chunks", min=-1, help="Stop after so many; -1 for all.")] = -1,
    base_name: Annotated[
        str | None,
        Option(
            "--kl-divergence-base",
            metavar="MODEL",
            help="Also give the KL divergence from this model, such as the same one in F16. Both are loaded at once.",
        ),
    ] = None,
    output: Annotated[Literal["text", "json"], Option("-o", "--output", help="The format of the result.")] = "text",
) -> None:
    """Measure how well a model predicts a text.

    The text comes from -f, from -p or on standard input. As in llama.cpp, it is cut into chunks of -c tokens, 512 by
    default, and the second half of each is scored.
    """
    name, length = running.name(), running.context or _USUAL_CHUNK
    if length < SHORTEST_CHUNK or not most_chunks:
        raise typer.BadParameter(f"-c must be at least {SHORTEST_CHUNK}, and --chunks at least 1")
    if base_name is not None and running.split_mode:
        raise typer.BadParameter("--kl-divergence-base needs both models in one process, so leave out --split-mode")
    text = reading.required_text(prompt, file)
    with ProgressDisplay() as progress, ExitStack() as models:
        llm = models.enter_context(running.load(progress, name, context_length=length))
        if has_encoder(llm):
            raise UnsupportedError("an encoder-decoder does not predict its input, so it has no perplexity on a text")
        adapters, base = adapting.load(llm), None
        chunks = method.chunks_of(text, llm.tokenizer, length)[: None if most_chunks == -1 else most_chunks]
        if base_name is not None:
            # With a cache that is not quantized, so that the loss from one that is can be measured.
            cache_type = "f32" if running.cache_type == "f32" else "f16"
            base = models.enter_context(
                running.load(progress, base_name, context_length=length, kv_cache_type=cache_type)
            )
            method.require_same_vocabulary(llm, base)

        scores, comparisons = [], []
        for number in track(range(len(chunks)), "Scoring", progress):
            if base:
                comparisons.append(method.compare(llm, base, chunks[number], adapters))
            scores.append(comparisons[-1].logprobs if base else method.score(llm, chunks[number], adapters))
            if (number + 1).bit_count() == 1 and number + 1 < len(chunks):
                so_far = perplexity_of(np.concatenate(scores)).value
                logger.info("%.4f after %d of %d chunks", so_far, number + 1, len(chunks))
    logprobs = np.concatenate(scores)
    figures = {"perplexity": perplexity_of(logprobs)} | (_beside_base(method.joined(comparisons)) if base else {})
    counts = {"chunks": len(chunks), "chunk_length": length, "scored_tokens": len(logprobs)}
    print(_as_json(figures, counts) if output == "json" else _as_text(figures, counts))


def _beside_base(found: Comparison) -> Figures:
    changes = np.exp(found.logprobs) - np.exp(found.base_logprobs)
    return {
        "base_perplexity": perplexity_of(found.base_logprobs),
        "perplexity_ratio": perplexity_of(found.logprobs - found.base_logprobs),
        "kl_divergence": mean(found.divergences),
        "kl_divergence_median": float(np.median(found.divergences)),
        "kl_divergence_99": float(np.percentile(found.divergences, 99)),
        "kl_divergence_maximum": float(found.divergences.max()),
        "probability_change": mean(changes),
        "probability_change_rms": mean(changes**2).value ** 0.5,
        "same_best_token": mean(found.same_best),
    }


def _as_json(figures: Figures, counts: dict[str, int]) -> str:
    flat: dict[str, float] = dict(counts)
    for key, figure in figures.items():
        flat |= {key: figure.value, f"{key}_error": figure.error} if isinstance(figure, Estimate) else {key: figure}
    return json.dumps(flat)


def _as_text(figures: Figures, counts: dict[str, int]) -> str:
    rows = {
        _LABELS[key]: f"{figure.value:.6g} +/- {figure.error:.3g}" if isinstance(figure, Estimate) else f"{figure:.6g}"
        for key, figure in figures.items()
    }
    rows["Scored"] = "{scored_tokens} tokens, in {chunks} chunks of {chunk_length}".format_map(counts)
    return "\n".join(f"{label:{max(map(len, rows))}}  {shown}" for label, shown in rows.items())
