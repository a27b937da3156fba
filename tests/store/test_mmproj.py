"""Finding the vision projector that belongs to a model, and never another."""

import os
import random
import shutil

import pytest
from huggingface_hub import constants

from gpullm import ModelError, store
from gpullm.conversion import hub_models
from gpullm.files import ProjectorFile, writer
from gpullm.progress import no_progress
from tests.hub import shared_copy
from tests.store.test_catalogue import assert_frees_what_it_reports, used
from tests.vision.checkpoints import CASES


def model(title="", architecture="qwen35", **keys):
    keys = {f"{architecture}.{key}": value for key, value in ({"embedding_length": 64} | keys).items()}
    return {"general.architecture": architecture, "general.name": title, "tokenizer.ggml.tokens": ["a"], **keys}


def projector(title="", kind="qwen3vl_merger", **keys):
    keys = {f"clip.vision.{key}": value for key, value in ({"projection_dim": 64} | keys).items()}
    return {"general.architecture": "clip", "general.name": title, "clip.projector_type": kind, **keys}


def write(folder, files):
    """Write each file from its bytes or its keys. With None, its name decides what it is."""
    for name, keys in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(keys := keys or (projector() if "mmproj" in name else model()), bytes):
            path.write_bytes(keys)
        else:
            entries = {key: writer.encoded(value) for key, value in (keys | {"general.url": name}).items()}
            writer.write(path, entries, [], 32)
    return folder / next(iter(files))


def fetched(name):
    found = store.find_mmproj(store.resolve(name))
    return found and found.fetch(no_progress)


def named(*names):
    return dict.fromkeys(f"{name}.gguf" for name in names)


SMOLVLM = model(architecture="llama") | {"tokenizer.ggml.tokens": ["<fake_token_around_image>"]}
# The first file is the model, and the second its projector.
PAIRS = {
    "precision": named("A-Q4_K_M", "mmproj-F16", "mmproj-BF16", "mmproj-F32", "mmproj-Q8_0", "A-UD-Q2_K_XL"),
    "same precision": named("A-BF16", "mmproj-A-bf16", "mmproj-A-f16"),
    "file names": named("A-4B-Thinking.i1-IQ4_XS", "A-4B-Thinking.mmproj-Q8_0", "mmproj-A-4B-Instruct-f16", "B"),
    "longer name": named("A-it-abliterated-Q8_0", "mmproj-A-it-abliterated-f32", "mmproj-A-it-f16"),
    "variant": named("google_A-it-abliterated-Q8_0", "mmproj-A-it-f16"),
    "shards": named("UD-Q4_K_XL/A-UD-Q4_K_XL-00001-of-00001", "mmproj-F16", "A-Q2_K"),
    "own folder": named("A", "mmproj/F16"),
    "titles": {
        "a.gguf": model("A 4B"),
        "mmproj (1).gguf": projector("A-4b"),
        "mmproj.gguf": projector("B"),
        "b.gguf": None,
    },
    "size": {**named("A", "mmproj-F32"), "mmproj-A-F16.gguf": projector(projection_dim=96)},
    "type": {**named("A", "mmproj-F32"), "mmproj-F16.gguf": projector(kind="gemma3")},
    "deepstack": {**named("A", "mmproj-F32"), "mmproj-F16.gguf": projector(is_deepstack_layers=[True])},
    "llama": {"A.gguf": SMOLVLM, "mmproj-A.gguf": projector(kind="idefics3")},
    "damaged": {**named("A", "mmproj-F32"), "mmproj-F16.gguf": b"GGUF", "._A-b.gguf": b"?", "._mmproj.gguf": b"?"},
    "wrong keys": {**named("A", "mmproj-F32"), "mmproj-F16.gguf": projector(projection_dim="64")},
}
WITHOUT = {
    "alone": named("A"),
    "another's": named("medgemma-Q8_0", "gemma-Q8_0", "mmproj-gemma-F16"),
    "another's by title": {"A.gguf": model("A"), "B.gguf": None, "mmproj.gguf": projector("B")},
    "one title for all": {"A.gguf": model("Final"), "B.gguf": None, "mmproj-B.gguf": projector("Final")},
    "text llama": {"A.gguf": model(architecture="llama"), "mmproj-A.gguf": projector(kind="idefics3")},
    "unknown type": {"A.gguf": model(architecture="qwen2vl"), "mmproj-A.gguf": projector(kind="qwen2vl_merger")},
    "folder above": named("mine/A", "mmproj-F16"),
    "damaged model": {"A.gguf": b"GGUF", "mmproj-A.gguf": None},
}
DOUBTFUL = {
    "two models": named("A", "B", "mmproj-F16"),
    "two projectors": {"A.gguf": None, "mmproj-F16.gguf": projector("B"), "mmproj-F32.gguf": projector("C")},
    "other name": named("A-Thinking", "mmproj-A-Instruct"),
    "other title": {"A.gguf": model("A Thinking"), "mmproj-F16.gguf": projector("A Instruct")},
}


