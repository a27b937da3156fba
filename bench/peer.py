"""A wrapper of llama.cpp's C interface from llama-cpp-python, so that none of that package's Python is measured."""

import ctypes
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

try:
    import llama_cpp
except ImportError:
    raise SystemExit("this needs llama.cpp, built for this machine: pip install llama-cpp-python") from None

VERSION = f"llama-cpp-python {llama_cpp.__version__}"
HAS_GPU = bool(llama_cpp.llama_supports_gpu_offload())

_MICRO_BATCH = 512
_PADDING = 256  # llama.cpp wants each sequence's cache to be a multiple of this


class Peer:
    """A model loaded in llama.cpp, with `context` tokens for each sequence.

    Its first sequence has the `append` and the edits of gpullm's `TokenSequence`.
    """

    def __init__(
        self,
        path: Path,
        *,
        context: int,
        threads: int,
        sequences: int = 1,
        gpu_layers: int = 0,
        flash_attention: bool = True,
        float32_cache: bool = False,
        mmap: bool = True,
        repack: bool = True,
        embeddings: bool = False,
    ) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers, loading.use_extra_bufts = gpu_layers, repack
        loading.load_mode = loading.load_mode if mmap else llama_cpp.LLAMA_LOAD_MODE_NONE
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = -(-context // _PADDING) * _PADDING * sequences, sequences
        settings.n_batch, settings.n_ubatch = max(context, sequences), _MICRO_BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.embeddings = int(flash_attention), embeddings
        settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32 if float32_cache else llama_cpp.GGML_TYPE_F16
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot make a context for {path}")
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        self._memory = llama_cpp.llama_get_memory(self.context)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self._lengths = [0] * sequences
        self.close = weakref.finalize(self, _free, self._batch, self.context, self.model)

    def clear(self) -> None:
        """Empty every sequence."""
        self._truncate([0] * len(self._lengths))

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that rewinds every sequence to its current length.

        A recurrent state cannot be truncated, so it is saved and restored, as in llama-server.
        """
        lengths, flags, saved = list(self._lengths), llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY, {}
        has_state = llama_cpp.llama_model_is_recurrent(self.model) or llama_cpp.llama_model_is_hybrid(self.model)
        for sequence in (sequence for sequence, length in enumerate(lengths) if length and has_state):
            size = llama_cpp.llama_state_seq_get_size_ext(self.context, sequence, flags)
            saved[sequence] = (ctypes.c_uint8 * size)()
            llama_cpp.llama_state_seq_get_data_ext(self.context, saved[sequence], size, sequence, flags)

        def rewind() -> None:
            for sequence, state in saved.items():
                llama_cpp.llama_state_seq_set_data_ext(self.context, state, len(state), sequence, flags)
            self._truncate(lengths)

        return rewind

    def remove(self, start: int, stop: int | None = None) -> None:
        """Remove a range of positions from the first sequence."""
        self._edit(llama_cpp.llama_memory_seq_rm, start, stop)

    def shift(self, start: int, stop: int | None, delta: int) -> None:
        """Add `delta` to a range of the first sequence's positions."""
        self._edit(llama_cpp.llama_memory_seq_add, start, stop, delta)

    def divide(self, start: int, stop: int, factor: int) -> None:
        """Divide a range of positions by `factor`. It uses shifts, as `llama_memory_seq_div` rotates keys wrongly."""
        for position in range(start, stop):
            self.shift(position, position + 1, position // factor - position)

    def append(self, tokens: Sequence[int], *, all_logits: bool = False) -> np.ndarray:
        """Append tokens to the first sequence, and return their logits.

        An encoder-decoder encodes a sequence's first tokens, and returns the logits of its start token.
        """
        if not self._lengths[0] and llama_cpp.llama_model_has_encoder(self.model):
            self._run(llama_cpp.llama_encode, {0: tokens}, all_outputs=True)
            self._lengths[0], tokens = 0, [llama_cpp.llama_model_decoder_start_token(self.model)]
        return self.step({0: tokens}, all_logits=all_logits).copy()

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        """Return a text's embedding, pooled as the file asks, or a reranker's scores. This needs `embeddings`."""
        if self._memory:  # an encoder has none
            self.clear()
        self._lengths[0] = 0
        self._run(llama_cpp.llama_decode, {0: tokens}, all_outputs=True)
        is_reranker = llama_cpp.llama_pooling_type(self.context) == llama_cpp.LLAMA_POOLING_TYPE_RANK
        size = (llama_cpp.llama_model_n_cls_out if is_reranker else llama_cpp.llama_model_n_embd_out)(self.model)
        return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_seq(self.context, 0), (size,)).copy()

    def step(self, tokens: Mapping[int, Sequence[int]], *, all_logits: bool = False) -> np.ndarray:
        """Run new tokens of some sequences in one batch. The logits that it returns are valid until the next step."""
        self._run(llama_cpp.llama_decode, tokens, all_outputs=all_logits)
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (self._batch.n_tokens if all_logits else len(tokens), self._vocabulary))

    def _run(self, function: Callable[..., int], tokens: Mapping[int, Sequence[int]], *, all_outputs: bool) -> None:
        batch, index = self._batch, 0
        for sequence, new in tokens.items():
            for left, token in zip(range(len(new), 0, -1), new, strict=True):
                batch.token[index], batch.pos[index] = token, self._lengths[sequence]
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = all_outputs or left == 1
                self._lengths[sequence] += 1
                index += 1
        batch.n_tokens = index
        if status := function(self.context, batch):
            raise RuntimeError(f"llama.cpp gave the status {status}")

    def _truncate(self, lengths: Sequence[int]) -> None:
        for sequence, length in enumerate(lengths):
            if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1):
                raise RuntimeError(f"llama.cpp cannot go back to {length} tokens")
        self._lengths = list(lengths)

    def _edit(self, function: Callable[..., object], start: int, stop: int | None, *amount: int) -> None:
        function(self._memory, 0, start, -1 if stop is None else stop, *amount)
        self._lengths[0] = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1


def _free(batch: Any, context: Any, model: Any) -> None:
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
