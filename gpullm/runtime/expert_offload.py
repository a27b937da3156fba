"""The pass that lets a GPU run experts which live in host memory, through its `ExpertCache`.

It finds each offloaded layer's experts in a graph, with their biases, scales and LoRAs. A large step runs them on the
GPU, after a host call that stages the layer. A small step runs them twice, and merges the results:

    GPU    ... router | cached experts                      | merge ...
    host              fetch    dispatch              collect
    CPU                                | the misses |

A pair is a token with one of its experts. The CPU's graph has an entry for each pair that missed, so it is as quick as
they are few. The GPU computes every pair, and a miss with whatever expert is in the first slot.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpullm.backends import Call
from gpullm.backends.multi_output import Result, multi_output, part, results_of
from gpullm.graph import Layout, Tensor, rewrite
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.ops.views import cont, reshape
from gpullm.runtime.bindings import entries_in_use
from gpullm.runtime.expert_cache import ExpertCache, OffloadedLayer, Reply

Inputs = Mapping[Tensor, np.ndarray]

HostCall = Callable[[Call, Inputs], None]
"""What the host does between two segments. It gets its node's memory, and the step's inputs."""


def offload_experts(outputs: Sequence[Tensor], caches: Sequence[ExpertCache]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the outputs of a graph that uses the caches, and the host calls that it must make, in order."""
    homes = {x: (cache, layer) for cache in caches for layer in cache.layers.values() for x in layer.matrices}
    host_calls: list[Tensor] = []
    staged: dict[ExpertCache, _Staging] = {}  # the latest layer of each

    def offloaded(mix: Tensor, original: Tensor) -> Tensor:
        nodes = _per_pair_nodes(mix.input("results")) if mix.op == "mix_experts" else []
        if not (matmul := next((x for x in nodes if x.op == "mul_mat_id" and x.input("matrix") in homes), None)):
            return mix
        (cache, layer), ids = homes[matmul.input("matrix")], matmul.input("ids")
        if cache.streams(layer, ids.size):
            if cache in staged:
                staged[cache].following = layer
            staged[cache] = _Staging(cache, layer)
            # Reading the activations puts this after the layer before, which needs the same buffer.
            host_calls.append(_host_call(staged[cache].stage, ids, matmul.input("x")))
            results = _on_gpu(nodes, layer.staged, ids)
        else:
            results, calls = _SplitExperts(cache, layer).graph(nodes, ids)
            host_calls.extend(calls)
        return replace(mix, inputs=(results, *mix.inputs[1:]))

    return rewrite(outputs, offloaded) if caches else list(outputs), host_calls


class _Staging:
    """The host call before a layer of a large step."""

    def __init__(self, cache: ExpertCache, layer: OffloadedLayer) -> None:
        self._cache, self._layer = cache, layer
        self.following: OffloadedLayer | None = None

    def stage(self, call: Call, inputs: Inputs) -> None:
        self._cache.stage(self._layer, self.following)


