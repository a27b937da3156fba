"""The CPU back end, which binds each node to a kernel of `kernels_cpu` and runs them all on a thread team."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from gpullm.backends import lowering
from gpullm.backends.buffers import HOST, BufferType
from gpullm.backends.cpu import attention, encoding, matmul, numa, routing, rows, sparse
from gpullm.backends.protocol import Call
from gpullm.graph import Tensor
from gpullm.graph.definitions import ops_where
from gpullm.progress import Progress, track
from gpullm.quant import ENCODABLE
from gpullm.storage import kernel_cache
from kernels_cpu import sizes
from kernels_cpu.compiler_pool import CompilerPool, slowest_first
from kernels_cpu.library import Kernel, Library
from kernels_cpu.team import SCHEDULER_KERNELS, Launch, Nodes, Team

_LAUNCHERS: dict[str, Callable[..., Launch | list[Launch]]] = {
    **dict.fromkeys(ops_where(lambda op: op.is_elementwise), rows.elementwise),
    **dict.fromkeys(ops_where(lambda op: op.is_norm), rows.normalize),
    **dict.fromkeys(ops_where(lambda op: op.is_recurrent), rows.recurrent),
    "decode": rows.decode,
    "encode": encoding.encode,
    "gather": partial(rows.indexed, False),
    "set_rows": lambda threads, output, target, *others, **options: rows.indexed(
        True, threads, target, *others, **options
    ),
    "saved_states": lambda threads, output, _, states, slots: rows.indexed(False, threads, output, states, slots, 0),
    "select_experts": routing.select_experts,
    "mix_experts": routing.mix_experts,
    "mix_experts_add": routing.mix_experts,
    "soft_max": rows.soft_max,
    "sum_rows": rows.reduce,
    "max_rows": rows.reduce,
    "hadamard": rows.hadamard,
    "relative_bias": rows.relative_bias,
    "depth_attention": rows.depth_attention,
    "sort": rows.sort,
    "sample": rows.sample,
    "get_rows": matmul.get_rows,
    "quantize": matmul.quantize,
    "route": matmul.route,
    **dict.fromkeys(("mix_streams", "add_to_streams"), rows.streams),
    "score_blocks": sparse.score_blocks,
    "select_blocks": sparse.select_blocks,
    "hash_ngrams": sparse.hash_ngrams,
    "batched_product": matmul.batched,
    "solve_tri": matmul.solve_tri,
    "rope_table": attention.rope_table,
    "rotate": attention.rotate,
    "flash_attn_ext": attention.attend,
    "attention_splits": attention.attend,
    "attention_merge": attention.merge,
}


class CpuBackend:
    """The `Backend` of the CPU. Steps of more than one token run on `prefill_threads`, and others on `threads`."""

    name = "cpu"
    buffer_type = HOST
    failure = None

    def __init__(self, threads: int, prefill_threads: int, teams: list[Team] | None = None, nodes: Nodes = ()) -> None:
        """Make the back end, with its threads and weights on these NUMA nodes.

        It shares a team of its size and nodes in `teams`, or adds one, which then outlives it.
        """
        self.threads, self.prefill_threads = threads, prefill_threads
        self._library = Library(kernel_cache("cpu"))
        size, shared = max(threads, prefill_threads), [] if teams is None else teams
        self._compilers = CompilerPool(self._library, size)
        self._deferred: list[Kernel] | None = None  # the missing kernels, while loading
        fitting = (team for team in shared if team.threads == size and set(team.nodes) == set(nodes))
        self._team, self._is_shared = next(fitting, None) or Team(size, self._library, nodes), teams is not None
        shared += [self._team] * (self._team not in shared)
        place = partial(numa.place, self._team.nodes) if nodes else None
        self.matrix_buffer_type = BufferType("cpu-repacked", HOST.memory, sizes.pieces, place)
        mul_mat = partial(matmul.mul_mat, bands=len(nodes) or 1)
        self._launchers = _LAUNCHERS | dict.fromkeys(ops_where(lambda op: op.is_matmul), mul_mat)

    def supports(self, node: Tensor) -> bool:
        if node.op == "encode":
            return node.dtype in ENCODABLE
        return node.op == "rope" or node.op in self._launchers

    def lower(self, node: Tensor) -> Tensor:
        if node.definition.is_matmul:
            return matmul.lower(node)
        if node.op == "flash_attn_ext":
            return attention.lower(node, self.prefill_threads)
        return lowering.rope_by_table(node) if node.op == "rope" else node

    def fuse(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        # An expert cache's misses have an entry for each of a token's experts.
        nodes = (output.tensor for output, _ in calls)
        is_prefill = any(x.length and x.shape[0] > x.length.options.get("pairs_per_token", 1) for x in nodes)
        threads = self.prefill_threads if is_prefill else self.threads
        launches = [launch for call in calls for launch in self.launches(call, threads)]
        kernels = dict.fromkeys([*SCHEDULER_KERNELS, *(launch.kernel for launch in launches)])
        missing = self._compilers.share(filter(self._library.needs_compiling, kernels))
        if missing and self._deferred is not None:
            self._deferred += missing
            scheduled = cache(partial(self._team.schedule, launches, threads))
            return lambda: scheduled()()
        self._compile(missing, progress)
        return self._team.schedule(launches, threads)

    def launches(self, call: Call, threads: int) -> list[Launch]:
        """Return a call's launch, or its several, cut into tasks for so many threads."""
        node = call.output.tensor
        found = self._launchers[node.op](threads, call.output, *call.inputs, **node.options)
        return [found] if isinstance(found, Launch) else found

    @property
    def is_cold(self) -> bool:
        return self._compilers.cores > 1 and any(map(self._library.needs_compiling, SCHEDULER_KERNELS))

    @contextmanager
    def loading(self, progress: Progress) -> Iterator[None]:
        """Leave the missing kernels of what is bound within to other processes, and join them at the end."""
        deferred: list[Kernel] = []
        outer, self._deferred = self._deferred, deferred
        try:
            yield
        finally:
            self._deferred = outer
        self._compile(slowest_first(set(filter(self._library.needs_compiling, deferred))), progress)

    def close(self) -> None:
        self._compilers.close()
        if not self._is_shared:
            self._team.close()

    def _compile(self, pending: list[Kernel], progress: Progress) -> None:
        for _ in track(range(len(pending)), "Compiling kernels", progress):
            self._library.take_one(pending)
