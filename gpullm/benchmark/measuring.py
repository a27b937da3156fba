"""Times workloads through a model's engine, as requests that sample and stream like any others."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpullm.backends import is_gpu
from gpullm.benchmark.ceilings import Ceilings
from gpullm.benchmark.demand import Demand, DemandCounter
from gpullm.benchmark.profiling import OpTime, profile
from gpullm.benchmark.workloads import Workload, WorkloadStep
from gpullm.errors import UnsupportedError
from gpullm.llm import LLM
from gpullm.progress import Progress, no_progress, track
from gpullm.sampling import SamplingParams


@dataclass(frozen=True)
class Measurement:
    """The times of one workload, and the bytes and operations that it needs."""

    workload: Workload
    seconds: list[float]  # of each repetition
    demand: Demand  # of one repetition; empty if ranks share the model
    profile: list[OpTime]  # of a whole prefill, or of the middle step of a decode; the slowest first

    @property
    def rates(self) -> list[float]:
        """The tokens per second of each repetition, over all sequences."""
        return [self.workload.sequences * self.workload.tokens / one for one in self.seconds]

    def amount(self, *resources: str) -> int:
        """Return the demand for these resources, over all devices."""
        return sum(amount for (_, resource), amount in self.demand.items() if resource in resources)

    def share(self, ceilings: Mapping[str, Ceilings], *resources: str) -> float:
        """Return the utilization of these resources: the least time that they allow over the median time taken.

        Devices work one after another, so their times add up.
        """
        needs = ((key, amount) for key, amount in self.demand.items() if key[1] in resources)
        least: float = sum(amount / getattr(ceilings[device], resource) for (device, resource), amount in needs)
        return least / statistics.median(self.seconds)


class Bench:
    """Times workloads on a model. It keeps its sequences from one to the next, so that a depth is filled only once.

    Each sequence has different tokens, so none shares KV cache slots with another.
    """

    def __init__(self, llm: LLM, progress: Progress = no_progress, params: SamplingParams | None = None) -> None:
        """Take an idle model that was loaded with `room_for` the workloads. Requests sample with `params`."""
        self._params = params or SamplingParams()
        self._engine, self._progress = llm.instruments(), progress
        self._engine.keep(0, 0)  # which refuses an encoder
        self._model = self._engine.runner.model
        if llm.is_encoder_decoder:
            architecture = self._model.architecture
            raise UnsupportedError(f"the workloads are a decoder's, and {architecture} is an encoder-decoder")
        self._counter, self._batch_tokens = DemandCounter(self._engine.runner), llm.batch_tokens
        self._random = np.random.default_rng(0)
        self._prompts: list[list[int]] = []

    def measure(self, workload: Workload, repetitions: int, *, is_profiled: bool = False) -> Measurement:
        """Prepare a workload, time it `repetitions` times, and count its bytes and operations."""
        self.prepare(workload)
        seconds = [self.repeat(workload) for _ in track(range(repetitions), f"Timing {workload}", self._progress)]
        return self.account(workload, seconds, is_profiled=is_profiled)

    def prepare(self, workload: Workload) -> None:
        """Fill the KV cache to the workload's depth, and warm up until nothing is left to compile or capture."""
        engine = self._engine
        engine.keep(workload.sequences, workload.depth)
        shallow = [sequence for sequence in engine.sequences if len(sequence) < workload.depth]
        for sequence in track(shallow, f"Filling the cache to {workload.depth}", self._progress):
            engine.append(sequence, self._tokens(workload.depth - len(sequence)))
        self._prompts = [self._tokens(workload.prompt).tolist() for _ in engine.sequences]
        rounds = 2 if any(map(is_gpu, engine.backends)) else 1
        for _ in track(range(rounds), f"Warming up for {workload}", self._progress):
            self.repeat(workload)

    def repeat(self, workload: Workload) -> float:
        """Run a prepared workload once, with the same requests every time, and return its seconds."""
        self._engine.keep(workload.sequences, workload.depth)
        self._engine.rewind(workload.depth)
        params = partial(replace, self._params, max_tokens=workload.tokens - workload.prompt + 1, ignore_eos=True)
        return self._engine.time_streams(self._prompts, [params(seed=seed) for seed in range(workload.sequences)])

    def account(self, workload: Workload, seconds: list[float], *, is_profiled: bool = False) -> Measurement:
        """Count the bytes and operations of what `repeat` has run, and profile it on request.

        The steps are visited last to first, so that each finds the KV cache as it was.
        """
        engine = self._engine
        if engine.split_mode:
            return Measurement(workload, seconds, Demand(), [])
        steps, demand, times = workload.steps(self._batch_tokens), Demand(), []
        profiled = steps if workload.kind == "prefill" else [steps[len(steps) // 2]]
        for step in track(steps[::-1], f"Examining {workload}", self._progress):
            engine.keep(workload.sequences, step.positions.stop)
            if self._counter.reruns(step, workload.sequences):
                engine.rewind(step.positions.start)
            demand += engine.call(partial(self._counter.demand, step, engine.sequences))
            if is_profiled and step in profiled:
                engine.rewind(step.positions.start)
                times += engine.call(partial(self._profile, step, len(seconds)))
        engine.keep(workload.sequences, workload.depth)  # profiling corrupts the cache beyond that depth
        return Measurement(workload, seconds, demand, _totals(times))

    def _profile(self, step: WorkloadStep, rounds: int) -> list[OpTime]:
        return profile(self._engine.run_again(len(step.positions), step.outputs), rounds)

    def _tokens(self, count: int) -> np.ndarray:
        return self._random.integers(0, self._model.vocabulary, count)


def _totals(times: Iterable[OpTime]) -> list[OpTime]:
    alike = defaultdict(list)
    for one in times:
        alike[one.device, one.op, one.operands].append(one)
    totals = (
        OpTime(*kind, sum(x.calls for x in parts), sum(x.seconds for x in parts)) for kind, parts in alike.items()
    )
    return sorted(totals, key=lambda total: -total.seconds)
