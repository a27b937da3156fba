"""Tests of the flags that `gpullm serve` shares with llama-server, in this process."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gpullm import SamplingParams, server
from tests.cli.conftest import command_line, refusal  # noqa: F401
from tests.engine.small import SHAPE, lora_tensors, write_lora
from tests.models import tiny
from tests.server.serving import CONTEXT, HELLO, serving_pool
from tests.server.test_gateway import IMAGE_BODIES

GREEDY = {"temperature": 0, "ignore_eos": True, "seed": 0}


@pytest.fixture
def serve(command_line, monkeypatch):  # noqa: F811
    """Return a decorator that runs a function of a client and the pool while a command serves."""

    def started(*words):
        def run(check):
            def web_server(pool, *_, **__):
                def serving(_):
                    with serving_pool(pool) as client:
                        check(client, pool)

                return SimpleNamespace(run=serving)

            monkeypatch.setattr(server, "web_server", web_server)
            arguments = [part for word in words for part in (shlex.split(word) if isinstance(word, str) else [word])]
            status, _, errors = command_line("serve", "--port", 0, "-dev", "none", "--cache-type-k", "f32", *arguments)
            assert status == 0 and "Serving" in errors, errors

        return run

    return started


def test_a_script_for_llama_server_runs_and_sets_the_defaults_of_chats(serve, small):
    @serve(
        "-m", small, "--jinja -fa -t -1 -np -1 -b 64 -ub 16 -cb --metrics --no-slots --no-webui --cache-reuse 256",
        "-a one,two --fit on -mg 0 -ot .ffn_.*_exps.=CPU --no-warmup --no-mmproj --no-context-shift --no-cache-prompt",
        """--reasoning-effort low --chat-template-kwargs '{"extra": "E"}' --reasoning-format deepseek""",
    )  # fmt: skip
    def _(client, pool):
        assert (pool.services[0].llm.batch_tokens, pool.services[0].llm.max_sequences) == (16, 64)
        assert [(one["id"], one["aliases"]) for one in client.get("/models").json()["data"]] == [("one", ["two"])]
        assert client.get("/slots").status_code == 403
        for fields, start in (
            ({}, "E[True low]"),
            ({"chat_template_kwargs": {"enable_thinking": True, "extra": "F"}}, "F[True low]"),
            ({"reasoning_effort": "none"}, "E[False"),
        ):
            assert client.ask("/apply-template", messages=HELLO, **fields)["prompt"].startswith(start)
        counts = [client.ask("/v1/chat/completions", messages=HELLO, max_tokens=1)["usage"] for _ in range(2)]
        assert counts[1]["prompt_tokens_details"]["cached_tokens"] == 0
        assert (
            client.ask("/chat/completions/input_tokens", messages=HELLO)["input_tokens"] == counts[0]["prompt_tokens"]
        )
        assert (
            client.ask("/api/chat", messages=HELLO, stream=False, options={"num_predict": 1})["prompt_eval_count"]
            == counts[0]["prompt_tokens"]
        )


@pytest.mark.parametrize(
    ("flags", "context", "cache"),
    [
        ("-c 64 -np 4", 64, 256),
        ("-c 1024 -np 2", CONTEXT, 2 * CONTEXT),
        ("-c 128 -np 4 -kvu", 128, 128),
        ("-c 128 -np 4 -no-kvu", 32, 128),
        ("-c 512 -np 2 --rope-scaling yarn --rope-scale 2", 512, 1024),
    ],
)
def test_what_a_context_means_with_several_slots(serve, small, flags, context, cache):
    @serve(small, "-dev reference", flags)
    def _(client, pool):
        llm = pool.services[0].llm
        assert (llm.context_length, llm._engine.runner._plan.cache_tokens) == (context, cache)
        assert llm.metadata.get("llama.rope.scaling.factor") == (2 if "rope" in flags else None)


def test_only_a_reply_shifts_the_context(serve, small):
    @serve(small, "-t 1 -c 32 --context-shift")
    def _(client, pool):
        reply = client.ask("/completion", prompt=[5] * 9, n_predict=40, n_keep=3, return_tokens=True, **GREEDY)
        params = SamplingParams(max_tokens=40, context_shift=True, n_keep=3, **GREEDY)
        assert reply["truncated"] and reply["tokens"] == pool.services[0].llm.generate([5] * 9, params).tokens
        assert "context_length_exceeded" in client.post("/v1/completions", json={"prompt": [5] * 32}).text
        assert "n_discard is not" in client.post("/completion", json={"prompt": "a", "n_discard": 4}).text


def test_a_named_projector_is_the_first_model_s_and_no_mmproj_is_for_all(serve, small, vision_model, tmp_path):
    (alone := tmp_path / "alone.gguf").write_bytes(vision_model.read_bytes())

    def seeing(client):
        return ["multimodal" in one["capabilities"] for one in client.get("/models").json()["models"]]

    @serve(alone, vision_model, small, "-t 1 -c 64 --context-shift -mm", vision_model.with_name("mmproj-seeing.gguf"))
    def _(client, pool):
        assert seeing(client) == [True, True, False] and client.get("/props").json()["modalities"]["vision"]
        body = IMAGE_BODIES["/completion"] | {"stream": False, "n_predict": 99}
        reply = client.ask("/completion", **body, **GREEDY)
        assert reply["tokens_evaluated"] + reply["tokens_predicted"] == 64  # as a shift could cut the image
        client.ask("/models/unload", model="alone")
        assert seeing(client) == [True, True, False] and "projector_info" in client.ask("/api/show", model="alone")

    @serve(small, vision_model, "-t 1 --no-mmproj")
    def _(client, pool):
        assert seeing(client) == [False, False]
        client.ask("/models/load", model="seeing")
        assert seeing(client) == [False, False]


@pytest.mark.parametrize(("flags", "drafts"), [("", True), ("--spec-type none", False), ("--draft-max 0", False)])
def test_drafts_are_turned_off_for_every_model(serve, small, tmp_path, flags, drafts):
    shape = replace(tiny.ROWS["qwen35"].shape, has_mtp=True, layers=12)
    with_head = tiny.write(tmp_path / "second.gguf", "qwen35", shape=shape)

    @serve(small, with_head, "-t 1 -c 64 -ctv f32", flags)
    def _(client, pool):
        reply = client.ask("/completion", model="second", prompt="Hi", n_predict=8, **GREEDY)
        assert ("draft_n" in reply["timings"]) == drafts


def test_loras_are_chosen_by_requests_and_their_scales_outlast_a_reload(serve, small, tmp_path):
    files = [write_lora(tmp_path / f"{name}.gguf", lora_tensors(SHAPE, seed=seed)) for seed, name in enumerate("ab")]

    @serve(small, "-t 1 -b 16 -np 2 --lora-init-without-apply --lora", files[0], f"--lora-scaled {files[1]}:3")
    def _(client, pool):
        def logprob(**fields):
            reply = client.ask("/v1/completions", prompt="ab", max_tokens=1, logprobs=0, **GREEDY, **fields)
            return reply["choices"][0]["logprobs"]["token_logprobs"][0]

        llm, choice = pool.services[0].llm, [{"id": 1, "scale": 0.5}]
        plain, adapted = (
            llm.generate("ab", SamplingParams(max_tokens=1, logprobs=0, adapters=one, **GREEDY)).logprobs[0].logprob
            for one in ([], [llm.load_adapter(files[1], scale=0.5)])
        )
        assert plain != pytest.approx(adapted)
        assert [logprob(), logprob(lora=choice), logprob()] == pytest.approx([plain, adapted, plain], abs=1e-5)
        chats = ({"messages": HELLO, "max_tokens": 8, "lora": one, **GREEDY} for one in ([], [{"id": 0, "scale": 4}]))
        assert len({str(client.ask("/v1/chat/completions", **body)["choices"]) for body in chats}) == 2
        assert client.post("/lora-adapters", json=choice).json() == {"success": True}

        assert client.ask("/models/unload", model="small") == {"success": True}
        assert client.get("/props").json()["is_sleeping"] and not pool.services
        assert client.get("/models").json()["data"][0]["status"] == {"value": "sleeping"}
        assert client.get("/lora-adapters").json() == [
            {"id": 0, "path": "a.gguf", "scale": 0},
            {"id": 1, "path": "b.gguf", "scale": 0.5},
        ]
        assert [logprob(lora=[]), logprob(lora=[{"id": 1}])] == pytest.approx([adapted, plain], abs=1e-5)


def test_the_router_s_routes_and_the_flags_for_embedding(serve, small):
    @serve(
        small, tiny.path("bert-reranker"), "-dev reference -a chat -a rank=bert-reranker -c 24 --truncate --pooling cls"
    )
    def _(client, pool):
        def statuses():
            return [one["status"]["value"] for one in client.get("/models").json()["data"]]

        long = "w260 w261 " * 30
        assert statuses() == ["loaded", "unloaded"] and client.get("/props?model=other").status_code == 404
        assert "not loaded" in client.post("/rerank?autoload=false", json={"query": "a", "documents": ["b"]}).text
        client.ask("/models/load", model="rank"), client.ask("/models/unload", model="chat")
        assert statuses() == ["unloaded", "loaded"]
        llm, reply = pool.services[0].llm, client.ask("/v1/embeddings", model="rank", input=long)
        assert np.allclose(reply["data"][0]["embedding"], llm.embed([long], pooling="cls", truncate=True), atol=1e-6)
        assert client.ask("/v1/rerank", query="w262", documents=[long])["usage"] == reply["usage"]
        assert reply["usage"]["total_tokens"] == 24


def test_without_pooling_each_token_has_a_vector(serve):
    @serve(tiny.path("bert"), "-dev reference --embedding --pooling none -c 8192 -ub 8192")
    def _(client, pool):
        texts = ["w260", "w261 w262"]
        for text, reply in zip(texts, client.ask("/embeddings", input=texts), strict=True):
            expected = pool.services[0].llm.embed([text], pooling="none", normalize=False)
            assert np.allclose(reply["embedding"], expected, atol=1e-5)
        assert "only /embedding" in client.post("/v1/embeddings", json={"input": "a"}).text


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-fa off", "no other attention"),
        ("-fa --slot-save-path=a", "--slot-save-path is not supported: requests share one prefix cache"),
        ("-ot exps=RPC0", "takes PATTERN=DEVICE"),
        ("--media-path .", "opens no file"),
        ("-sm none", "name one GPU"),
        ("--reasoning-effort utmost", "reasoning must be"),
        ("""--chat-template-kwargs '{"enable_thinking": "no"}'""", "must be true or false"),
        ("--lora-init-without-apply", "needs a --lora"),
        ("-hff a.gguf", "needs a repository"),
        ("-dev reference --reranking", "needs a reranker"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_the_reason(refusal, small, flags, reason):  # noqa: F811
    assert reason in refusal("serve", small, "--port", 0, "-lv", "error", *shlex.split(flags))


def test_a_model_that_is_not_loaded_yet_shows_the_context_that_it_will_get(serve, small, tmp_path):
    (other := tmp_path / "other.gguf").write_bytes(small.read_bytes())

    @serve(small, other, "-c 64")
    def _(client, pool):
        assert client.ask("/api/show", model="other")["parameters"].split() == ["num_ctx", "64"]
        assert len(pool.services) == 1


def test_keep_is_also_the_default_of_ollama_s_routes(serve, small):
    @serve(small, "-c 64 --keep 20")
    def _(client, pool):
        reply = client.ask("/api/generate", prompt="a" * 30 + "b" * 70, raw=True, _debug_render_only=True)
        assert reply["_debug_info"]["rendered_template"].count("a") > 12
