"""Hashed n-gram embeddings, which a layer adds to the residual streams. GGUF calls them per-layer embeddings (PLE)."""

from dataclasses import replace

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, constant, ops
from gpullm.graph.ops.recurrence import ssm_conv
from gpullm.graph.ops.sparse import hash_ngrams
from gpullm.graph.ops.views import broadcast_to
from gpullm.models.hyper_connections import stream_norm
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.settings import Settings
from gpullm.models.weights import Weights

_TABLE = "per_layer_token_embd"

_ON_DEMAND_BYTES = 64 << 20  # a smaller table is placed like any weight, so that a GPU need not wait for the host
_MAX_NGRAM, _MAX_HEADS_PER_NGRAM, _MAX_KERNEL = 8, 64, 16
_MAX_TOKEN = 2**24 - 1  # since a recurrent state has floats


class NgramEmbedding:
    """One layer's n-gram table, with the hash that indexes it and the convolution that follows it.

    A sequence's last tokens are a recurrent state, and are hashed on the layer's device. So the n-grams are right
    wherever a state is: after a fork, a rejected draft or a state file, and for a token that the host has not read yet.
    """

    def __init__(self, settings: Settings, weights: Weights, layer: int, channels: int, vocabulary: int) -> None:
        if vocabulary > _MAX_TOKEN:
            raise ModelError(f"n-grams need a vocabulary of at most {_MAX_TOKEN} tokens, not {vocabulary}")
        n = settings.integer("ple.ngram_size", minimum=2, maximum=_MAX_NGRAM)
        self._boundary = settings.integer("ple.eos_token_id", minimum=0, maximum=_MAX_TOKEN)
        self._image_token = settings.integer("ple.image_token_id", 0, minimum=0, maximum=_MAX_TOKEN) or self._boundary
        rows, size = weights.rows(f"{_TABLE}.weight"), settings.integer("embedding_length_per_layer_input")
        table = weights.matrix(f"{_TABLE}.weight", rows, size, layer=layer)
        self._table = replace(table, options={"is_on_demand": True}) if table.nbytes >= _ON_DEMAND_BYTES else table
        self._scale = weights.values(f"{_TABLE}.scale", 1).item() if f"{_TABLE}.scale" in weights else 1.0
        self._multipliers, self._ranges = _read_hash(settings, n, rows)
        self._delays = constant(np.eye(n, dtype=np.float32)[::-1], name="delays")  # channel `i` is `i` tokens late

        # The convolution is dilated by `n`, which is to have zeros between its taps.
        kernel_size = settings.integer("ple.conv_kernel", minimum=2, maximum=_MAX_KERNEL)
        taps = np.zeros(((kernel_size - 1) * n + 1, channels), np.float32)
        taps[::n] = weights.values(name := f"blk.{layer}.ple_conv1d.weight", channels, kernel_size).T
        self._taps = constant(taps, name=name, layer=layer)

    def __call__(self, x: Tensor, layer: Layer) -> Tensor:
        """Return the streams with the embedding added to each, as far as the stream agrees with the embedding's key."""
        _, streams, size = x.shape
        embedding = self._look_up(layer)
        keys = stream_norm(split_heads(layer.linear(embedding, "ple_key", streams * size), size), layer, "ple_norm_key")
        match = ops.scale(ops.sum_rows(keys * stream_norm(x, layer, "ple_norm_query")), size**-0.5)
        gates = ops.sigmoid(ops.sgn(match) * ops.sqrt(ops.clamp(ops.abs(match), 1e-6)))
        values = layer.linear(embedding, "ple_value")[:, None] * gates
        window = layer.state("ngram convolution", self._taps.shape[0] - 1, streams * size)
        convolved = ssm_conv(join_heads(stream_norm(values, layer, "ple_norm_conv")), self._taps, window)
        return x + values + split_heads(ops.silu(convolved), size)

    def _look_up(self, layer: Layer) -> Tensor:
        """Return the rows of all heads side by side."""
        batch, n = layer.batch, self._delays.width
        tokens = ops.cpy(batch.tokens, "F32")[:, None]
        if batch.vectors:  # whose tokens are 0
            tokens += ops.scale(batch.is_text, -self._image_token, self._image_token)
        # A state starts as zeros, and a sequence as if it followed a boundary.
        tokens = broadcast_to("n-grams", ops.scale(tokens, 1, -self._boundary), (tokens.shape[0], n))
        ngrams = ssm_conv(tokens, self._delays, layer.state("ngram tokens", n - 1, n))
        rows = hash_ngrams(ngrams, self._multipliers, self._ranges, boundary=self._boundary)
        embedding = join_heads(ops.get_rows(self._table, rows))
        return embedding if self._scale == 1 else ops.scale(embedding, self._scale)


def _read_hash(settings: Settings, n: int, rows: int) -> tuple[Tensor, Tensor]:
    """Return the multipliers and the ranges, as `hash_ngrams` takes them. The heads go from 2-grams up to `n`-grams."""

    def numbers(key: str, count: int) -> list[int]:
        if len(found := settings.integers(key)[:count]) < count or min(found) < 0 or max(found) >> 64:
            raise ModelError(f"{settings.name(key)} must have {count} unsigned numbers")
        return found

    orders = np.arange(2, n + 1).repeat(settings.integer("ple.heads_per_ngram", maximum=_MAX_HEADS_PER_NGRAM))
    ranges = list(
        zip(numbers("ple.head_offsets", len(orders)), numbers("ple.head_vocab_sizes", len(orders)), strict=True)
    )
    if any(not count or first + count > min(rows, 2**31 - 1) for first, count in ranges):
        raise ModelError(f"the ranges of {settings.name('ple.head_vocab_sizes')} do not fit in a table of {rows} rows")
    multipliers = np.array(numbers("ple.layer_multipliers", n), np.uint64) * (np.arange(n) < orders[:, None])
    words = multipliers.view(np.int32).reshape(len(orders), n, 2)
    return constant(words, name="n-gram multipliers"), constant(np.array(ranges, np.int32), name="n-gram ranges")
