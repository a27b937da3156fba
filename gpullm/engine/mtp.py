"""Drafting with a model's own head: choosing one at load, and running it for as many guesses as pay."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from gpullm.backends import Devices, is_gpu
from gpullm.config import EngineConfig
from gpullm.engine.draft_length import expected_tokens
from gpullm.engine.footprint import Footprint
from gpullm.engine.graphs import DraftKey
from gpullm.engine.memory_plan import Planner
from gpullm.engine.model_runner import ModelRunner
from gpullm.engine.request import Request
from gpullm.engine.speculative import check_draft
from gpullm.errors import DeviceError, ModelError, UnsupportedError
from gpullm.files import ModelFile
from gpullm.kv_cache import FULL, PENDING, ScheduledChunk
from gpullm.models import Model, own_head, separate_head
from gpullm.runtime.program import Run

logger = logging.getLogger(__name__)

MAX_SEQUENCES = 4
"""The largest batch that drafts unless it is told to. A larger one uses the device well already."""

_MAX_GUESSES = 8
_LEAST_GAIN = 1.03
_RECENT_TOKENS, _RARE_SHARE, _RARE_ALLOWANCE = 64, 0.15, 2


def add_head(model: Model, draft: ModelFile | None, devices: Devices, config: EngineConfig) -> EngineConfig:
    """Give a model the draft head that the config asks for, if any. Return the config, without a head's file."""
    if config.draft == "auto":
        model.head = own_head(model) if model.is_causal and not config.split_mode else None
        if model.head:
            _keep_head_if_it_suits(model, devices, config)
        return config
    model.head = separate_head(model, draft) if draft else own_head(model) if config.draft == "mtp" else None
    if config.draft == "mtp" and not model.head:
        raise ModelError(f"this {model.architecture} file has no multi-token prediction head that gpullm can run")
    if not model.head:
        return config
    if config.split_mode:
        raise UnsupportedError("a draft head cannot be used with split_mode")
    check_draft(model, model.head.source)
    return replace(config, draft="auto") if draft else config


def _keep_head_if_it_suits(model: Model, devices: Devices, config: EngineConfig) -> None:
    """Take a model's head away if that is faulty, or if the two would not fit as well as the model alone."""
    try:
        footprint = Footprint(model, config, devices.chosen[0])
    except (ModelError, UnsupportedError) as error:
        model.head = None
        Footprint(model, config, devices.chosen[0])  # which raises if the fault is the model's own
        logger.warning("not drafting with the model's MTP head: %s", error)
        return
    room = devices.budget.capacity if devices.budget else None  # since other models may be closed for it
    planner = Planner(config, footprint, devices, free_bytes=room)
    with suppress(DeviceError):
        plan = planner.trial()
        kinds = {is_gpu(backend) for backend, share in plan.shares.items() if share.layers or share.expert_layers}
        has_context = plan.context_length == footprint.context or plan.context_length >= planner.context_without_head
        if len(kinds) == 1 and has_context:
            return
    model.head = None
    logger.info('not drafting with the MTP head, which would split the model or shorten its context; draft="mtp" would')


class HeadDrafter:
    """A drafter that runs the model's draft head greedily, in the slots that the model's own step then fills.

    On one GPU each guess is fed to the next on the device, and the host waits only for the last. The head may score
    only a shortlist, the vocabulary's first and so commonest tokens, while a request's text keeps to those.
    """

    def __init__(self, runner: ModelRunner, *, is_forced: bool) -> None:
        """Wrap a runner whose model has a head. With `is_forced`, it drafts even where that is not expected to pay."""
        assert runner.model.head
        self._runner, self._kv, self._is_forced = runner, runner.kv, is_forced
        self._has_kv_cache = runner.model.head.has_kv_cache

    def may_draft(self, requests: Collection[Request]) -> bool:
        limits = {one: limit for one in requests if one.generated_tokens and (limit := one.longest_draft)}
        return bool(limits and self._plan(limits, len(requests))[0])

    def propose(self, wanted: Mapping[Request, int], sequences: int) -> dict[Request, list[int]]:
        # The head starts from the hidden state that the request's last step has left.
        wanted = {
            request: count
            for request, count in wanted.items()
            if request.generated_tokens and request.sequence.uploaded == len(request.sequence) - 1
        }
        length, vocabulary = self._plan(wanted, sequences) if wanted else (0, 0)
        if not length:
            return {}
        lengths = {request: len(request.sequence) for request in wanted}
        try:
            return self._guess({request: min(count, length) for request, count in wanted.items()}, vocabulary)
        finally:
            for request, length in lengths.items():
                self._kv.truncate(request.sequence, length)

    def forget(self, request: Request) -> None:
        pass

    def _plan(self, limits: Mapping[Request, int], sequences: int) -> tuple[int, int]:
        """Return the length of draft that gives the most tokens for the time, and the vocabulary to guess from."""
        if sequences > MAX_SEQUENCES and not self._is_forced:
            return 0, 0
        runner = self._runner
        vocabulary = min(size for size in runner.draft_reads if all(self._keeps_to(one, size) for one in limits))
        rates = {request: request.drafts.hit_rate(len(request.tokens)) for request in limits}
        guess_cost = runner.draft_reads[vocabulary].cost(len(limits), is_on_gpu=runner.is_on_gpu)

        def speed(length: int) -> float:
            counts = {request: min(limit, length) for request, limit in limits.items()}
            tokens = sum(expected_tokens(rates[request], count) - 1 for request, count in counts.items())
            cost = runner.step_reads.cost(sequences + sum(counts.values()), is_on_gpu=runner.is_on_gpu)
            return (sequences + tokens) / (cost + length * guess_cost) * (1 if length else _LEAST_GAIN)

        return max(range(self._is_forced, min(max(limits.values()), _MAX_GUESSES) + 1), key=speed), vocabulary

    def _keeps_to(self, request: Request, vocabulary: int) -> bool:
        recent = request.tokens[-min(request.generated_tokens, _RECENT_TOKENS) :]
        return sum(token >= vocabulary for token in recent) <= _RARE_ALLOWANCE + _RARE_SHARE * len(recent)

    def _guess(self, counts: Mapping[Request, int], vocabulary: int) -> dict[Request, list[int]]:
        runner = self._runner
        rounds: list[tuple[list[Request], Run]] = []
        graph, program = runner.planned_draft(DraftKey(runner.bucket(len(counts)), vocabulary))
        for at in range(max(counts.values())):
            requests = [request for request, count in counts.items() if count > at]
            for request in requests if at and self._has_kv_cache else ():
                self._kv.extend(request.sequence, [PENDING])
            chunks = [ScheduledChunk(request.sequence, 1, 1) for request in requests]
            batch, pending = runner.drafting(chunks, stores_keys=self._has_kv_cache), {}
            if rounds:
                earlier, run = rounds[-1]
                rows = [earlier.index(request) for request in requests]
                if graph.fed:
                    pending = dict(enumerate(rows))
                else:
                    batch = batch._replace(tokens=run.result()[-1][rows, 0])
                if not self._has_kv_cache:
                    batch = batch._replace(previous_slots=batch.groups[FULL].slots)
            rounds.append((requests, program.start(graph.inputs(batch, pending), graph.fetched(len(requests)))))
        drafts: dict[Request, list[int]] = {request: [] for request in counts}
        for requests, run in rounds:
            for request, token in zip(requests, run.result()[-1][:, 0].tolist(), strict=True):
                drafts[request].append(token)
        return drafts
