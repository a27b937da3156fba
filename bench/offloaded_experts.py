"""Layers of experts in host memory, of which a GPU caches a third, under a routing that the caller chooses.

    python -m bench.offloaded_experts              # on a card
    python -m bench.standin -m bench.offloaded_experts --small

A synthetic model's router says nothing about a real one's, so this gives the experts' ranks a Zipf distribution. For
each skew it prints the hit rate beside a plain LRU cache's, and the bytes uploaded for a token beside what the hit rate
predicts. Fewer are uploaded where the link cannot keep up with the misses. `bench.gpu_speed` includes this.
"""

import argparse
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, cast

import numpy as np

from bench.synthetic import random_matrix
from gpullm.backends import Backend, open_backend
from gpullm.backends.protocol import GpuBackend
from gpullm.graph import Tensor, constant, ops, placeholder
from gpullm.graph.ops.routing import mix_experts
from gpullm.runtime import Placement, Program
from gpullm.runtime.expert_cache import ExpertCache, ExpertCacheSize

SKEWS = (0.0, 1.0, 2.0)  # Zipf's exponents


class Sizes(NamedTuple):
    """The sizes of the layers."""

    layers: int
    hidden_size: int
    intermediate_size: int
    experts: int
    used: int
    dtype: str


FULL = Sizes(12, 2048, 768, 128, 8, "Q4_K")  # a quarter of Qwen3-30B-A3B
SMALL = Sizes(2, 32, 32, 12, 2, "Q8_0")


class Traffic(NamedTuple):
    """What decoding cost. Bytes and seconds are for one token."""

    hit_rate: float
    lru_hit_rate: float
    uploaded_bytes: float
    predicted_bytes: float  # if every miss is uploaded
    seconds: float


class Mixtures:
    """Residual MoE layers whose expert ids are inputs, on one device, or offloaded to `cpu` with a cache."""

    def __init__(self, sizes: Sizes, backend: Backend, cpu: Backend | None = None, *, streams: bool = True) -> None:
        self.sizes, random = sizes, np.random.default_rng(0)

        def stack(rows: int, columns: int) -> np.ndarray:
            data = random_matrix(random, sizes.dtype, sizes.experts * rows, columns, columns**-0.5)
            return data.reshape(sizes.experts, rows, -1)

        inner = sizes.intermediate_size, sizes.hidden_size
        stacks = stack(*inner), stack(*inner), stack(*inner[::-1])
        # Layers share their bytes until they are loaded, and each has them in another order.
        self._matrices = {
            layer: [constant(np.roll(one, layer, 0), sizes.dtype, layer=layer) for one in stacks]
            for layer in range(sizes.layers)
        }
        self.expert_bytes = sum(one[0].nbytes for one in stacks)
        size = ExpertCacheSize(sizes.experts // 3, sizes.used, streams)
        self.cache = ExpertCache(cast(GpuBackend, backend), self._matrices, size)
        self._placement = Placement(backend, cpu=cpu, expert_caches=[self.cache] if cpu else [])
        self._steps: dict[int, tuple[Program, list[Tensor]]] = {}

    def run(self, x: np.ndarray, ids: np.ndarray, bucket: int = 1) -> np.ndarray:
        """Return the last layer's output for activations, and for ids of `[layers, tokens, used]`."""
        if bucket not in self._steps:
            self._steps[bucket] = self._plan(bucket)
        program, inputs = self._steps[bucket]
        scores = np.zeros((len(x), self.sizes.experts), np.float32)
        return program.run(dict(zip(inputs, (np.array([len(x)], np.int32), x, scores, *ids), strict=True)))[0]

    def decode(self, ids: np.ndarray) -> Traffic:
        """Run one token at a time. The first quarter of them only warm the cache."""
        x, cache = np.ones((1, self.sizes.hidden_size), np.float32), self.cache
        warm, tokens = ids.shape[1] // 4, ids.shape[1] - ids.shape[1] // 4
        for token in range(ids.shape[1]):
            if token == warm:
                hits, uploaded, start = cache.hits, cache.uploaded_bytes, time.perf_counter()
            self.run(x, ids[:, token : token + 1])
        seconds, pairs = time.perf_counter() - start, ids[:, warm:].size
        hit_rate = (cache.hits - hits) / pairs
        lru_hits = sum(sum(lru_hits_of(layer, cache.size.slots)[warm:]) for layer in ids)
        predicted = (1 - hit_rate) * pairs / tokens * self.expert_bytes
        return Traffic(
            hit_rate, lru_hits / pairs, (cache.uploaded_bytes - uploaded) / tokens, predicted, seconds / tokens
        )

    def _plan(self, bucket: int) -> tuple[Program, list[Tensor]]:
        sizes, length = self.sizes, placeholder("I32", (1,))
        x, scores = (placeholder("F32", (bucket, width), length=length) for width in (sizes.hidden_size, sizes.experts))
        inputs = [length, x, scores]
        for gate, up, down in self._matrices.values():
            inputs.append(ids := placeholder("I32", (bucket, sizes.used), length=length))
            normed = ops.rms_norm(x, epsilon=1e-6)
            inner = ops.swiglu(ops.mul_mat_id(gate, normed, ids), ops.mul_mat_id(up, normed, ids))
            x = x + mix_experts(ops.mul_mat_id(down, inner, ids), scores, ids)
        return Program([x], self._placement), inputs


def skewed_ids(random: np.random.Generator, sizes: Sizes, tokens: int, skew: float) -> np.ndarray:
    """Return `[layers, tokens, used]` ids. The expert of rank `r` has a weight of `r ** -skew`, in a token's draws."""
    ranks = random.permuted(np.tile(np.arange(1, sizes.experts + 1), (sizes.layers, 1, 1)), axis=-1)
    keys = random.gumbel(size=(sizes.layers, tokens, sizes.experts)) - skew * np.log(ranks)
    return np.ascontiguousarray(np.argsort(-keys)[..., : sizes.used], np.int32)


def lru_hits_of(ids: Sequence[np.ndarray], slots: int) -> list[int]:
    """Return each token's hits in an LRU cache that admits all of a token's experts before the next one."""
    held: OrderedDict[int, None] = OrderedDict()
    hits = []
    for token in ids:
        hits.append(sum(expert in held for expert in token))
        for expert in token:
            held[expert] = None
            held.move_to_end(expert)
        while len(held) > slots:
            held.popitem(last=False)
    return hits


def lines(sizes: Sizes, tokens: int) -> Iterator[str]:
    """Yield the figures of each skew, on the first GPU."""
    with closing(open_backend("cuda")) as gpu, closing(open_backend("cpu")) as cpu:
        mixtures, random = Mixtures(sizes, gpu, cpu, streams=False), np.random.default_rng(0)
        for skew in SKEWS:
            found = mixtures.decode(skewed_ids(random, sizes, tokens, skew))
            yield (
                f"skew {skew:g}: {found.hit_rate:.0%} hits (plain LRU {found.lru_hit_rate:.0%}), and for a token "
                f"{found.uploaded_bytes:,.0f} bytes uploaded ({found.predicted_bytes:,.0f} predicted), "
                f"in {1e3 * found.seconds:.3g} ms"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="Take sizes that the stand-in driver runs in seconds.")
    print(*(lines(SMALL, 64) if parser.parse_args().small else lines(FULL, 1024)), sep="\n")


if __name__ == "__main__":
    main()
