"""Plans for a 7B-like model on made-up devices. Nothing is loaded."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from gpullm import DeviceError
from gpullm.backends import HOST
from gpullm.config import EngineConfig
from gpullm.engine.memory_plan import Planner
from gpullm.kv_cache import FULL, RECURRENT

MIB, GIB = 1 << 20, 1 << 30
BLOCKS = range(32)


@pytest.fixture
def planned(monkeypatch):
    def run(
        *gpus,
        host=64,
        is_automatic=False,
        experts=0,
        is_tied=False,
        state=0,
        max_sequences=1,
        batch_tokens=512,
        **config,
    ):
        """Memory is in GiB. The model has 4 GiB of blocks, 256 MiB at each end, and 128 KiB of cache for a token."""
        monkeypatch.setattr(HOST.memory, "free_bytes", lambda: int(host * GIB))
        cpu, cards = Mock(buffer_type=HOST), [Mock() for _ in gpus]
        cpu.name = "cpu"
        for index, (card, free) in enumerate(zip(cards, gpus, strict=True)):
            card.name, card.buffer_type.memory.free_bytes.return_value = f"cuda:{index}", int(free * GIB)
        chosen = cards[: 1 if is_automatic else None] or [cpu]

        def add_gpu():
            spare = cards[len(chosen) :][:1]
            chosen.extend(spare)
            return bool(spare)

        footprint = SimpleNamespace(
            blocks=32,
            vision_bytes=0,
            trained_context=131072,
            context=config.get("context_length") or 32768,
            tables=1,
            matrices={},
            longest_uncut=0,
            draft_states=0,
            on_demand={},
            draft_reads={},
            specs=[FULL, RECURRENT] if state else [FULL],
            slot_bytes={FULL: dict.fromkeys(BLOCKS, 4096), RECURRENT: dict.fromkeys(BLOCKS, state * MIB // 32)},
            weights=Counter({-1: 0 if is_tied else 256 * MIB, 32: 256 * MIB} | dict.fromkeys(BLOCKS, 128 * MIB)),
            experts=Counter(dict.fromkeys(BLOCKS, experts * MIB) if experts else {}),
            expert_count=128,
            used_experts=8,
            expert_matmuls=[],
            expert_matrices={layer: [SimpleNamespace(shape=(128, 768, 2048))] for layer in BLOCKS},
            working=lambda backend, tokens, has_output, has_experts: (64 * has_output + tokens // 8) * MIB,
        )
        made = Planner(
            EngineConfig(max_sequences=max_sequences, batch_tokens=batch_tokens, **config),
            footprint,
            SimpleNamespace(chosen=chosen, cpu=cpu, add_gpu=add_gpu, is_automatic=is_automatic, budget=None),
        ).plan()
        return SimpleNamespace(
            **made._asdict(), cache_tokens=made.cache_tokens, on={share.device: share for share in made.shares.values()}
        )

    return run


def used(share):
    return share.weight_bytes + share.cache_bytes + share.working_bytes


def test_with_room_everything_is_on_the_gpu(planned, caplog):
    made = planned(24)
    assert (list(made.on), made.context_length, made.cache_tokens) == (["cuda:0"], 32768, 32768)
    assert made.on["cuda:0"].weight_bytes == 4.5 * GIB
    assert not caplog.text


@pytest.mark.parametrize("gpus", [(), (9.125,)], ids=["cpu", "gpu"])
def test_the_default_cache_leaves_half_of_what_is_free(planned, gpus, caplog):
    assert planned(*gpus, host=8.625).cache_tokens == 16383
    assert "the context is 16383 tokens and not 32768" in caplog.text


def test_recurrent_states_get_a_quarter_of_what_is_free_unless_more_sequences_are_asked_for(planned):
    """A state is 64 MiB. Four sequences come with twelve, and each beyond the eighth with two more."""
    assert [planned(gpu, state=64, max_sequences=None).max_sequences for gpu in (4, 12, 24, 80)] == [4, 17, 41, 64]
    assert planned(24, state=64, max_sequences=64).on["cuda:0"].cache_bytes > 8 * GIB


def test_the_context_shrinks_first_then_the_embedding_leaves_then_layers(planned, caplog):
    assert (list(planned(5.7).on), planned(5.7).context_length) == (["cuda:0"], 4096)
    assert (planned(5.5).on["cpu"].layers, planned(5.5).on["cpu"].has_embedding) == ((), True)
    assert "layers run on the CPU" not in caplog.text
    made = planned(4)
    assert (made.on["cpu"].layers, made.on["cuda:0"].layers) == (tuple(range(10)), tuple(range(10, 32)))
    assert made.on["cuda:0"].has_output
    assert "10 of 32 layers run on the CPU, since cuda:0 lacks the memory" in caplog.text
    assert list(planned(0.1).on) == ["cpu"]


def test_when_nothing_can_leave_the_context_shrinks_further_but_stays_of_use(planned):
    assert planned(5.1, gpu_layers=99).context_length == 1843
    with pytest.raises(DeviceError, match="for a cache of 512 tokens"):
        planned(4.88, gpu_layers=99)


def test_a_context_that_was_asked_for_pushes_layers_out(planned):
    made = planned(6, context_length=32768)
    assert (made.context_length, len(made.on["cuda:0"].layers)) == (32768, 20)


def test_experts_leave_before_layers_do(planned, caplog):
    made = planned(12, experts=512, expert_cache=0)
    assert (made.on["cuda:0"].layers, made.on["cpu"].expert_layers) == (tuple(BLOCKS), tuple(range(19)))
    assert "the experts of 19 layers run on the CPU" in caplog.text
    assert planned(12, experts=512, cpu_experts=0).on["cpu"].layers
    assert planned(80, experts=512, cpu_experts=3).on["cpu"].expert_layers == (0, 1, 2)


def test_an_expert_cache_takes_the_place_of_whole_layers_and_never_of_the_context(planned, caplog):
    plain, made = (planned(20, experts=512, batch_tokens=None, expert_cache=size) for size in (0, None))
    gpu, needed = made.on["cuda:0"], len(plain.on["cpu"].expert_layers)
    assert gpu.expert_cache_layers == made.on["cpu"].expert_layers == tuple(range(2 * needed + 2))
    assert (made.context_length, made.cache_tokens) == (plain.context_length, plain.cache_tokens)
    assert (plain.batch_tokens, made.batch_tokens) == (512, 2048)
    assert 40 <= gpu.cached_experts <= 64 and 19 * GIB < gpu.total_bytes < 19.5 * GIB
    assert f"the experts of {2 * needed + 2} layers are cached from host memory" in caplog.text


def test_small_experts_leave_only_for_streaming_and_are_uploaded_seldom(planned):
    plain, made = (planned(12, experts=320, batch_tokens=None, expert_cache=size) for size in (0, None))
    (cache,) = made.arrangement.expert_caches.values()
    assert len(cache.layers) == len(plain.on["cpu"].expert_layers) + 5
    assert (cache.size.streams, cache.size.misses_per_upload, made.batch_tokens) == (True, 26, 2048)


def test_an_expert_cache_does_with_less_where_memory_is_short(planned):
    def sizes(*gpus, **options):
        made = planned(*gpus, experts=512, batch_tokens=None, **options)
        return [cache.size.streams for cache in made.arrangement.expert_caches.values()], made.batch_tokens

    assert sizes(7.25) == ([False], 512)
    assert sizes(5.75) == sizes(20, deterministic=True) == ([], 512)
    assert sizes(20, gpu_layers=30, cpu_experts=True) == ([True], 512)
    assert sizes(9, 9, cpu_experts=True)[0] == [True, True]
    assert len(planned(20, experts=512, host=3).on["cpu"].expert_layers) < 6


def test_an_expert_cache_of_a_given_size_is_given_or_refused(planned, caplog):
    gpu = planned(20, experts=512, expert_cache=2048).on["cuda:0"]
    assert gpu.cached_experts == 2048 // (4 * len(gpu.expert_cache_layers))
    with pytest.raises(DeviceError, match="for the expert cache"):
        planned(12, experts=512, expert_cache=10_000)
    planned(80, experts=512, expert_cache=2048)
    assert "expert_cache has no effect" in caplog.text


def test_a_tied_embedding_is_kept_once_with_the_output(planned):
    made = planned(24, is_tied=True, gpu_layers=8)
    assert made.on["cuda:0"].has_embedding
    assert sum(share.weight_bytes for share in made.on.values()) == 4.25 * GIB


def test_auto_takes_only_as_many_gpus_as_it_needs(planned):
    assert list(planned(24, 24, is_automatic=True).on) == ["cuda:0"]
    assert list(planned(4, 4, 4, is_automatic=True).on) == ["cuda:0", "cuda:1"]
    assert list(planned(0.4, 24, 24, is_automatic=True).on) == ["cuda:1"]
    assert planned(0.1, 4, is_automatic=True).on["cuda:1"].has_output


def test_gpus_are_filled_evenly_or_as_asked(planned):
    assert [len(share.layers) for share in planned(24, 8).on.values()] == [24, 8]
    assert [len(share.layers) for share in planned(24, 8, tensor_split=(1, 3)).on.values()] == [8, 24]
    assert [len(share.layers) for share in planned(24, 8, tensor_split=(0, 1), gpu_layers=5).on.values()] == [0, 5, 27]


def test_what_cannot_fit_says_what_it_needs_and_what_there_is(planned):
    uses = "4,352.0 for weights, 4,096.1 for a cache of 32,768 tokens, 640.0 for working memory"
    with pytest.raises(DeviceError, match=f"cuda:0 has 6,144.0 MiB free, and needs 9,088.1 MiB: {uses}"):
        planned(6, gpu_layers=99, context_length=32768)
    with pytest.raises(DeviceError, match=r"cpu has 3,072\.0 MiB free, and needs"):
        planned(host=3)
    with pytest.raises(DeviceError, match=r"cpu has 1,024\.0 MiB free, and needs"):
        planned(2, host=1)


def test_options_that_change_nothing_are_warned_of(planned, caplog):
    planned(gpu_layers=5, cpu_experts=2)
    assert "gpu_layers has no effect" in caplog.text
    assert "cpu_experts has no effect" in caplog.text


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_fits_and_holds_everything_once(planned, seed):
    random = np.random.default_rng(seed)
    experts, gpus = int(random.choice([0, 300])), random.uniform(0.1, 8, random.integers(1, 4))
    made = planned(*gpus, experts=experts)
    shares = made.on.values()
    assert all(used(share) <= share.free_bytes for share in shares)
    assert sorted(layer for share in shares for layer in share.layers) == list(BLOCKS)
    assert sum(share.weight_bytes for share in shares) == 4.5 * GIB + 32 * experts * MIB
    assert sum(share.has_output for share in shares) == sum(share.has_embedding for share in shares) == 1
    if "cpu" in made.on and made.on["cpu"].layers:  # one more would not have fitted
        with pytest.raises(DeviceError):
            planned(*gpus, experts=experts, gpu_layers=33 - len(made.on["cpu"].layers), context_length=4096)


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        ((24,), {}, 4096),
        ((6.5,), {}, 2048),
        ((24,), {"context_length": 600}, 1024),
        ((24,), {"gpu_layers": 31}, 512),
        ((4,), {}, 512),
        ((), {}, 512),
    ],
)
def test_a_step_grows_only_into_a_gpu_s_spare_memory(planned, gpus, options, expected):
    assert planned(*gpus, batch_tokens=None, **options).batch_tokens == expected
