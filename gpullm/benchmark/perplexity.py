"""Perplexity by llama.cpp's method, and the KL divergence between two models' predictions.

The text is cut into chunks of one context each, and each chunk starts afresh. Only the predictions in its second half
count, so that each has at least half a context behind it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpullm.engine.batch import MAX_OUTPUTS
from gpullm.engine.tasks import log_softmax, require_finite
from gpullm.errors import UnsupportedError
from gpullm.llm import LLM
from gpullm.models import Adapter
from gpullm.tokenizers import Tokenizer

MIN_CHUNK_LENGTH = 8


class Estimate(NamedTuple):
    """A mean and its standard error."""

    value: float
    error: float  # one standard error, as if the tokens were independent

    def exp(self) -> "Estimate":
        """Return the exponential of this estimate, with its error propagated to first order."""
        return Estimate(value := float(np.exp(self.value)), value * self.error)


class Comparison(NamedTuple):
    """Two models' predictions, with an entry for each scored token."""

    logprobs: np.ndarray
    base_logprobs: np.ndarray
    divergences: np.ndarray  # KL(base || model), in nats
    same_best: np.ndarray


def mean(values: np.ndarray) -> Estimate:
    """Return the mean of `values` and its standard error."""
    return Estimate(
        float(values.mean(dtype=np.float64)), float(values.std(ddof=1, dtype=np.float64) / len(values) ** 0.5)
    )


def perplexity_of(logprobs: np.ndarray) -> Estimate:
    """Return the perplexity of tokens with these log-probabilities."""
    return mean(-logprobs).exp()


def chunks_of(text: str, tokenizer: Tokenizer, length: int) -> np.ndarray:
    """Tokenize a text into `[chunks, length]`, dropping the remainder.

    If the model wants a BOS token, it replaces each chunk's first token.
    """
    opening = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token]
    tokens = opening + tokenizer.encode(text, add_special=False, parse_special=False)
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, and one chunk takes {length}; give more, or a smaller -c")
    chunks = np.array(tokens[: len(tokens) - len(tokens) % length]).reshape(-1, length)
    chunks[:, : len(opening)] = opening
    return chunks


def score(llm: LLM, chunk: np.ndarray, adapters: Sequence[Adapter] = ()) -> np.ndarray:
    """Return the log-probabilities of the tokens in a chunk's second half."""
    return require_finite(llm.score(chunk, adapters=adapters)[len(chunk) // 2 :])


def require_same_vocabulary(llm: LLM, base: LLM) -> None:
    """Raise `UnsupportedError` unless both models have the same tokens."""
    if llm.metadata.get("tokenizer.ggml.tokens") != base.metadata.get("tokenizer.ggml.tokens"):
        raise UnsupportedError("the two models have different vocabularies, so their predictions cannot be compared")


def compare(llm: LLM, base: LLM, chunk: np.ndarray, adapters: Sequence[Adapter] = ()) -> Comparison:
    """Compare two models' predictions on a chunk's second half. Only `llm` gets the adapters.

    The logits come one step at a time, so memory does not grow with the chunk.
    """
    half, parts = len(chunk) // 2, []
    with llm.sequence(adapters=adapters) as ours, base.sequence() as theirs:
        for sequence in (ours, theirs):
            sequence.append(chunk[:half])
        for start in range(half, len(chunk) - 1, MAX_OUTPUTS):
            targets = chunk[start + 1 : start + 1 + MAX_OUTPUTS]
            given, rows = chunk[start : start + len(targets)], np.arange(len(targets))
            model, truth = (log_softmax(sequence.append(given, all_logits=True)) for sequence in (ours, theirs))
            divergences = (np.exp(truth) * (truth - model)).sum(axis=1)
            parts.append(
                Comparison(model[rows, targets], truth[rows, targets], divergences, model.argmax(1) == truth.argmax(1))
            )
    return joined(parts)


def joined(parts: Sequence[Comparison]) -> Comparison:
    """Concatenate comparisons into one."""
    return Comparison(*map(np.concatenate, zip(*parts, strict=True)))
