"""Tests of images in every API, on a tiny vision model. The first ones use the real clients."""

import base64
import io
import logging
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import pytest
from PIL import Image

from gpullm import LLM, Chat, SamplingParams, store
from gpullm.chat import ChatTemplate
from gpullm.images import InputImage
from gpullm.server import ModelPool, limits
from gpullm.server import images as server_images
from tests.server.conftest import EXACT
from tests.server.serving import HELLO, NAME, serving, serving_pool, until
from tests.server.test_anthropic import sdk
from tests.server.test_clients import clients
from tests.server.test_gateway import sent
from tests.vision.checkpoints import picture

MARKER = "<__media__>"
GREEDY = {"temperature": 0}


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def url(data):
    return f"data:image/png;base64,{data}"


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def question(*images, text="Why?"):
    """Return the messages of a `Chat`."""
    parts = [{"type": "image", "image": base64.b64decode(data)} for data in images]
    return asking(*parts, {"type": "text", "text": text})


FIRST, SECOND = encoded(picture(30, 14)), encoded(picture(30, 14, seed=1))
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}


def requests(image):
    """Return each route with a body that has `image` as its image's text, and the place that errors name."""
    chat = {"messages": asking({"type": "image_url", "image_url": {"url": image}})}, "messages.0.content.0"
    part = {"type": "input_image", "image_url": image}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(image)]}
    output = {"type": "function_call_output", "call_id": "a", "output": [part]}
    media = {"prompt_string": MARKER, "multimodal_data": [image]}
    return [
        *((route, *chat) for route in ("/v1/chat/completions", "/chat/completions", "/apply-template")),
        ("/chat/completions/input_tokens", *chat),
        ("/v1/chat/completions", {"messages": asking({"type": "image", "image": image})}, "messages.0.content.0"),
        ("/v1/responses", {"input": asking(part)}, "input.0.content.0.image_url"),
        ("/v1/responses/input_tokens", {"input": [*HELLO, CALL, output]}, "input.2.output.0.image_url"),
        ("/v1/messages", {"messages": asking(block(image))}, "messages.0.content.0.source"),
        ("/v1/messages/count_tokens", {"messages": [*HELLO, USE, *asking(result)]}, "messages.2.content.0.content.0"),
        ("/api/chat", {"messages": [{"role": "user", "images": [image]}]}, "messages.0.images.0"),
        ("/api/generate", {"images": [image]}, "images.0"),
        ("/completion", {"prompt": ["a", media]}, "prompt.1.multimodal_data.0"),
    ]


@pytest.fixture(scope="module")
def llm(vision):
    return vision[0]


@pytest.fixture(scope="module")
def server(vision):
    return vision[1]


@pytest.fixture(scope="module")
def expected(llm):
    """Return what the Python API answers, leaving nothing in the cache."""
    return lambda messages: llm.generate(Chat(messages), SamplingParams(max_tokens=2, cache_prompt=False, **GREEDY))


@pytest.fixture
def prompt_of(llm, server, monkeypatch):
    """Return a function from a request to the tokens that the model is given."""
    given, generate = [], llm.agenerate_batch
    monkeypatch.setattr(llm, "agenerate_batch", lambda *batch: given.extend(batch[0]) or generate(*batch))
    return lambda route, **body: server.ask(route, stream=False, **body) and llm.tokenize(given.pop())


def test_openai_s_chat(server, expected):
    client, data = clients(server)[0], encoded(picture(20, 9))
    messages = asking({"type": "image_url", "image_url": {"url": url(data)}}, {"type": "text", "text": "Why?"})
    first, wanted = client.chat.completions.create(model=NAME, messages=messages, **GREEDY), expected(question(data))
    assert (first.choices[0].message.content, first.usage.prompt_tokens) == (wanted.text, wanted.usage.prompt_tokens)
    messages += [first.choices[0].message, *HELLO]
    with client.chat.completions.stream(
        model=NAME, messages=messages, stream_options={"include_usage": True}
    ) as stream:
        *_, last = (event.chunk for event in stream if event.type == "chunk")
    assert last.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_openai_s_responses_keep_their_images(server, expected):
    client, data = clients(server)[0], encoded(picture(21, 9))
    messages = asking({"type": "input_image", "image_url": url(data)}, {"type": "input_text", "text": "Why?"})
    first, wanted = client.responses.create(model=NAME, input=messages, **GREEDY), expected(question(data))
    assert (first.output_text, first.usage.input_tokens) == (wanted.text, wanted.usage.prompt_tokens)
    following = {"model": NAME, "input": "Hi", "previous_response_id": first.id}
    second = client.responses.create(**following)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
    assert client.responses.input_tokens.count(**following).input_tokens == second.usage.input_tokens
    part = client.responses.input_items.list(second.id, order="asc").data[0].content[0]
    assert (part.image_url, part.detail) == (url(data), "auto")


