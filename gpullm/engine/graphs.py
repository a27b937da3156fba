"""The graphs that steps run: the sizes that they come in, and which part of a model each task takes."""

from typing import NamedTuple

from gpullm.engine.readout import Effects, Readout, Rows
from gpullm.engine.work import Task, Variant
from gpullm.memory import Cache, CachedStep, WholeStep
from gpullm.models import Forward, Model

BUCKETS = (1, 4, 16, 64, 512)
"""The capacities that Programs are planned for. Unused capacity is not computed, so they only choose kernels."""

MAX_OUTPUTS = 128
"""The tokens that get logits in one step. With a large vocabulary, those are most of a device's working memory."""


class Bucket(NamedTuple):
    """What one Program is planned for."""

    tokens: int = 1
    outputs: int = 1
    variant: Variant = Variant()
    alternatives: int | None = None
    is_scattered: bool = False  # many sequences with few tokens each, as in decoding


def is_whole(model: Model, task: Task) -> bool:
    """Whether its tokens also see those after them, so that a text cannot be cut into steps."""
    return not model.is_causal or (model.start_token is not None and task != "logits")


def build(model: Model, cache: Cache, bucket: Bucket) -> tuple[CachedStep, Forward]:
    adaptations, takes_vectors, _, task, is_long = bucket.variant
    if is_whole(model, task):
        whole = WholeStep(cache, bucket.tokens, bucket.outputs)
        return whole, (model.forward if model.start_token is None else model.encode)(whole, adaptations)
    width = model.width if takes_vectors else None
    step = CachedStep(cache, bucket.tokens, bucket.outputs, width, is_scattered=bucket.is_scattered, is_long=is_long)
    return step, model.forward(step, adaptations)


def readout_of(step: CachedStep, forward: Forward, bucket: Bucket) -> Readout | Rows | Effects:
    match bucket.variant.task:
        case "source":
            return Effects(step.writes)
        case "vectors":
            return Rows(forward.final, per_token=True)
        case "scores":
            assert forward.scores
            return Rows(forward.scores, per_token=False)
    assert forward.logits
    chosen = [forward.hidden_states[layer] for layer in bucket.variant.hidden_layers]
    return Readout(forward.logits, chosen, alternatives=bucket.alternatives)
