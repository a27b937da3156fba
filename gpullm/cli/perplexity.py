"""The `gpullm perplexity` command, which measures how well a model predicts a text, alone or against a base model."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from typer import Option

from gpullm.benchmark import perplexity as method
from gpullm.benchmark.perplexity import MIN_CHUNK_LENGTH, Comparison, Estimate, mean, perplexity_of
from gpullm.cli import options, reading
from gpullm.cli.progress import ProgressDisplay
from gpullm.errors import UnsupportedError
from gpullm.progress import track

logger = logging.getLogger(__name__)

_DEFAULT_CHUNK = 512

Metrics = dict[str, Estimate | float]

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


@options.with_option_groups
def perplexity(
    model: options.RunOptions,
    adapter_options: options.AdapterOptions,
    file: Annotated[
        Path | None, Option("-f", "--file", help="Score this file, such as WikiText-2's wiki.test.raw.")
    ] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Score this text.")] = None,
    max_chunks: Annotated[int, Option("--chunks", min=-1, help="Stop after N chunks. -1 scores all.")] = -1,
    base_name: Annotated[
        str | None,
        Option(
            "--kl-divergence-base",
            metavar="MODEL",
            help="Also report the KL divergence from this model, such as the F16 original. Both are loaded at once.",
        ),
    ] = None,
    output: Annotated[
        Literal["text", "json"], Option("-o", "--output", help="Print the result in this format.")
    ] = "text",
) -> None:
    """Measure how well a model predicts a text.

    The text comes from -f, -p or standard input. As in llama.cpp, it is cut into chunks of -c tokens, 512 by
    default, and the second half of each is scored.
    """
    name, length = model.name(), model.context or _DEFAULT_CHUNK
    if length < MIN_CHUNK_LENGTH or not max_chunks:
        raise typer.BadParameter(f"-c must be at least {MIN_CHUNK_LENGTH}, and --chunks at least 1")
    if base_name is not None and model.split_mode:
        raise typer.BadParameter("--kl-divergence-base needs both models in one process, so leave out --split-mode")
    text = reading.required_text(prompt, file)
    with ProgressDisplay() as progress, ExitStack() as models:
        llm = models.enter_context(model.load(progress, name, context_length=length, draft=None))
        if llm.is_encoder_decoder:
            raise UnsupportedError("an encoder-decoder does not predict its input, so it has no perplexity on a text")
        adapters, base = adapter_options.load(llm), None
        chunks = method.chunks_of(text, llm.tokenizer, length)[: None if max_chunks == -1 else max_chunks]
        if base_name is not None:
            # The base's KV cache is never quantized, so that the loss from quantizing one can be measured.
            own = {"key_cache_type": model.key_cache_type, "value_cache_type": model.value_cache_type}
            exact = {key: "f32" if (x or model.cache_type or "").lower() == "f32" else "f16" for key, x in own.items()}
            base = models.enter_context(model.load(progress, base_name, context_length=length, draft=None, **exact))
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
    metrics = {"perplexity": perplexity_of(logprobs)} | (
        _comparison_metrics(method.joined(comparisons)) if base else {}
    )
    counts = {"chunks": len(chunks), "chunk_length": length, "scored_tokens": len(logprobs)}
    print(_as_json(metrics, counts) if output == "json" else _as_text(metrics, counts))


def _comparison_metrics(found: Comparison) -> Metrics:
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


def _as_json(metrics: Metrics, counts: dict[str, int]) -> str:
    flat: dict[str, float] = dict(counts)
    for key, metric in metrics.items():
        flat |= {key: metric.value, f"{key}_error": metric.error} if isinstance(metric, Estimate) else {key: metric}
    return json.dumps(flat)


def _as_text(metrics: Metrics, counts: dict[str, int]) -> str:
    rows = {
        _LABELS[key]: f"{metric.value:.6g} +/- {metric.error:.3g}" if isinstance(metric, Estimate) else f"{metric:.6g}"
        for key, metric in metrics.items()
    }
    rows["Scored"] = "{scored_tokens} tokens, in {chunks} chunks of {chunk_length}".format_map(counts)
    return "\n".join(f"{label:{max(map(len, rows))}}  {shown}" for label, shown in rows.items())
