"""What a step is asked for each sequence in it, and what it gives back."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpullm.memory import Tail
from gpullm.models import Adaptation
from gpullm.sampling import DeviceSampling

GREEDY = DeviceSampling(0, 1, 0, 0, 0, np.empty(0, np.int32), np.empty((0, 3), np.float32))

Task = Literal["logits", "vectors", "scores", "source"]
"""What a step gives: the next token's logits, each token's final state, a classifier's scores, or only a cache of an
encoder's input for its decoder."""


class Variant(NamedTuple):
    """What changes the graph, and so must be the same for all sequences of a step."""

    adaptations: tuple[Adaptation, ...] = ()
    takes_vectors: bool = False
    hidden_layers: tuple[int, ...] = ()
    task: Task = "logits"
    is_long: bool = False  # whether rope takes LongRoPE's long factors


class Work(NamedTuple):
    tail: Tail
    vectors: np.ndarray | None = None
    wants_logits: bool = False
    chains: Sequence[DeviceSampling] = ()  # for each output, how the device is to pick a token
    alternatives: int | None = None  # a number asks for log-probabilities, with at least so many of the best tokens
    targets: Sequence[int] = ()  # for each output, a token to give the log-probability of


class Outcome(NamedTuple):
    """Each array has an entry for each output. What nothing in the step asked for is empty."""

    logits: np.ndarray = np.empty(0)
    picks: np.ndarray = np.empty(0)  # a token, and whether there was one to pick
    normalizers: np.ndarray = np.empty(0)  # a logit less this is a log-probability
    target_logprobs: np.ndarray = np.empty(0)
    pick_logprobs: np.ndarray = np.empty(0)
    best_tokens: np.ndarray = np.empty(0)
    best_logprobs: np.ndarray = np.empty(0)
    hidden_states: Sequence[np.ndarray] = ()  # for each layer of the variant, an entry for each token
    rows: np.ndarray = np.empty(0)  # scores, or a vector for each token


class Cost(NamedTuple):
    """Of one step, in seconds."""

    number: int
    jobs: int  # that shared it
    started: float
    drafting: float
    planning: float
    running: float
    is_over: bool = True  # or else later stages are still at it