def test_anthropic_s_messages(server, expected):
    client, data = sdk(server), encoded(picture(22, 9))
    usual, wanted = {"model": NAME, "max_tokens": 2, "extra_body": GREEDY}, expected(question(data))
    messages = asking(block(data), {"type": "text", "text": "Why?"})
    first = client.messages.create(messages=messages, **usual)
    assert "".join(one.text for one in first.content) == wanted.text
    assert client.messages.count_tokens(model=NAME, messages=messages).input_tokens == wanted.usage.prompt_tokens
    messages += [{"role": "assistant", "content": first.content}, *HELLO]
    with client.messages.stream(messages=messages, **usual) as stream:
        assert stream.get_final_message().usage.cache_read_input_tokens >= wanted.usage.prompt_tokens - 1
    for wrong in ({"type": "url", "url": "a"}, {"type": "file", "file_id": "a"}):
        with pytest.raises(anthropic.BadRequestError, match="must be inline"):
            client.messages.create(messages=asking({"type": "image", "source": wrong}), **usual)


def test_ollama_s_chat_and_generate(llm, server, expected, tmp_path):
    client, data = clients(server)[1], encoded(picture(23, 9))
    (file := tmp_path / "picture.png").write_bytes(base64.b64decode(data))
    messages, wanted = [{"role": "user", "content": "Why?", "images": [file]}], expected(question(data))
    first = client.chat(NAME, messages, options=GREEDY)
    assert (first.message.content, first.prompt_eval_count) == (wanted.text, wanted.usage.prompt_tokens)
    cached = server.metric("gpullm:cached_tokens_total")  # which Ollama's replies do not have
    assert list(client.chat(NAME, [*messages, first.message, *HELLO], stream=True))[-1].done
    assert server.metric("gpullm:cached_tokens_total") - cached >= first.prompt_eval_count - 1

    reply = client.generate(NAME, "Why?", images=[file], options=GREEDY)
    assert reply.response == wanted.text
    with pytest.raises(ollama.ResponseError, match="context cannot bring back the image"):
        client.generate(NAME, "And?", context=reply.context)


def test_an_image_follows_a_context_of_text(llm, server, prompt_of):
    tokens = llm.tokenize(Chat(question(FIRST)))
    assert prompt_of("/api/generate", prompt="Why?", images=[FIRST], context=[5, 6]) == [5, 6, *tokens]


def test_a_tool_s_result_has_its_images_in_every_api(llm, prompt_of):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": {}}}]}
    result = question(FIRST, SECOND, text="Seen")[0] | {"role": "tool", "tool_call_id": "a"}
    wanted, text = llm.tokenize(Chat([*HELLO, call, result])), {"type": "text", "text": "Seen"}
    parts = [{"type": "image_url", "image_url": {"url": url(data)}} for data in (FIRST, SECOND)]
    assert prompt_of("/v1/chat/completions", messages=[*HELLO, call, result | {"content": [*parts, text]}]) == wanted
    parts = [{"type": "input_image", "image_url": url(data)} for data in (FIRST, SECOND)]
    output = {"type": "function_call_output", "call_id": "a", "output": [*parts, text]}
    assert prompt_of("/v1/responses", input=[*HELLO, CALL, output]) == wanted
    blocks = asking({"type": "tool_result", "tool_use_id": "a", "content": [block(FIRST), block(SECOND), text]})
    assert prompt_of("/v1/messages", messages=[*HELLO, USE, *blocks]) == wanted
    message = result | {"content": "Seen", "images": [FIRST, SECOND]}
    assert prompt_of("/api/chat", messages=[*HELLO, call, message]) == wanted


def test_a_plain_prompt_places_its_images_by_markers(llm, server, prompt_of):
    parts = [{"type": "image_url", "image_url": {"url": data}} for data in (FIRST, SECOND)]
    text = server.ask("/apply-template", messages=asking(*parts, {"type": "text", "text": "Why?"}))["prompt"]
    assert text.count(server.get("/props").json()["media_marker"]) == 2
    wanted, media = llm.tokenize(Chat(question(FIRST, SECOND))), {"multimodal_data": [FIRST, SECOND]}
    assert prompt_of("/completion", prompt={"prompt_string": text, **media}) == wanted
    assert server.ask("/completion", prompt={"prompt_string": text, **media})["prompt"].count(MARKER) >= 2
    raw = text.replace(MARKER, "[img-1]", 1).replace(MARKER, "[img-0]")
    assert prompt_of("/api/generate", prompt=raw, images=[SECOND, FIRST], raw=True) == wanted
    assert server.ask("/tokenize", content=MARKER)["tokens"] == llm.tokenizer.encode(MARKER, add_special=False)
    assert prompt_of("/api/chat", messages=[{"role": "user", "content": MARKER + "[img]", "images": [FIRST]}]) == (
        llm.tokenize(Chat(question(FIRST, text=MARKER + "[img]")))
    )


