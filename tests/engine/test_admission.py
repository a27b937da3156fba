"""Who starts when sequences, slots or a step's budget run out. The tests run the engine's steps themselves."""

import threading
from functools import partial

import pytest

from gpullm import ContextOverflowError
from gpullm.engine import model_runner
from gpullm.engine.batch import BatchKey
from gpullm.engine.scheduler import Claim
from gpullm.engine.tasks import Embedding, Evaluation, Scoring
from gpullm.kv_cache import SequenceState
from tests.engine.small import IDS, greedy
from tests.models import tiny


class Stepper:
    """Drives a model's engine from the test's thread, while the engine's own is parked."""

    def __init__(self, llm):
        self.llm, self.core, self.scheduler, self.results = llm, llm._engine.core, llm._engine.scheduler, {}
        self.context, self.released, parked = llm._processor.context(), threading.Event(), threading.Event()
        self.refusals = []
        llm._engine.loop.post(lambda: (parked.set(), self.released.wait()))
        parked.wait()

    def call(self, *requests):
        caller = object()
        for request in requests:
            request.submit(lambda out: out.is_last and self.results.update({out.request: out.content}), caller)
        self.scheduler.add(requests)
        return requests[0]

    def generate(self, prompts, max_tokens=1):
        return self.call(*(self.llm._processor.generation(one, greedy(max_tokens), None) for one in prompts))

    def append(self, tokens):
        self.llm._engine.runner.kv.open(sequence := SequenceState())
        return self.call(Evaluation(self.context, sequence, list(tokens), BatchKey()))

    def step(self, count=1):
        for _ in range(count):
            self.core.step()

    def steps_until(self, request):
        start = self.core.steps
        for _ in range(2000):
            if request in self.results:
                assert not isinstance(self.results[request], BaseException)
                return self.core.steps - start
            self.step()
        pytest.fail(f"the request never ended: {self.llm.activity}")


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def stepper(request, load, long_model, monkeypatch):
    monkeypatch.setattr(model_runner, "can_overlap", lambda plan, config: request.param)
    made = []
    yield lambda path=long_model, **options: made.append(Stepper(load(path, **options))) or made[-1]
    for one in made:
        one.core.fail_all(KeyError())
        one.released.set()


def short(engine):
    return engine.steps_until(engine.generate([IDS[1000:1030]]))


@pytest.mark.parametrize("is_claim", [False, True])
def test_short_prompts_overtake_what_waits_for_room_but_do_not_starve_it(stepper, is_claim):
    engine = stepper(context_length=1000, cache_tokens=1000)
    engine.generate([IDS[:400]], 40)
    engine.step(3)
    waiting = engine.append(IDS[500:1480]) if is_claim else engine.generate([IDS[500:1480]])
    engine.step(3)
    assert short(engine) <= 4
    for at in range(20):  # each of these begins before the last one ends
        engine.generate([IDS[at : at + 25]], 12)
        engine.step(4)
    assert engine.steps_until(waiting) == 0


def test_a_claim_for_a_sequence_does_not_protect_a_batch_that_has_them_all(stepper):
    engine, opened = stepper(max_sequences=4), SequenceState()
    engine.generate([[5], [6], [7], [8]], 50)
    engine.step(3)
    engine.scheduler.claim(Claim(partial(engine.llm._engine.runner.kv.open, opened), engine.refusals.append))
    assert opened.row is None and short(engine) <= 4


def test_a_claim_a_preempted_request_and_a_new_one_do_not_wait_for_each_other(stepper):
    engine = stepper(context_length=100, cache_tokens=160)
    engine.steps_until(engine.append(IDS[:90]))
    engine.generate([IDS[at : at + 10] for at in (100, 200, 300, 400)], 50)
    while engine.scheduler.preemptions < 2:
        engine.step()
    engine.scheduler.claim(Claim(partial(engine.llm._engine.runner.kv.require_room, 90), engine.refusals.append))
    engine.steps_until(engine.generate([IDS[500:560]]))
    engine.step(300)
    assert engine.scheduler.is_idle and list(map(type, engine.refusals)) == [ContextOverflowError]


@pytest.mark.parametrize(("callers", "length"), [(12, 512), (300, 600)])
def test_a_short_prompt_goes_ahead_of_a_crowd_of_long_ones(stepper, callers, length):
    engine = stepper()
    for at in range(callers):
        engine.generate([IDS[at : at + length]])
    engine.step(2)
    assert short(engine) <= 4


def test_texts_that_cannot_be_cut_take_turns_with_shorter_ones(stepper):
    engine = stepper(tiny.path("bert"), batch_tokens=32)

    def embed(length):
        return engine.call(Embedding(engine.context, IDS[:length], "mean"))

    texts = [embed(32) for _ in range(8)]
    assert engine.steps_until(embed(5)) <= 2
    for _ in range(20):
        embed(5)
        engine.step()
    assert all(text in engine.results for text in texts)


def test_scoring_that_takes_every_output_does_not_starve_the_oldest_prompt(stepper):
    engine = stepper()
    oldest = engine.generate([IDS[:1500]])
    engine.step()
    engine.call(*(Scoring(engine.context, IDS[at : at + 129]) for at in range(40)))
    assert engine.steps_until(oldest) <= 8


def test_a_short_prompt_is_not_held_to_the_pace_of_a_deep_one(stepper, monkeypatch):
    engine = stepper()
    deep = engine.generate([IDS * 2])
    engine.step(3)
    monkeypatch.setattr(engine.scheduler.pacer, "budget", lambda decodes, depth: 4)
    engine.generate([[5]], 100)
    engine.step(3)
    before = deep.num_computed_tokens
    assert (steps := engine.steps_until(engine.generate([IDS[1000:1090]]))) <= 4
    assert 0 < deep.num_computed_tokens - before <= 4 * steps


def test_a_claim_that_is_tried_again_may_compile(stepper):
    engine, abandoned = stepper(max_sequences=1), []
    runner, request = engine.llm._engine.runner, engine.generate([[5]], 3)
    engine.step()
    attempt = lambda: (runner.kv.open(SequenceState()), abandoned.append(runner.is_abandoned()))  # noqa: E731
    engine.scheduler.claim(Claim(attempt, engine.refusals.append))
    engine.steps_until(request)
    engine.step(2)
    assert abandoned == [False]


def test_a_step_that_fails_late_leaves_nothing_in_the_prefix_cache(stepper, monkeypatch):
    engine = stepper(batch_tokens=32)
    runner, launch = engine.llm._engine.runner, engine.llm._engine.runner.launch
    with monkeypatch.context() as patch:
        patch.setattr(runner, "launch", lambda *step: launch(*step)._replace(collect=lambda: 1 / 0))
        failed = engine.generate([IDS[:100]])
        engine.step(3)
    assert isinstance(engine.results[failed], ZeroDivisionError)
    engine.steps_until(again := engine.generate([IDS[:100]]))
    assert engine.results[again].usage.cached_tokens == 0
