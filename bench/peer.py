"""llama.cpp, through the C interface that llama-cpp-python exposes, so that none of its Python is measured."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

try:
    import llama_cpp
except ImportError:
    raise SystemExit("this needs llama.cpp, built for this machine: pip install llama-cpp-python") from None

VERSION = f"llama-cpp-python {llama_cpp.__version__}"


class Peer:
    """One sequence, with the `append` and the edits of gpullm's `TokenSequence`."""

    def __init__(
        self, path: Path, *, context: int, threads: int, flash_attention: bool = True, float32_cache: bool = False
    ) -> None:
        cache_type = llama_cpp.GGML_TYPE_F32 if float32_cache else llama_cpp.GGML_TYPE_F16
        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_batch=context,
            n_ubatch=512,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            type_k=cache_type,
            type_v=cache_type,
            verbose=False,
        )
        self._batch = llama_cpp.llama_batch_init(context, 0, 1)
        self._memory = llama_cpp.llama_get_memory(self.model.ctx)
        self._length = 0

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._length = 0

    def remove(self, start: int, stop: int | None = None) -> None:
        self._edit(llama_cpp.llama_memory_seq_rm, start, stop)

    def shift(self, start: int, stop: int | None, delta: int) -> None:
        self._edit(llama_cpp.llama_memory_seq_add, start, stop, delta)

    def divide(self, start: int, stop: int, factor: int) -> None:
        """By shifts, since `llama_memory_seq_div` turns the keys the wrong way."""
        for position in range(start, stop):
            self.shift(position, position + 1, position // factor - position)

    def append(self, tokens: Sequence[int], *, all_logits: bool = False) -> np.ndarray:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, self._length + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = all_logits or index == len(tokens) - 1
        if status := llama_cpp.llama_decode(self.model.ctx, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self._length += len(tokens)
        logits = ctypes.cast(llama_cpp.llama_get_logits(self.model.ctx), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(logits, (len(tokens) if all_logits else 1, self.model.n_vocab())).copy()

    def _edit(self, function: Callable[..., object], start: int, stop: int | None, *amount: int) -> None:
        function(self._memory, 0, start, -1 if stop is None else stop, *amount)
        self._length = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1