@pytest.mark.parametrize(
    "spelling",
    [
        base64.encodebytes(base64.b64decode(FIRST)).decode().replace("\n", "\r\n"),
        FIRST.rstrip("=").replace("+", "-").replace("/", "_"),
        f"data:application/octet-stream;charset=utf-8;base64,{FIRST}",
        f"data:image/jpeg;base64,{FIRST}\n",
    ],
    ids=["wrapped", "URL-safe", "untyped", "mistyped"],
)
def test_base64_as_clients_write_it(llm, prompt_of, spelling):
    assert prompt_of("/api/generate", prompt="Why?", images=[spelling]) == llm.tokenize(Chat(question(FIRST)))


def test_a_low_detail_shrinks_a_large_image(llm, prompt_of):
    large = picture(1024, 20)
    part = {"type": "input_image", "image_url": url(encoded(large))}
    low, high = (prompt_of("/v1/responses", input=asking(part | {"detail": one})) for one in ("low", "high"))
    large.thumbnail((512, 512))
    assert high != low == llm.tokenize(Chat(asking({"type": "image", "image": large})))
    part = {"type": "image_url", "image_url": {"url": part["image_url"], "detail": "low"}}
    assert prompt_of("/v1/chat/completions", messages=asking(part)) == low


def test_no_route_opens_a_file_or_fetches_a_url(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("picture.png", "abcd"):  # the second is also valid base64
        (tmp_path / name).write_bytes(base64.b64decode(FIRST))
    read = []
    monkeypatch.setattr("gpullm.images._read", read.append)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/picture.png"
        for given in (str(tmp_path / "picture.png"), (tmp_path / "picture.png").as_uri(), "abcd", address):
            hidden = asking({"type": "thinking", "thinking": [{"type": "image", "image": given}]})
            for route, body, place in [*requests(given), ("/v1/chat/completions", {"messages": hidden}, "thinking")]:
                response = server.post(route, json=body)
                assert response.status_code == 400 and place in response.text, (route, given)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not read


def test_a_bad_image_is_a_400_with_its_place_and_its_cause_and_none_of_its_data(server, caplog):
    caplog.set_level(logging.DEBUG, "gpullm")
    for data, cause in (
        (FIRST[:400], "truncated"),
        (FIRST[40:], "not a PNG"),
        (FIRST + "é", "base64"),
    ):
        for route, body, place in requests(data):
            response = server.post(route, json=body | {"stream": True})
            assert response.status_code == 400 and place in response.text and cause in response.text, route
            assert FIRST[100:120] not in response.text + caplog.text


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/chat/completions", {"messages": asking({"type": "input_audio", "input_audio": {}})}, "input_audio"),
        ("/v1/chat/completions", {"messages": asking({"type": "video_url", "video_url": {}})}, "video_url"),
        ("/v1/responses", {"input": asking({"type": "input_file", "file_data": FIRST})}, "input_file"),
        ("/v1/responses", {"input": asking({"type": "input_image", "file_id": "a"})}, "must be inline"),
        ("/v1/responses", {"input": asking({"type": "input_image", "image_url": FIRST, "detail": "x"})}, "detail"),
        (
            "/v1/responses",
            {"input": [{"role": "assistant", "content": [{"type": "input_image", "image_url": FIRST}]}]},
            "only be in a user's message",
        ),
        ("/v1/messages", {"messages": HELLO, "system": [block(FIRST)]}, "'image' is not supported here"),
        ("/api/chat", {"messages": [{"role": "system", "images": [FIRST]}, *HELLO]}, "messages[0]"),
        ("/api/generate", {"prompt": "[img-1]", "images": [FIRST], "raw": True}, "one marker for each"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": [FIRST]}}, "0 times"),
        ("/embedding", {"input": {"prompt_string": MARKER, "multimodal_data": [FIRST]}}, "only text"),
    ],
)
def test_what_has_no_place_in_a_prompt_is_refused(server, route, body, words):
    response = server.post(route, json=body)
    assert response.status_code == 400 and words in response.text