@pytest.mark.parametrize("case", PAIRS)
def test_the_projector_beside_a_model_is_found(case, tmp_path):
    assert fetched(write(tmp_path, PAIRS[case])) == tmp_path / list(PAIRS[case])[1]


@pytest.mark.parametrize("case", WITHOUT)
def test_one_that_is_not_the_model_s_is_not(case, tmp_path):
    assert fetched(write(tmp_path, WITHOUT[case])) is None


@pytest.mark.parametrize("case", DOUBTFUL)
def test_in_doubt_the_error_names_the_candidates(case, tmp_path):
    found = store.find_mmproj(store.resolve(write(tmp_path, DOUBTFUL[case])))
    with pytest.raises(ModelError, match="name one with mmproj=") as error:
        found.fetch(no_progress)
    assert all(str(tmp_path / name) in str(error.value) for name in DOUBTFUL[case] if "mmproj" in name)


@pytest.mark.parametrize("seed", range(10))
def test_no_model_in_a_crowded_folder_gets_another_s_projector(seed, tmp_path):
    draw, files = random.Random(seed), {}
    for title in draw.sample(["Q-4B", "Q-4B-Thinking", "Q-4B-Instruct", "Q-14B", "Q.5-4B", "MedQ-4B"], 4):
        files[f"{title}{draw.choice('.-_')}{draw.choice(['Q4_K_M', 'IQ2_XXS', 'bf16'])}.gguf"] = model(title)
        if draw.random() < 0.7:
            files[draw.choice(["mmproj-{}-F16.gguf", "{}.mmproj-f32.gguf", "mmproj-F16.gguf"]).format(title)] = (
                projector(title)
            )
    write(tmp_path, files)
    for name in (name for name in files if "mmproj" not in name):
        own = [tmp_path / x for x in files if files[x] == projector(files[name]["general.name"])]
        found = store.find_mmproj(store.resolve(tmp_path / name))
        assert (found and found.path) == next(iter(own), None)


def test_a_damaged_projector_of_its_own_says_so_when_it_is_opened(tmp_path):
    path = fetched(write(tmp_path, {"A.gguf": None, "mmproj-A.gguf": b"<html>"}))
    with pytest.raises(ModelError, match="an HTML page"):
        ProjectorFile(path)


def test_a_later_search_is_for_the_model_that_was_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir((path := write(tmp_path, named("A", "mmproj-A"))).parent)
    find = store.mmproj_finder(store.resolve("A.gguf"))
    monkeypatch.chdir(write(tmp_path / "other", named("A", "mmproj-A")).parent)
    assert find().fetch(no_progress) == tmp_path / "mmproj-A.gguf"
    os.utime(path, (0, 0))
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        find().fetch(no_progress)


