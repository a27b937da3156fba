"""Workloads timed through a model's engine, as requests that sample and stream like any others."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import numpy as np

from gpullm.backends import is_gpu
from gpullm.benchmark.ceilings import Ceilings
from gpullm.benchmark.demand import Demand, Meter
from gpullm.benchmark.profiling import OpTime, profile
from gpullm.benchmark.workloads import Step, Workload
from gpullm.engine.generation import Generation
from gpullm.engine.jobs import Evaluation, Report
from gpullm.engine.work import Variant
from gpullm.errors import UnsupportedError
from gpullm.llm import LLM
from gpullm.memory import SequenceState, Tail
from gpullm.progress import Progress, no_progress, track
from gpullm.sampling import SamplingParams


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    seconds: list[float]  # of each repetition
    demand: Demand  # of one repetition; empty if ranks share the model
    profile: list[OpTime]  # of a whole prefill, or of the middle step of a decode; the dearest first

    @property
    def rates(self) -> list[float]:
        """Tokens a second, over all the sequences."""
        return [self.workload.sequences * self.workload.tokens / one for one in self.seconds]

    def amount(self, *resources: str) -> int:
        return sum(amount for (_, resource), amount in self.demand.items() if resource in resources)

    def share(self, ceilings: Mapping[str, Ceilings], *resources: str) -> float:
        """The least time that these resources allow, over the median time taken. Devices work one after another."""
        needs = ((key, amount) for key, amount in self.demand.items() if key[1] in resources)
        least: float = sum(amount / getattr(ceilings[device], resource) for (device, resource), amount in needs)
        return least / statistics.median(self.seconds)


class Bench:
    """It keeps its sequences from one workload to the next, so that a depth is filled only once.

    They are its own, and so stay out of the prefix index. Each has other tokens, and shares no slot.
    """

    def __init__(self, llm: LLM, progress: Progress = no_progress) -> None:
        """The model was loaded with `room_for` the workloads, and has no other work."""
        self._requests, self._engine, self._progress = llm._requests, llm._engine, progress
        self._requests.require_logits()
        if (model := self._engine.runner.model).start_token is not None:
            raise UnsupportedError(f"the workloads are a decoder's, and {model.architecture} is an encoder-decoder")
        self._runner, self._meter = self._engine.runner, Meter(self._engine.runner)
        self._sequences: list[SequenceState] = []
        self._random = np.random.default_rng(0)
        self._prompts: list[list[int]] = []
        self._jobs: list[Generation] = []

    def measure(self, workload: Workload, repetitions: int, *, is_profiled: bool = False) -> Measurement:
        self.prepare(workload)
        seconds = [self.repeat(workload) for _ in track(range(repetitions), f"Timing {workload}", self._progress)]
        return self.account(workload, seconds, is_profiled=is_profiled)

    def prepare(self, workload: Workload) -> None:
        """Fill the cache to the workload's depth, and run it until nothing is left to compile or to capture."""
        self._engine.call(partial(self._keep, workload.sequences, workload.depth))
        shallow = [sequence for sequence in self._sequences if len(sequence) < workload.depth]
        for sequence in track(shallow, f"Filling the cache to {workload.depth}", self._progress):
            self._requests.catch_up(sequence, Variant(), len(sequence))
            tokens = self._tokens(workload.depth - len(sequence))
            self._engine.run([Evaluation(self._runner, sequence, tokens, Variant())])
        self._prompts = [self._tokens(workload.prompt).tolist() for _ in self._sequences]
        rounds = 2 if any(map(is_gpu, self._engine.devices.chosen)) else 1
        for _ in track(range(rounds), f"Warming up for {workload}", self._progress):
            self.repeat(workload)

    def repeat(self, workload: Workload) -> float:
        """The seconds from handing the requests to the engine until their last token. They are the same every time."""
        self._engine.call(partial(self._keep, workload.sequences, workload.depth))
        self._go_back(workload.depth)
        params = partial(SamplingParams, max_tokens=workload.tokens - workload.prompt + 1, ignore_eos=True)
        self._jobs = [
            self._requests.generation(prompt, params(seed=seed), sequence, is_streamed=True)
            for seed, (prompt, sequence) in enumerate(zip(self._prompts, self._sequences, strict=True))
        ]
        ends: SimpleQueue[object] = SimpleQueue()
        latest = 0.0

        def listen(report: Report) -> None:
            # A request on a caller's sequence ends with one more step, to cache its last token. That is not timed.
            nonlocal latest
            if report.is_last:
                ends.put(report.content)
            else:
                latest = time.perf_counter()

        for job in self._jobs:
            job.submit(listen)
        start = time.perf_counter()
        self._engine.loop.post(partial(self._engine.scheduler.add, self._jobs))
        for _ in self._jobs:
            if isinstance(end := ends.get(), BaseException):
                raise end
        return latest - start

    def account(self, workload: Workload, seconds: list[float], *, is_profiled: bool = False) -> Measurement:
        """After `repeat`. It goes through the steps from the last, so that each finds the cache as it was then."""
        if self._engine.group:
            return Measurement(workload, seconds, Demand(), [])
        steps, demand, times = workload.steps(), Demand(), []
        profiled = steps if workload.kind == "prefill" else [steps[len(steps) // 2]]
        for step in track(steps[::-1], f"Examining {workload}", self._progress):
            self._engine.call(partial(self._keep, workload.sequences, step.positions.stop))
            if self._meter.runs(step, workload.sequences):
                self._go_back(step.positions.start)
            demand += self._engine.call(partial(self._meter.demand, step, self._sequences))
            if is_profiled and step in profiled:
                self._go_back(step.positions.start)
                times += self._engine.call(partial(self._profile, step, len(seconds)))
        self._engine.call(partial(self._keep, workload.sequences, workload.depth))  # a profile spoils what follows
        return Measurement(workload, seconds, demand, _totals(times))

    def _profile(self, step: Step, rounds: int) -> list[OpTime]:
        works = [job.work(Tail(job.sequence, len(step.positions), step.outputs), ()) for job in self._jobs]
        self._runner.run(Variant(), works)
        return profile(next(reversed(self._runner.programs.values())).program, rounds)

    def _go_back(self, length: int) -> None:
        for sequence in self._sequences:
            self._requests.catch_up(sequence, Variant(), length)

    def _keep(self, count: int, length: int) -> None:
        """So many sequences, of at most that length."""
        memory = self._runner.memory
        while len(self._sequences) > count:
            memory.close(self._sequences.pop())
        while len(self._sequences) < count:
            memory.open(sequence := SequenceState())
            self._sequences.append(sequence)
        for sequence in self._sequences:
            memory.truncate(sequence, length)

    def _tokens(self, count: int) -> np.ndarray:
        return self._random.integers(0, self._runner.model.vocabulary, count)


def _totals(times: Iterable[OpTime]) -> list[OpTime]:
    alike = defaultdict(list)
    for one in times:
        alike[one.device, one.op, one.operands].append(one)
    totals = (
        OpTime(*kind, sum(x.calls for x in parts), sum(x.seconds for x in parts)) for kind, parts in alike.items()
    )
    return sorted(totals, key=lambda total: -total.seconds)