def test_models_say_whether_they_read_images_and_refuse_them_without_a_load(vision_model, small):
    pool = ModelPool(lambda *_: pytest.fail("a model was loaded"))
    pool.add(store.resolve(vision_model, lambda *_: None), ["seeing"])
    pool.add(store.resolve(small, lambda *_: None), ["blind"])
    with serving_pool(pool) as server:
        for route in ("/v1/models", "/models"):
            listing = server.get(route).json()
            assert [one["architecture"]["input_modalities"] for one in listing["data"]] == [["text", "image"], ["text"]]
            assert ["multimodal" in one["capabilities"] for one in listing["models"]] == [True, False]
        seeing, blind = (server.ask("/api/show", model=name) for name in ("seeing", "blind"))
        assert "vision" in seeing["capabilities"] and seeing["projector_info"]["clip.projector_type"] == "idefics3"
        assert "vision" not in blind["capabilities"] and "projector_info" not in blind
        for route, body, place in requests(FIRST):
            response = server.post(route, json=body | {"model": "blind", "stream": True})
            assert response.status_code == 400 and place in response.text and "for text only" in response.text
            assert "--mmproj" not in response.text


def test_a_damaged_projector_is_a_400_that_shows_no_path_and_leaves_text_working(vision_model, tmp_path):
    for file in vision_model.parent.glob("*.gguf"):
        (tmp_path / file.name).write_bytes(file.read_bytes()[: 500 if "mmproj" in file.name else None])
    with LLM(tmp_path / vision_model.name, **EXACT) as llm, serving(llm) as server:
        response = server.post("/api/generate", json={"images": [FIRST]})
        assert response.status_code == 400 and "the vision projector of model" in response.text
        assert str(tmp_path) not in response.text
        server.ask("/completion", prompt="a", n_predict=1)


def test_ollama_s_routes_render_a_chat_once(server, monkeypatch):
    renders, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: renders.append(0) or render(*given))
    server.ask("/api/chat", messages=[{"role": "user", "images": [FIRST]}], stream=False)
    server.events("/api/generate", images=[FIRST], context=[5])
    assert len(renders) == 2


def test_a_full_context_forgets_whole_messages_and_never_a_part_of_an_image(llm, server, prompt_of):
    def turn(*images):
        return {"role": "user", "content": "Why?", "images": list(images)}

    last, messages = llm.tokenize(Chat(question(SECOND))), [turn(FIRST), {"role": "assistant"}, turn(SECOND)]
    assert prompt_of("/api/chat", messages=messages, options={"num_ctx": len(last) + 5}) == last
    limited = {"num_ctx": len(last) + 5, "num_predict": 50, "ignore_eos": True}
    assert server.ask("/api/chat", messages=messages, options=limited, stream=False)["eval_count"] == 5
    response = server.post("/api/chat", json={"messages": messages, "options": {"num_ctx": len(last)}})
    assert response.status_code == 400 and "exceeds the context length" in response.text


def test_the_limits_come_before_any_pixel_is_decoded(server, monkeypatch):
    huge = encoded(Image.new("1", (10_000, 8_500)))
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("it was decoded"))
    many = [encoded(picture(5, 5))] * (server_images.MAX_IMAGES + 1)
    for images, words in (([huge], "10,000 x 8,500 pixels"), (many, f"the limit is {server_images.MAX_IMAGES:,}")):
        assert words in server.post("/api/generate", json={"images": images}).text
    monkeypatch.setattr("gpullm.images.MAX_IMAGE_BYTES", 100)
    assert "larger than the limit" in server.post("/api/generate", json={"images": [FIRST]}).text


def test_images_do_not_count_as_text_and_large_bodies_share_a_limit(server, monkeypatch):
    for name in ("MAX_TEXT_BYTES", "MAX_CONVERSATION_BYTES"):
        monkeypatch.setattr(limits, name, len(FIRST) // 2)
    for route, body, _ in requests(FIRST):
        assert server.post(route, json=body).status_code == 200, route
    for text in ({"prompt": FIRST}, {"context": [5] * len(FIRST)}):
        assert server.post("/api/generate", json={"images": [FIRST], **text}).status_code == 413
    monkeypatch.setattr(limits, "MAX_LARGE_BODY_BYTES", 1)
    with sent(server, "/api/chat", {}, len(FIRST)) as one, sent(server, "/api/chat", {}, len(FIRST)) as other:
        assert b" 429 " in select.select([one, other], [], [], 30)[0][0].recv(4096)
        assert server.post("/api/generate", json={"prompt": "a"}).status_code == 200
    until(lambda: server.post("/api/generate", json={"images": [FIRST]}).status_code == 200)


def test_only_a_few_threads_decode_images(server, monkeypatch):
    threads, check = set(), InputImage.__init__
    monkeypatch.setattr(InputImage, "__init__", lambda *given: threads.add(threading.current_thread()) or check(*given))
    with ThreadPoolExecutor(8) as users:
        responses = users.map(lambda each: server.post(each[0], json=each[1]), requests(SECOND))
        assert {response.status_code for response in responses} == {200}
    assert len(threads) <= limits.MAX_DECODING_IMAGES and all("images" in thread.name for thread in threads)
