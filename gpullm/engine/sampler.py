"""The heads that end a step's graph. Logits are reduced and sampled where they are, so few numbers leave the device."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from gpullm.engine.batch import GREEDY, MAX_OUTPUTS, BatchItem, ItemOutput
from gpullm.graph import Tensor, ops, placeholder, state
from gpullm.graph.ops.indexing import stored_rows, write_rows
from gpullm.graph.ops.rows import max_rows
from gpullm.graph.ops.sampling import MAX_ADJUSTMENTS, SETTINGS, sample
from gpullm.sampling import DeviceSampling

Inputs = dict[Tensor, np.ndarray]
Write = Callable[[Tensor, int, np.ndarray], None]
"""Writes values into a state on the device, from a flat index."""

_CACHED_BITMASKS = 2 * MAX_OUTPUTS
_PATCHES_PER_ROW = 4  # a new token changes two entries of a row's penalties


class SamplerTables:
    """The penalties and grammar bitmasks that stay on the device, so that a step uploads only what has changed.

    A sequence's output keeps its region of `adjustments` as others join and leave the batch. `bitmasks` is an LRU
    cache, since a grammar's masks recur.
    """

    def __init__(self, vocabulary: int) -> None:
        self.region_size = min(vocabulary, MAX_ADJUSTMENTS)
        self.adjustments = state("F32", (MAX_OUTPUTS * self.region_size, 4), name="logit adjustments")
        self.bitmasks = state("I32", (_CACHED_BITMASKS, -(-vocabulary // 32)), name="token bitmasks")
        self._uploaded: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by region: a `DeviceSampling`'s two arrays
        self._regions: OrderedDict[Hashable, int] = OrderedDict()  # the least recently used is first
        self._bitmask_rows: OrderedDict[bytes, int] = OrderedDict()

    @property
    def nbytes(self) -> int:
        """The device memory that the tables take."""
        return self.adjustments.nbytes + self.bitmasks.nbytes

    def invalidate(self) -> None:
        """Forget what the device has, after a step that may not have run."""
        self._uploaded.clear()
        self._bitmask_rows.clear()

    def bitmask_row(self, bitmask: bytes | None, write: Write) -> int:
        """Return the row that has a bitmask, after uploading it if none has."""
        if bitmask is None:
            return -1
        if bitmask not in self._bitmask_rows:
            is_full = len(self._bitmask_rows) == _CACHED_BITMASKS
            row = self._bitmask_rows.popitem(last=False)[1] if is_full else len(self._bitmask_rows)
            write(self.bitmasks, row * self.bitmasks.width, np.frombuffer(bitmask, np.int32))
            self._bitmask_rows[bitmask] = row
        self._bitmask_rows.move_to_end(bitmask)
        return self._bitmask_rows[bitmask]

    def region_of(self, owner: Hashable) -> int:
        """Return an output's region. There is one for each output of a step, so no two of them get the same."""
        if owner not in self._regions:
            is_full = len(self._regions) == MAX_OUTPUTS
            self._regions[owner] = self._regions.popitem(last=False)[1] if is_full else len(self._regions)
        self._regions.move_to_end(owner)
        return self._regions[owner]

    def patches(self, region: int, sampling: DeviceSampling, write: Write) -> list[tuple[float, ...]]:
        """Return the few entries that update a region, each after its index. Many are written at once."""
        old_tokens, old_values = self._uploaded.get(region, (GREEDY.tokens, GREEDY.adjustments))
        tokens, values = sampling.tokens, sampling.adjustments
        if not len(tokens) or values is old_values:
            return []
        self._uploaded[region], common = (tokens, values), min(len(tokens), len(old_tokens))
        changed = {*range(common, min(len(tokens), common + _PATCHES_PER_ROW + 1))}
        changed.update((tokens[:common] != old_tokens[:common]).nonzero()[0].tolist())
        changed.update(at // 3 for at in (values[:common] != old_values[:common]).ravel().nonzero()[0].tolist())
        if len(changed) > _PATCHES_PER_ROW:
            write(self.adjustments, 4 * region * self.region_size, np.column_stack([tokens.astype(np.float32), values]))
            return []
        return [(region * self.region_size + at, tokens.item(at), *values[at].tolist()) for at in changed]


class TokenFeedback:
    """The last step's samples, kept on the device, so that the next step can run them before the host reads them.

    The buffer has two numbers for each sample, and then the tokens that came from the host.
    """

    def __init__(self, batch_tokens: int) -> None:
        self.buffer = state("I32", (2 * (MAX_OUTPUTS + batch_tokens),), name="token feedback")


class FedTokens:
    """A batch's tokens in a graph, of which some come from a `TokenFeedback`."""

    def __init__(self, feedback: TokenFeedback, from_host: Tensor) -> None:
        self._targets, self._sources = (placeholder("I32", from_host.shape, length=from_host.length) for _ in range(2))
        self._buffer = write_rows(feedback.buffer, from_host, self._targets)
        self.tokens = stored_rows(self._buffer, self._sources)
        self._rows: Tensor | None = None

    def store(self, samples: Tensor) -> Tensor:
        """Return the write that keeps this step's samples for the next."""
        self._rows = placeholder("I32", samples.shape[:1], length=samples.length)
        return write_rows(ops.reshape(self._buffer, -1, 2), samples, self._rows)

    def inputs(self, tokens: int, outputs: int, pending: dict[int, int]) -> Inputs:
        """Return its inputs. `pending` has, for each token that is fed back, its output row in the last step."""
        assert self._rows
        targets = np.arange(2 * MAX_OUTPUTS, 2 * MAX_OUTPUTS + tokens, dtype=np.int32)
        sources = targets.copy()
        sources[list(pending)] = [2 * row for row in pending.values()]
        return {self._targets: targets, self._sources: sources, self._rows: np.arange(outputs, dtype=np.int32)}


class Head:
    """The end of a graph whose step only writes to the KV cache, and the base of the others.

    Its methods take a step's items in the order of their rows, which starts with those that want logits.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.outputs = list(outputs)

    def late_inputs(self, items: Sequence[BatchItem], write: Write) -> Inputs:
        """Return the inputs that are needed only after the forward pass."""
        return {}

    def fetched(self, items: Sequence[BatchItem]) -> list[int]:
        """Return how many entries of each output are needed."""
        return [0] * len(self.outputs)

    def split(self, items: Sequence[BatchItem], arrays: Sequence[np.ndarray]) -> Iterator[ItemOutput]:
        """Yield each item's part of the outputs."""
        return (ItemOutput() for _ in items)


class RowsHead(Head):
    """A head that gives a tensor's rows: one for each token, or one for each output."""

    def __init__(self, tensor: Tensor, *, per_token: bool) -> None:
        super().__init__([tensor])
        self._per_token = per_token

    def fetched(self, items: Sequence[BatchItem]) -> list[int]:
        return [sum(self._counts(items))]

    def split(self, items: Sequence[BatchItem], arrays: Sequence[np.ndarray]) -> Iterator[ItemOutput]:
        return (ItemOutput(rows=rows) for rows in np.split(arrays[0], np.cumsum(self._counts(items))[:-1]))

    def _counts(self, items: Sequence[BatchItem]) -> list[int]:
        return [item.chunk.length if self._per_token else item.chunk.outputs for item in items]


class HiddenStatesHead(Head):
    """A head that gives some blocks' outputs for each token.

    It also computes the `final` state, since the KV cache must be filled in all layers.
    """

    def __init__(self, final: Tensor, hidden_states: Sequence[Tensor]) -> None:
        super().__init__([final, *hidden_states])

    def fetched(self, items: Sequence[BatchItem]) -> list[int]:
        return [0, *[sum(item.chunk.length for item in items)] * (len(self.outputs) - 1)]

    def split(self, items: Sequence[BatchItem], arrays: Sequence[np.ndarray]) -> Iterator[ItemOutput]:
        ends = np.cumsum([item.chunk.length for item in items])[:-1]
        by_item = zip(*(np.split(array, ends) for array in arrays[1:]), strict=True)
        return (ItemOutput(hidden_states=own) for own in by_item)


class SamplingHead(Head):
    """A head that samples from the logits, and finds log-probabilities if `top_logprobs` is a number."""

    def __init__(
        self,
        logits: Tensor,
        tables: SamplerTables,
        *,
        hidden_states: Sequence[Tensor] = (),
        top_logprobs: int | None = None,
        fed: FedTokens | None = None,
    ) -> None:
        rows, length, self._tables = logits.shape[0], logits.length, tables
        self._settings = placeholder("F32", (rows, len(SETTINGS)), length=length, name="sampling", is_late=True)
        self._targets = placeholder("I32", (rows, 1), length=length, name="targets", is_late=True)
        self._patch_count = count = placeholder("I32", (1,), name="count of patches", is_late=True)
        self._patch_indexes = placeholder("I32", (rows * _PATCHES_PER_ROW,), length=count, is_late=True)
        self._patches = placeholder("F32", (rows * _PATCHES_PER_ROW, 4), length=count, name="patches", is_late=True)
        adjustments = write_rows(tables.adjustments, self._patches, self._patch_indexes)
        named = {"logits": logits, "samples": sample(logits, self._settings, adjustments, tables.bitmasks)}
        if top_logprobs is not None:
            peaks = max_rows(logits)
            normalizers = named["normalizers"] = peaks + ops.log(ops.sum_rows(ops.exp(logits - peaks)))

            def logprobs(tokens: Tensor) -> Tensor:
                return ops.reshape(ops.get_rows(logits[..., None], tokens), tokens.shape) - normalizers

            named["target_logprobs"] = logprobs(self._targets)
            named["sample_logprobs"] = logprobs(named["samples"][:, :1])
            if top_logprobs:
                named["best_tokens"] = ops.top_k(logits, min(top_logprobs, logits.width))
                named["best_logprobs"] = logprobs(named["best_tokens"])
        self._names, self._writes = list(named), [fed.store(named["samples"])] if fed else []
        self._layers = len(hidden_states)
        super().__init__([*self._writes, *named.values(), *hidden_states])

    def late_inputs(self, items: Sequence[BatchItem], write: Write) -> Inputs:
        tables = self._tables
        settings: list[tuple[float, ...]] = []
        patches: list[tuple[float, ...]] = []
        for item in items:
            for at, sampling in enumerate(item.sampling() if item.sampling else [GREEDY] * item.chunk.outputs):
                top_k, top_p, min_p, temperature, draw, tokens, _, bitmask = sampling
                region = tables.region_of((item.chunk.sequence.row, at)) if len(tokens) else 0
                patches += tables.patches(region, sampling, write)
                temperature = min(max(temperature, 0), 1e38)  # an infinite one would make NaN of a banned token
                places = region * tables.region_size, len(tokens), tables.bitmask_row(bitmask, write)
                settings.append((top_k, top_p, min_p, temperature, draw, *places))
        inputs = {
            self._settings: np.array(settings, np.float32),
            self._patch_count: np.array([len(patches)], np.int32),
            self._patch_indexes: np.array([patch[0] for patch in patches], np.int32),
            self._patches: np.array([patch[1:] for patch in patches], np.float32),
        }
        if "normalizers" in self._names:
            targets = [token for item in items for token in item.targets or [0] * item.chunk.outputs]
            inputs[self._targets] = np.array(targets, np.int32)
        return inputs

    def fetched(self, items: Sequence[BatchItem]) -> list[int]:
        with_logits = sum(item.chunk.outputs for item in items if item.wants_logits)
        rows, tokens = sum(item.chunk.outputs for item in items), sum(item.chunk.length for item in items)
        return [*[0] * len(self._writes), with_logits, *[rows] * (len(self._names) - 1), *[tokens] * self._layers]

    def split(self, items: Sequence[BatchItem], arrays: Sequence[np.ndarray]) -> Iterator[ItemOutput]:
        arrays, row, token = arrays[len(self._writes) :], 0, 0
        for item in items:
            length, outputs = item.chunk.length, item.chunk.outputs
            own = {name: array[row : row + outputs] for name, array in zip(self._names, arrays, strict=False)}
            yield ItemOutput(**own, hidden_states=[array[token : token + length] for array in arrays[len(own) :]])
            row, token = row + outputs, token + length
