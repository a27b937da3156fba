"""Damaged models, shards and adapters, through loading and a few steps, so that kernels see whatever is accepted."""

import dataclasses
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

import numpy as np

from bench.vocabularies import SCHEMES, vocabulary
from gpullm import LLM, SamplingParams, Tokenizer
from gpullm.files import Metadata
from tests.engine.small import IDS, lora_tensors, write_control_vector, write_lora
from tests.fuzz import damage
from tests.fuzz.drafts import Draft, Tensor
from tests.models import tiny

OPTIONS = {"threads": 1, "kv_cache_type": "f32"}

_TEXT = "A ab  ba\né 東🦙</s>"
_SAMPLES = {"integer": np.uint32(2), "real": np.float32(1), "flag": np.True_, "text": "", "ids": np.int32([1, 2])}
# No reader is asked for these unless they are there.
_OPTIONAL_KEYS = {
    **{f"tokenizer.ggml.{role}_token_id": np.uint32(2) for role in ("eot", "cls", "seperator", "fim_pre")},
    **{f"general.sampling.{name}": np.float32(1) for name in ("top_k", "top_p", "temp", "penalty_repeat", "mirostat")},
    "tokenizer.chat_template": "{{ messages }}",
    "tokenizer.ggml.suppress_tokens": np.int32([1, 2]),
}
_ADAPTER_KEYS = {"adapter.type": "lora", "adapter.lora.alpha": np.float32(1)}


def case(random, folder, *, may_compile=True):
    """Run one fuzz case.

    Unless it `may_compile`, sizes and formats that would need kernels of their own go to the reference.
    """
    name, kind = random.choice(list(tiny.ROWS)), random.choice(["model"] * 8 + ["shards", "adapter"])
    dtype, scheme = random.choice(["F32", "F32", "Q8_0"]), random.choice(SCHEMES)
    if kind == "adapter":
        draft, known = _adapter(folder, name, is_lora=random.random() < 0.7), _ADAPTER_KEYS
    else:
        draft = _model(folder, name, dtype)
        draft = Draft(draft.keys | _vocabulary(scheme), draft.tensors)
        known = random.choice([_model_keys(folder, name), _model_keys(folder, name), _tokenizer_keys(scheme)])
    drafts = _shards(draft) if kind == "shards" else [draft.copy()]
    victim, resize = random.choice(drafts), partial(_resize, shape=tiny.ROWS[name].shape)
    weights = {
        **{damage.change_key: 8, partial(damage.change_key, samples=known): 12, damage.overwrite: 4, resize: 3},
        **dict.fromkeys([damage.drop_key, damage.rename, damage.reshape, damage.retype], 2),
        **dict.fromkeys([damage.change_structural_key, damage.realign, damage.accompany, damage.move], 1),
    }
    chosen = random.choices(list(weights), list(weights.values()), k=random.choice([0, 1, 1, 1, 1, 1, 2, 2, 3]))
    notes = [change(random, victim) for change in chosen if victim.keys]
    paths = [folder / f"damaged-{at + 1:05}-of-{len(drafts):05}.gguf" for at in range(len(drafts))]
    for one, path in zip(drafts, paths, strict=True):
        notes += damage.written(random, one, path, is_torn=one is victim and not chosen)

    # The reference notices an index that is out of bounds even where a kernel would survive it.
    would_compile = dtype != "F32" or kind == "adapter" or bool({resize, damage.retype} & set(chosen))
    device = "reference" if random.random() < 0.15 or (would_compile and not may_compile) else "cpu"
    options = {"device": device, "mmap": random.random() < 0.8, **OPTIONS}
    params = SamplingParams(max_tokens=3, seed=0, **random.choice([{}, {}, {"temperature": 0}, {"regex": "[ab ]+"}]))
    model, adapter = (original(folder, name), paths[0]) if kind == "adapter" else (random.choice(paths), None)
    description = f"{kind} of {name}, {dtype}, {scheme} vocabulary, on {device}: {'; '.join(notes)}"
    return description, partial(_use, model, adapter, options, params)


def _use(model, adapter, options, params):
    with LLM(model, **options) as llm:
        adapters, size = [llm.load_adapter(adapter)] if adapter else [], len(llm.tokenizer)
        tokens = [token % size for token in IDS[: tiny.WINDOW + 3]]
        if llm.tokenizer.has_text:
            tokens += llm.tokenizer.encode(_TEXT)[-4:]
            llm.tokenizer.decode(range(size), special=True)
        if "generate" in llm.abilities:
            try:
                made = llm.generate(tokens, dataclasses.replace(params, adapters=adapters)).tokens
            except ValueError as error:  # which is ours too, if it blames the request
                assert "no text that this model's tokens can spell" in str(error)
                return
            assert all(0 <= token < size for token in made)
        elif "rerank" in llm.abilities:
            llm.rerank("a", [_TEXT], adapters=adapters)
        else:
            llm.embed([tokens], adapters=adapters)


