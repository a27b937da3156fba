"""Tests of several models on one port."""

import math
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from gpullm import LLM, SharedResources, store
from gpullm.server import Defaults, ModelPool, keep_alive_seconds
from tests.engine.small import Gate
from tests.models import tiny
from tests.server.conftest import EXACT
from tests.server.serving import CONTEXT, serving_pool, until
from tests.server.test_gateway import sent

OPTIONS = {**EXACT, "max_sequences": 2, "context_length": CONTEXT, "batch_tokens": 16}
GREEDY = {"prompt": "a", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


class Served:
    """A server with room for so many copies of the small model. `events` has each load, `+a`, and unload, `-a`."""

    def __init__(self, small, each, room, **options):
        self.events, self.llms, self.may_load = [], {}, threading.Event()
        self.may_load.set()
        self.pool = ModelPool(self._load, **options)
        self._resources = SharedResources(max_memory=int(each * (room + 0.5)), reclaim=self.pool.reclaim)
        for name in () if "discover" in options else "abc":
            self.pool.add(store.resolve(small), [name])

    @contextmanager
    def _load(self, model, progress):
        assert self.may_load.wait(60)
        with LLM(model.file, progress=progress, resources=self._resources, **OPTIONS) as llm:
            self.llms[model.name] = llm
            self.events.append(f"+{model.name}")
            yield llm, Defaults()
        self.events.append(f"-{model.name}")

    def users(self, name):
        return self.pool.named(name).users


@pytest.fixture(scope="module")
def start(small):
    with LLM(small, **OPTIONS) as llm:
        each = llm.placement[0].total_bytes

    @contextmanager
    def started(room, **options):
        served = Served(small, each, room, **options)
        with serving_pool(served.pool) as client:
            yield served, client
        assert served.events.count("+a") == served.events.count("-a")

    return started


def text(client, name):
    return client.ask("/v1/completions", model=name, **GREEDY)["choices"][0]["text"]


def test_models_load_on_demand_and_the_least_recently_used_makes_room(start):
    with start(2) as (served, client):
        assert [entry["id"] for entry in client.get("/v1/models").json()["data"]] == ["a", "b", "c"]
        assert client.ask("/api/show", model="b")["capabilities"] == ["completion", "insert"] and not served.events
        assert len({text(client, name) for name in ("a", "b", "A:latest", "c")}) == 1
        assert served.events == ["+a", "+b", "-b", "+c"]
        assert [entry["name"] for entry in client.get("/api/ps").json()["models"]] == ["a:latest", "c:latest"]
        assert client.metric("llamacpp:n_decode_total") == 16 and client.metric("gpullm:model_loads_total") == 3


def test_a_busy_model_drains_before_it_makes_room_and_its_later_requests_wait(start, monkeypatch):
    with start(1) as (served, client), ThreadPoolExecutor(3) as callers:
        expected, gate = text(client, "a"), Gate(served.llms["a"], monkeypatch)
        try:
            running = callers.submit(text, client, "a")
            gate.wait()
            other = callers.submit(text, client, "b")
            until(lambda: served.pool.named("a").unloading)
            later = callers.submit(text, client, "a")
            assert served.events == ["+a"] and not running.done()
        finally:
            gate.open()
        assert [call.result() for call in (running, other, later)] == [expected] * 3
        assert served.events == ["+a", "-a", "+b", "-b", "+a"]


def test_a_load_holds_up_no_other_model_and_evicts_nothing_for_a_client_that_has_left(start):
    with start(1) as (served, client):
        expected = text(client, "a")
        served.may_load.clear()
        with sent(client, "/v1/completions", {"model": "b", **GREEDY}):
            until(lambda: served.users("b"))
            assert text(client, "a") == expected
        until(lambda: not served.users("b"))
        served.may_load.set()
        until(lambda: not served.pool.named("b").loading)
        assert served.events == ["+a"] and text(client, "b") == expected


def test_a_busy_model_takes_requests_again_once_nobody_waits_for_its_room(start, monkeypatch):
    with start(1) as (served, client), ThreadPoolExecutor(1) as callers:
        expected, gate = text(client, "a"), Gate(served.llms["a"], monkeypatch)
        try:
            running = callers.submit(text, client, "a")
            gate.wait()
            with sent(client, "/v1/completions", {"model": "b", **GREEDY}):
                until(lambda: served.pool.named("a").unloading)
            until(lambda: not served.pool.named("b").loading)
            assert client.ask("/tokenize", model="a", content="a")["tokens"] and served.events == ["+a"]
            assert client.ask("/api/generate", model="a", keep_alive=0)["done_reason"] == "unload"
            assert client.ask("/tokenize", model="a", content="a")["tokens"] and served.events == ["+a"]
        finally:
            gate.open()
        assert running.result() == expected
        until(lambda: served.events == ["+a", "-a"])


def test_what_a_model_cannot_do_is_refused_before_it_is_loaded(start):
    with start(1) as (served, client):
        response = client.post("/api/generate", json={"model": "b", "prompt": "a", "think": True})
        assert response.status_code == 400 and "does not support thinking" in response.text and not served.events


def test_a_failed_load_names_no_folder(small):
    def load(*_):
        raise FileNotFoundError(2, "No such file", "/home/some one/adapters/style.gguf")

    (pool := ModelPool(load)).add(store.resolve(small), ["a"])
    with serving_pool(pool) as client:
        assert client.post("/v1/completions", json=GREEDY).json()["error"]["message"].endswith("file: 'style.gguf'")


def test_an_idle_model_is_unloaded_and_comes_back(start):
    with start(2, keep_alive=0.01) as (served, client):
        for count in (1, 2):
            text(client, "a")
            until(lambda count=count: served.events == ["+a", "-a"] * count)


@pytest.mark.slow
def test_random_requests_to_more_models_than_fit_all_succeed(start):
    names = random.Random(0).choices("abc", k=40)
    with start(2, keep_alive=0) as (served, client), ThreadPoolExecutor(8) as callers:
        assert len(set(callers.map(lambda name: text(client, name), names))) == 1
        until(lambda: not served.pool.services)


def test_models_are_found_as_they_come_and_go_and_a_damaged_one_spoils_no_other(start, small, tmp_path):
    def discover():
        return [store.resolve(path) for path in tmp_path.iterdir()]

    with start(2, discover=discover) as (served, client):
        name, damaged = str(tmp_path / "new.gguf"), tmp_path / "damaged.gguf"
        assert client.post("/v1/completions", json={"model": name, **GREEDY}).status_code == 404
        shutil.copy(small, name)
        damaged.write_bytes(small.read_bytes()[:100])
        for route in ("/v1/completions", "/api/show"):
            response = client.post(route, json={"model": str(damaged), **GREEDY})
            assert response.status_code == 400 and "cannot be loaded: its file" in response.text
        assert f"{name}:latest" in [entry["name"] for entry in client.get("/api/tags").json()["models"]]
        assert text(client, name) and client.post("/v1/completions", json=GREEDY).status_code == 400
        (tmp_path / "new.gguf").unlink()
        assert name not in client.get("/v1/models").text
        until(lambda: served.events == [f"+{name}", f"-{name}"])


def test_a_request_without_a_name_gets_the_first_model_that_suits_it(small):
    @contextmanager
    def load(model, _):
        with LLM(model.file, device="reference") as llm:
            yield llm, Defaults()

    pool = ModelPool(load)
    for name, path in (("embedder", tiny.path("bert")), ("writer", small), ("ranker", tiny.path("bert-reranker"))):
        pool.add(store.resolve(path), [name])
    with pytest.raises(ValueError, match="two models would be served as 'Writer'"):
        pool.add(store.resolve(small), ["Writer"])
    with serving_pool(pool) as client:
        assert client.ask("/v1/completions", **GREEDY)["model"] == "writer"
        assert client.ask("/v1/embeddings", input="a")["model"] == "embedder"
        assert client.ask("/v1/rerank", query="a", documents=["b"])["model"] == "ranker"


def test_durations_are_read_as_ollama_reads_them():
    seconds = {"5m": 300, "1h30m": 5400, "1.5s": 1.5, "300ms": 0.3, "0": 0, "-0s": 0, "90": 90, 0: 0, 2.5: 2.5}
    forever = dict.fromkeys((-1, "-1", "-5m", 1e300, "9999999999h"), math.inf)
    assert {given: keep_alive_seconds(given) for given in seconds | forever} == seconds | forever
    for wrong in ("", "5 minutes", "m", "1d", "nan", True, [], "1" * 10_000):
        with pytest.raises(ValueError, match="keep_alive must be"):
            keep_alive_seconds(wrong)