def test_a_modelfile_and_ollama_s_layer_name_the_projector(ollama, tmp_path):
    path = write(tmp_path, {**named("A", "mmproj-A"), "eyes.gguf": projector()})
    ollama("registry.ollama.ai/library/a/latest", model=path.read_bytes(), projector=b"layer")
    assert (fetched("a").read_text(), store.resolve("a").size) == ("layer", path.stat().st_size + 5)
    for text, expected in {"A.gguf": "mmproj-A.gguf", "eyes.gguf\nFROM a": "eyes.gguf", "a": fetched("a")}.items():
        (tmp_path / "Modelfile").write_text(f"FROM {text}")
        assert fetched(tmp_path / "Modelfile") == tmp_path / expected
    (tmp_path / "Modelfile").write_text("FROM a\nFROM eyes.gguf\nFROM mmproj-A.gguf")
    with pytest.raises(ModelError, match="may name one vision projector"):
        store.resolve(tmp_path / "Modelfile")


@pytest.fixture
def publish(hub, tmp_path_factory):
    def offer(files):
        write(folder := tmp_path_factory.mktemp("published"), files)
        hub.files, hub.sent = {name: (folder / name).read_bytes() for name in files}, []

    offer(named("A-Q4_K_M", "Q8_0/A-Q8_0", "mmproj-BF16", "mmproj-F16"))
    return offer


def forbid_requests(hub):
    hub.RequestHandlerClass = lambda *request: hub.sent.append("a request")


def test_a_hub_model_s_projector_is_downloaded_only_when_it_is_needed(hub, publish, tmp_path):
    local, handler, expected = store.resolve("owner/tiny:Q8_0"), hub.RequestHandlerClass, hub.files["mmproj-F16.gguf"]
    forbid_requests(hub)
    found = store.find_mmproj(store.resolve("owner/tiny:Q8_0"))
    assert (found.name, found.path, hub.sent) == ("owner/tiny:mmproj-F16.gguf", None, [("Q8_0/A-Q8_0.gguf", 0)])

    hub.RequestHandlerClass, hub.branches["old"], hub.main = handler, (hub.main, hub.files), "b" * 40
    publish(named("Q8_0/A-Q8_0") | {"mmproj-F16.gguf": projector("retrained")})
    assert (path := found.fetch(no_progress)).read_bytes() == expected
    forbid_requests(hub)
    assert (fetched("owner/tiny:Q8_0"), hub.sent) == (path, [("mmproj-F16.gguf", 0)])
    assert ([one.size for one in store.local_models()], hub_models.unused_bytes()) == ([local.size + len(expected)], 0)
    assert_frees_what_it_reports("owner/tiny:Q8_0", tmp_path)
    assert used(tmp_path) == 0


def test_a_pull_gets_the_projector_and_again_only_if_it_changed(hub, publish, tmp_path):
    store.pull("owner/tiny")
    loaded, hub.main, hub.sent = store.find_mmproj(store.resolve("owner/tiny")), "b" * 40, []
    assert (store.find_mmproj(store.pull("owner/tiny")).path.exists(), hub.sent) == (True, [])
    with pytest.raises(ModelError, match="was updated or removed after it was loaded"):
        loaded.fetch(no_progress)
    hub.main = "c" * 40
    publish(named("A-Q4_K_M") | {"mmproj-F16.gguf": projector("retrained")})
    assert store.find_mmproj(store.pull("owner/tiny")).path.read_bytes() == hub.files["mmproj-F16.gguf"]
    assert (hub.sent, len(list(tmp_path.rglob("blobs/*")))) == ([("mmproj-F16.gguf", 0)], 2)