class _SplitExperts:
    """A layer of a small step, whose hits run on the GPU while its misses run on the CPU."""

    def __init__(self, cache: ExpertCache, layer: OffloadedLayer) -> None:
        self._cache, self._layer, self._memory = cache, layer, cache.gpu.buffer_type.memory
        self._reply: Reply
        # What one host call leaves for the next.
        self._downloads: list[Callable[[], np.ndarray]] = []
        self._tokens, self._used, self._misses = 0, 0, np.empty(0, int)

    def graph(self, nodes: Sequence[Tensor], ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return what replaces the last of a layer's per-pair nodes, and its host calls."""
        pairs, self._used = ids.size, ids.width
        read = (x for node in nodes for x in node.inputs if x.length and x not in nodes)
        sent = list(dict.fromkeys([ids, *read]))
        fetch = _host_call(self._fetch, *map(cont, sent))

        hits = _on_gpu(nodes, self._layer.cached, reshape(stored_rows(self._layer.table, ids), ids.shape))
        launch = _host_call(lambda call, inputs: None, hits)  # so that the GPU starts on them before the CPU starts
        self._reply = self._cache.reply(hits.shape)
        merged = replace(hits, op="merge_experts", inputs=(hits, *self._reply.leaves), options={})

        count = Tensor("input", "I32", (1,), options={"pairs_per_token": ids.width}, name="expert misses")
        per_miss = [Result(x.dtype, (pairs, 1, *x.shape[2:])) for x in sent]
        like = Tensor("input", "I32", (pairs,), length=count)
        dispatch = multi_output("host_call", per_miss, [count], {"run": self._dispatch}, like)
        misses = _on_cpu(nodes, {x: part(dispatch, at) for at, x in enumerate(sent)})
        return merged, [fetch, launch, dispatch, _host_call(self._collect, misses)]

    def _fetch(self, call: Call, inputs: Inputs) -> None:
        """Queue the download of the ids and the activations, ahead of the GPU's own experts."""
        self._tokens = tokens = entries_in_use(call.output.tensor, inputs)
        self._downloads = [self._memory.download(x.memory[: tokens * _entry_bytes(x.tensor)]) for x in call.inputs]
        self._cache.admit_arrivals()

    def _dispatch(self, call: Call, inputs: Inputs) -> None:
        """Find the misses, and give the CPU their inputs."""
        self._misses = misses = self._cache.look_up(self._layer, self._downloads[0]().view(np.int32))
        call.inputs[0].memory.view(np.int32)[0] = len(misses)
        for download, target in zip(self._downloads, results_of(call.output), strict=True) if len(misses) else ():
            rows = download().reshape(-1, _entry_bytes(target.tensor))
            sharing = self._tokens * self._used // len(rows)  # the pairs that read one row
            # In its default mode, NumPy would copy them twice.
            rows.take(misses // sharing, 0, target.memory.reshape(-1, rows.shape[1])[: len(misses)], mode="clip")
        self._downloads = []

    def _collect(self, call: Call, inputs: Inputs) -> None:
        """Leave the CPU's results where the GPU's next segment reads them."""
        (results,), misses, (_, places, rows) = call.inputs, self._misses, self._reply
        size = len(misses) * _entry_bytes(results.tensor)
        places[:] = -1
        places[misses] = np.arange(len(misses))
        rows[:size] = results.memory[:size]


def _per_pair_nodes(results: Tensor) -> list[Tensor]:
    """Return the nodes that lead from a layer's activations and expert ids to these results, inputs first."""
    if len(results.shape) != 3 or results.dtype != "F32" or not results.inputs:
        return []
    earlier = dict.fromkeys(node for x in results.inputs for node in _per_pair_nodes(x))
    is_indexed = results.op == "mul_mat_id" or (results.op == "gather" and results.input("source").op == "constant")
    return [*earlier, results] if earlier or is_indexed else []


def _on_gpu(nodes: Sequence[Tensor], stacks: Mapping[Tensor, Tensor], places: Tensor) -> Tensor:
    """Return the last node, with each matmul reading its experts from these places of another stack."""
    copies: dict[Tensor, Tensor] = {}
    for node in nodes:
        inputs = [copies.get(x, x) for x in node.inputs]
        if inputs[0] in stacks:
            inputs = [stacks[inputs[0]], inputs[1], places]
        copies[node] = replace(node, inputs=tuple(inputs))
    return copies[nodes[-1]]


def _on_cpu(nodes: Sequence[Tensor], per_miss: Mapping[Tensor, Tensor]) -> Tensor:
    """Return the last node, for tokens that have one expert each. `per_miss` has what stands for the inputs."""
    copies, like = dict(per_miss), next(iter(per_miss.values()))
    for node in nodes:
        view = node.view and Layout(
            node.view.offset, (*[node.view.strides[0] // node.shape[1]] * 2, node.view.strides[2])
        )
        inputs = tuple(copies.get(x, x) for x in node.inputs)
        copies[node] = replace(node, shape=(*like.shape, node.width), inputs=inputs, length=like.length, view=view)
    return copies[nodes[-1]]


def _host_call(run: HostCall, *inputs: Tensor) -> Tensor:
    return Tensor("host_call", "I8", (inputs[0].shape[0], 1), inputs, {"run": run}, inputs[0].length)


def _entry_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.shape[0]
