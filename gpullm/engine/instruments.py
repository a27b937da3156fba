"""What a benchmark needs of the engine beyond `LLM`'s calls: sequences kept at a depth, and single steps run again."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from gpullm.engine.batch import BatchKey
from gpullm.engine.generation import Generation
from gpullm.engine.processor import InputProcessor
from gpullm.engine.request import RequestOutput
from gpullm.engine.tasks import Evaluation
from gpullm.kv_cache import ScheduledChunk, SequenceState
from gpullm.preset import Preset
from gpullm.runtime import Program
from gpullm.sampling import SamplingParams

Result = TypeVar("Result")


class Instruments:
    """A benchmark's sequences in a model that has no other work. They stay out of the prefix cache."""

    def __init__(self, processor: InputProcessor) -> None:
        self._processor, self._engine = copy(processor), processor.engine
        self._processor.preset = Preset()  # whose stops would end a timed request early
        self.runner, self.backends = self._engine.runner, self._engine.devices.chosen
        self.split_mode = self._engine.group.split_mode if self._engine.group else None
        self.sequences: list[SequenceState] = []
        self._requests: list[Generation] = []

    def call(self, action: Callable[[], Result]) -> Result:
        """Run a function on the engine's thread, which alone may use the runner."""
        return self._engine.call(action)

    def keep(self, count: int, length: int) -> None:
        """Have so many sequences, of at most that length."""

        def resize() -> None:
            kv = self.runner.kv
            while len(self.sequences) > count:
                kv.close(self.sequences.pop())
            while len(self.sequences) < count:
                kv.open(sequence := SequenceState())
                self.sequences.append(sequence)
            for sequence in self.sequences:
                kv.truncate(sequence, length)

        self._processor.require_logits()
        self.call(resize)

    def append(self, sequence: SequenceState, tokens: np.ndarray) -> None:
        """Prefill tokens at the end of a sequence."""
        self._processor.catch_up(sequence, context := self._processor.context(), len(sequence))
        self._engine.run([Evaluation(context, sequence, tokens.tolist(), BatchKey())])

    def rewind(self, length: int) -> None:
        """Bring back every sequence's windows and recurrent states at this length."""
        for sequence in self.sequences:
            self._processor.catch_up(sequence, self._processor.context(), length)

    def time_streams(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> float:
        """Continue each sequence, and return the seconds from handing over the requests until their last token."""
        self._requests = [
            self._processor.generation(*request, is_streamed=True)
            for request in zip(prompts, params, self.sequences, strict=True)
        ]
        ends: SimpleQueue[object] = SimpleQueue()
        latest = 0.0

        def listen(output: RequestOutput) -> None:
            # A request on a caller's sequence ends with one more step, to cache its last token. That is not timed.
            nonlocal latest
            if output.is_last:
                ends.put(output.content)
            else:
                latest = time.perf_counter()

        start = time.perf_counter()
        self._engine.start(self._requests, listen)
        for _ in self._requests:
            if isinstance(end := ends.get(), BaseException):
                raise end
        return latest - start

    def run_again(self, tokens: int, outputs: int) -> Program:
        """Run the last tokens of the sequences as the timed requests did, and return the Program. Use it in `call`."""
        items = [one.item(ScheduledChunk(one.sequence, tokens, outputs), ()) for one in self._requests]
        self.runner.run(BatchKey(), items)
        return next(reversed(self.runner.programs.values())).program