def test_offline_any_cached_copy_serves(publish, monkeypatch):
    store.resolve("owner/tiny")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match="projector of owner/tiny has not been downloaded"):
            fetched("owner/tiny")
    theirs = shared_copy("mmproj-BF16.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched("owner/tiny") == theirs


def test_links_lead_to_a_snapshot_in_hugging_face_s_cache(publish, tmp_path):
    path, theirs = shared_copy("Q8_0/A-Q8_0.gguf"), shared_copy("mmproj-F16.gguf")
    (tmp_path / "link.gguf").symlink_to(path)
    assert [fetched(one) for one in (path, path.resolve(), tmp_path / "link.gguf")] == [theirs] * 3


@pytest.mark.parametrize(
    "files",
    [
        named("A-Q8_0", "mmproj-A-f32", "B-Q8_0", "mmproj-B-f16"),
        named("4b/model-Q8_0", "4b/mmproj-f32", "9b/model-Q8_0", "9b/mmproj-f16", "mmproj-f16"),
        named("A-Q3_K-3.4bpw", "mmproj-F16", "A-Q4_K-4.2bpw"),
        named("finetune-Q8_0", "mmproj/base-F16"),
    ],
)
def test_a_repository_s_projector_is_chosen_by_its_name(hub, publish, files):
    publish(files)
    store.pull(f"owner/tiny:{next(iter(files))}")
    assert [name for name, _ in hub.sent] == list(files)[:2]


def test_in_doubt_nothing_is_downloaded_and_the_names_in_the_error_work(hub, publish, caplog, tmp_path):
    publish(named("A-Q8_0", "mmproj-B-F16", "mmproj-C-F16"))
    store.pull("owner/tiny")
    assert ("not clear which vision projector" in caplog.text, len(hub.sent)) == (True, 1)
    with pytest.raises(ModelError, match="mmproj=") as error:
        fetched("owner/tiny")
    names = str(error.value).partition("such as ")[2].split(" or ")
    paths = [store.named_mmproj(name).fetch(no_progress) for name in names]
    assert [path.name for path in paths] == ["mmproj-B-F16.gguf", "mmproj-C-F16.gguf"]
    (tmp_path / "Modelfile").write_text(f"FROM owner/tiny\nFROM {names[1]}")
    assert fetched(tmp_path / "Modelfile") == paths[1]


def test_a_download_whose_header_does_not_fit_is_refused(publish):
    publish({"A-Q8_0.gguf": None, "mmproj-F16.gguf": projector(projection_dim=96)})
    with pytest.raises(ModelError, match="embeddings of 96 values, and the model takes 64"):
        fetched("owner/tiny")


def test_a_named_projector_must_be_a_file(tmp_path):
    for name, problem in ((tmp_path, "does not name"), ("owner/tiny:F16", "does not name"), ("x.gguf", "no such file")):
        with pytest.raises(ModelError, match=problem):
            store.named_mmproj(name)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    CASES["idefics3"].save(folder := tmp_path_factory.mktemp("checkpoint") / "tiny")
    return folder


def test_a_hub_checkpoint_s_tower_is_converted_when_it_is_needed(hub, checkpoint, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    local, hub.sent = store.resolve("owner/tiny:F32"), []
    forbid_requests(hub)
    assert store.find_mmproj(local).path is None
    assert ProjectorFile(path := fetched(local)).metadata["clip.projector_type"] == "idefics3"
    assert (store.resolve("owner/tiny:F32").size, hub.sent) == (local.size + path.stat().st_size, [])
    assert_frees_what_it_reports("owner/tiny:F32", tmp_path)
    assert used(tmp_path) == 0


def test_a_folder_s_tower_is_converted_only_from_the_weights_that_were_loaded(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULLM_CACHE", str(tmp_path / "cache"))
    earlier = store.resolve(name := f"{shutil.copytree(checkpoint, tmp_path / 'tiny')}:F32")
    (tmp_path / "tiny/README.md").write_text("retrained")
    with pytest.raises(ModelError, match="has changed since its model was loaded"):
        fetched(earlier)
    assert ProjectorFile(path := fetched(name)).metadata["clip.projector_type"] == "idefics3"
    (listed,) = store.local_models()
    assert fetched(listed.name) == path
    assert (store.remove(listed.name) > listed.size, path.parent.exists()) == (True, False)