def _resize(random, draft, shape):
    """Change one size in the keys and in all the tensors, so that they still agree."""
    field = random.choice([name for name, size in vars(shape).items() if type(size) is int and size])
    size = random.choice([1, 2, 3, 5, 8] + [17, 33, 64, 100] * (getattr(shape, field) > 8))
    resized = dataclasses.replace(shape, **{field: size})
    before, after, sizes = shape.keys(), resized.keys(), resized.tensors()
    for key, new in after.items():
        if type(new) is int and new != before.get(key):
            draft.keys[f"{shape.architecture}.{key}"] = np.int32(new)
    if field == "vocabulary":
        rows = {key: row for key, row in draft.keys.items() if isinstance(row, tuple | np.ndarray)}
        draft.keys |= {key: row[:size] for key, row in rows.items() if len(row) == tiny.VOCABULARY}
    old = shape.tensors()
    draft.tensors = [tensor for tensor in draft.tensors if tensor.name in sizes or tensor.name not in old]
    for at, tensor in enumerate(draft.tensors):
        if tensor.shape == old.get(tensor.name) != sizes.get(tensor.name) and min(sizes[tensor.name]) > 0:
            filler = Tensor(tensor.name, 0, (), np.linspace(-0.1, 0.1, 101, dtype=np.float32).tobytes())
            draft.tensors[at] = filler.resized(sizes[tensor.name])
    return f"{field} = {size} throughout"


@cache
def original(folder, name, dtype="F32"):
    shape = tiny.ROWS[name].shape
    fits = {tensor for tensor, sizes in shape.tensors().items() if sizes[-1] % 32 == 0}
    return tiny.write(folder / f"{name}-{dtype}.gguf", name, dtype=lambda tensor: dtype if tensor in fits else "F32")


@cache
def _model(folder, name, dtype):
    return Draft.read(original(folder, name, dtype))


def _adapter(folder, name, *, is_lora):
    shape, path = tiny.ROWS[name].shape, folder / "adapter.gguf"
    if not is_lora:
        return Draft.read(write_control_vector(path, shape))
    matrices = ("token_embd.", "attn_q.", "attn_qkv.", "ffn_down", "ssm_out.", "time_mix_key.")
    tensors = {key: values for key, values in lora_tensors(shape).items() if any(one in key for one in matrices)}
    tensors = {key: values for key, values in tensors.items() if ".weight." in key}
    return Draft.read(write_lora(path, tensors, architecture=shape.architecture))


def _shards(draft):
    counts = {"split.count": np.uint16(3), "split.tensors.count": np.int32(len(draft.tensors))}
    return [
        Draft(({} if at else draft.keys) | counts | {"split.no": np.uint16(at)}, draft.tensors[at::3])
        for at in range(3)
    ]


@cache
def _vocabulary(scheme):
    """Return keys that take the place of a tiny model's own."""
    keys = vocabulary(scheme, [(" ", "a"), ("a", "b"), (" a", "b")])
    spare = tiny.VOCABULARY - len(keys["tokens"])
    keys["tokens"] += [f"[{index}]" for index in range(spare)]
    keys |= {key: np.pad(keys[key], (0, spare), "edge") for key in ("scores", "token_type")}
    if scheme == "t5":  # the one rule turns A into a
        trie, at = np.zeros(512, "<u4"), 256 ^ ord("A")
        trie[[0, 1, at]] = 256 << 10, 1 << 31, (at ^ 1) << 10 | 1 << 8 | ord("A")
        keys["precompiled_charsmap"] = np.frombuffer(np.uint32(trie.nbytes).tobytes() + trie.tobytes() + b"a\0", "u1")
    stored = {int: np.uint32, bool: np.bool_, list: tuple}
    return {f"tokenizer.ggml.{key}": stored.get(type(one), lambda same: same)(one) for key, one in keys.items()}


@cache
def _model_keys(folder, name):
    asked = _asked_for(lambda: LLM(original(folder, name), device="reference").close())
    stem, flags = tiny.ROWS[name].shape.architecture, np.arange(tiny.ROWS[name].shape.layers) % 2 == 0
    return {key: sample for key, sample in asked.items() if not key.startswith("tokenizer.")} | {
        f"{stem}.logit_scale": np.float32(1),
        f"{stem}.attention.sliding_window_pattern": flags,
    }


@cache
def _tokenizer_keys(scheme):
    keys = {key: one.item() if isinstance(one, np.generic) else one for key, one in _vocabulary(scheme).items()}
    return _asked_for(lambda: Tokenizer(Metadata(keys))) | _OPTIONAL_KEYS


def _asked_for(load):
    """Return the keys that loading reads, whether or not the file has them, each with a value of the type that it
    wants.
    """
    with ExitStack() as patches:
        spies = {
            reader: patches.enter_context(
                patch.object(Metadata, reader, autospec=True, side_effect=getattr(Metadata, reader))
            )
            for reader in _SAMPLES
        }
        load()
    return {call.args[1]: _SAMPLES[reader] for reader, spy in spies.items() for call in spy.call_args_list}
