"""What the model runner is given for each sequence of a step, and what it gives back."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpullm.kv_cache import ScheduledChunk
from gpullm.models import Model, ScaledAdapter
from gpullm.sampling import DeviceSampling

MAX_OUTPUTS = 128
"""The most tokens that get logits in one step. With a large vocabulary, those are most of a device's working memory."""

USUAL_BATCH_TOKENS = 512
"""The token budget of a step on the CPU, and on a GPU that has no memory for a larger one."""

GREEDY = DeviceSampling(0, 1, 0, 0, 0, np.empty(0, np.int32), np.empty((0, 3), np.float32))

Task = Literal["logits", "vectors", "scores", "encode"]
"""What a step gives: the next token's logits, each token's final state, a classifier's scores, or only the keys and
values of an encoder's input, for its decoder's cross-attention."""


class BatchKey(NamedTuple):
    """What changes the graph, and so must be the same for all sequences of a batch."""

    task: Task = "logits"
    hidden_layers: tuple[int, ...] = ()
    is_long: bool = False  # whether rope takes LongRoPE's long factors


class BatchItem(NamedTuple):
    """One sequence's part in a step."""

    chunk: ScheduledChunk
    vectors: np.ndarray | None = None  # `[count, depth, hidden size]`, for those of its tokens that are embeddings
    wants_logits: bool = False
    # Says how the device is to sample each output. It is called only once the previous step's tokens are known.
    sampling: Callable[[], Sequence[DeviceSampling]] | None = None
    top_logprobs: int | None = None  # a number asks for log-probabilities, with at least so many of the best tokens
    targets: Sequence[int] = ()  # for each output, a token to give the log-probability of
    adapters: Sequence[ScaledAdapter] = ()


class ItemOutput(NamedTuple):
    """What a step gives for one item. Each array has an entry for each output, or is empty if nobody asked for it."""

    logits: np.ndarray = np.empty(0)
    samples: np.ndarray = np.empty(0)  # a token, and whether there was one to sample
    normalizers: np.ndarray = np.empty(0)  # a logit less this is a log-probability
    target_logprobs: np.ndarray = np.empty(0)
    sample_logprobs: np.ndarray = np.empty(0)
    best_tokens: np.ndarray = np.empty(0)
    best_logprobs: np.ndarray = np.empty(0)
    hidden_states: Sequence[np.ndarray] = ()  # for each of the key's layers, an entry for each token
    rows: np.ndarray = np.empty(0)  # scores, or a vector for each token


class StepStats(NamedTuple):
    """The size of one step, and its times in seconds."""

    number: int
    requests: int  # that shared it
    started: float
    drafting: float
    planning: float
    running: float
    is_over: bool = True  # or else it is still in flight
    is_alone: bool = True  # whether the engine had only one request
    expert_hits: int = 0
    expert_misses: int = 0


def is_non_causal(model: Model, task: Task) -> bool:
    """Return whether a task's tokens also see those after them, so that a text cannot be cut into chunks."""
    return not model.is_causal or (model.start_token is not None and task != "logits")
