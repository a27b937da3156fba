"""The model under calibration: on the engine's own devices and kernels, but running graphs that calibration makes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpullm.backends import Devices
from gpullm.config import EngineConfig
from gpullm.engine.batch import BatchItem, BatchKey
from gpullm.engine.graphs import StepGraph, StepKey
from gpullm.engine.model_runner import ModelRunner
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import ModelFile
from gpullm.graph import Tensor
from gpullm.kv_cache import ScheduledChunk, SequenceState, encoder_metadata
from gpullm.models import load_model
from gpullm.progress import Progress
from gpullm.runtime import Program
from gpullm.tokenizers import Tokenizer

MAX_STEP_TOKENS = 512
MAX_TEXTS = 4  # in one step


class Subject:
    """A model that runs whole texts, each in one step and from an empty KV cache. Its caller must close it."""

    def __init__(self, path: Path, config: EngineConfig, progress: Progress) -> None:
        with ExitStack() as resources:
            file = resources.enter_context(closing(ModelFile(path)))
            self.model, self._entries = load_model(file), file.tensors
            if self.model.start_token is not None:
                raise UnsupportedError(f"{self.model.architecture} is an encoder-decoder, which cannot be calibrated")
            self.tokenizer = Tokenizer(self.model.metadata)
            self.context = min(MAX_STEP_TOKENS, self.model.trained_context)
            config = replace(
                config,
                context_length=self.context,
                max_sequences=MAX_TEXTS,
                cache_tokens=2 * MAX_STEP_TOKENS,
                batch_tokens=MAX_STEP_TOKENS,
                repack=False,  # mapped weights take no memory of their own
                expert_cache=0,  # which would hide the experts' inputs
                draft=None,
            )
            devices = resources.enter_context(closing(Devices(config.device, threads=config.threads)))
            config.check_devices(devices, 1)
            self.runner = resources.enter_context(closing(ModelRunner(self.model, devices, config, progress)))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def stored_name(self, leaf: Tensor) -> str:
        """Return the file's name for a weight, which in Ollama's files is not always the model's."""
        return entry.name if (entry := self._entries.get(leaf.name)) else leaf.name

    def chunks(self, text: str, limit: int | None) -> list[list[int]]:
        """Cut a text into chunks of one context, each with the tokens that the model wants around a text."""
        around = self.tokenizer.encode("")
        opening = around[: around[:1] == [self.tokenizer.bos_token]] if self.model.is_causal else around[:1]
        closing = [] if self.model.is_causal else around[1:]
        length = self.context - len(opening) - len(closing)
        body = self.tokenizer.encode(text, add_special=False, parse_special=False, max_tokens=limit and limit * length)
        return [opening + body[start : start + length] + closing for start in range(0, len(body), length)]

    def graph(self, outputs: int) -> StepGraph:
        """Return a step's graph, with room for so many output rows."""
        return StepGraph(
            self.model, self.runner.cache, StepKey(MAX_STEP_TOKENS, outputs, BatchKey(self.runner.tasks[0]))
        )

    def program(self, outputs: Sequence[Tensor]) -> Program:
        """Plan some parts of a graph. The devices have room for only one such Program, so drop the last one first."""
        self.runner.release_arenas()
        return self.runner.program(outputs)

    def run(self, graph: StepGraph, program: Program, texts: Sequence[Sequence[int]], outputs: int) -> list[np.ndarray]:
        """Run a Program that was made of parts of the graph. The last `outputs` tokens of each text are outputs."""
        with self._sequences(len(texts)) as sequences:
            for sequence, tokens in zip(sequences, texts, strict=True):
                self.runner.kv.extend(sequence, tokens)
            chunks = [ScheduledChunk(sequence, len(sequence), min(outputs, len(sequence))) for sequence in sequences]
            with ExitStack() as stack:
                is_causal = self.model.is_causal
                metadata = stack.enter_context(self.runner.stepping(chunks)) if is_causal else encoder_metadata(chunks)
                arrays = program.run(graph.inputs(list(map(BatchItem, chunks)), metadata, {}))
        if not all(np.isfinite(array).all() for array in arrays):
            raise ModelError("the model's activations are not finite; the weights may be damaged")
        return arrays

    def sample_texts(self, length: int) -> list[list[int]]:
        """Return texts that the model writes by itself, at a temperature of 1 and with a fixed seed."""
        if "logits" not in self.runner.tasks:
            raise UnsupportedError(f"this {self.model.architecture} writes no text, so give it one with --calibrate")
        random, first = np.random.default_rng(0), self.tokenizer.encode("The")[-2:]
        texts = [list(first) for _ in range(MAX_TEXTS)]
        with self._sequences(MAX_TEXTS) as sequences:
            while len(texts[0]) < min(length, self.context):
                count = len(texts[0]) - len(sequences[0])
                for sequence, text in zip(sequences, texts, strict=True):
                    self.runner.kv.extend(sequence, text[-count:])
                items = [BatchItem(ScheduledChunk(sequence, count, 1), wants_logits=True) for sequence in sequences]
                outputs = self.runner.run(BatchKey(), items)
                for sequence, text in zip(sequences, texts, strict=True):
                    logits = outputs[sequence].logits[0]
                    text.append(int(np.argmax(logits + random.gumbel(size=len(logits)))))
        return texts

    @contextmanager
    def _sequences(self, count: int) -> Iterator[list[SequenceState]]:
        with ExitStack() as stack:
            sequences = [SequenceState() for _ in range(count)]
            for sequence in sequences:
                self.runner.kv.open(sequence)
                stack.callback(self.runner.kv.close, sequence)
            yield sequences
