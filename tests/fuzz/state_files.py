"""Damaged state files. Most get a checksum that fits again, so that they are restored and the model runs on."""

import functools
import zlib
from dataclasses import replace

import numpy as np

from gpullm import LLM, ModelError, UnsupportedError
from gpullm.kv_cache import VECTOR
from tests.engine.small import IDS, assert_nothing_is_held, greedy
from tests.fuzz import damage
from tests.fuzz.drafts import Draft
from tests.fuzz.gguf_files import OPTIONS, original
from tests.models import tiny

# Between them they have learned positions, windows, shared layers, recurrent states and an encoder's output.
MODELS = "llama", "gpt2", "gemma2", "gemma4", "mistral3", "gpt-oss", "qwen35", "mamba", "rwkv6", "t5"
_CONTEXT = 48


def case(random, folder, *, may_compile=True):
    """Run one fuzz case. Unless it `may_compile`, other KV cache types go to the reference."""
    name, length = random.choice(MODELS), random.choice([0, 1, 5, tiny.WINDOW + 5, tiny.WINDOW + 5, _CONTEXT - 4])
    weights = {damage.overwrite: 5, _renumber: 8, _lengthen: 5, _recount: 4, _recode: 1, damage.change_key: 2}
    weights |= dict.fromkeys([damage.drop_key, damage.rename, damage.reshape, damage.retype, damage.move], 0.5)
    weights |= dict.fromkeys([damage.change_structural_key, damage.realign], 0.5)
    chosen = random.choices(list(weights), list(weights.values()), k=random.choice([0, 1, 1, 1, 1, 2, 3]))
    would_compile = bool({_recode, damage.retype} & set(chosen))
    device = "reference" if random.random() < 0.15 or (would_compile and not may_compile) else "cpu"
    llm, (whole, expected) = loaded(folder, name, device), _saved(folder, name, device, length)
    draft, path = whole.copy(), folder / "damaged.state"
    notes = [change(random, draft) for change in sorted(chosen, key=lambda change: change not in _OF_SOUND_FILES)]
    if chosen:
        _seal(draft)
    notes += damage.written(random, draft, path, is_torn=not chosen)
    steps = random.choices(list(_STEPS), k=2)

    def run():
        try:
            with _restored(llm, path) as sequence:
                if not chosen:  # and yet it was accepted, so the damage must have hit nothing that counts
                    assert np.array_equal(sequence.append([5]), expected)
                for step in steps:
                    _STEPS[step](sequence, folder)
        finally:
            assert_nothing_is_held(llm)

    return f"{length} tokens of {name} on {device}: {'; '.join(notes)}; then {' and '.join(steps)}", run


def _restored(llm, path):
    try:
        return llm.sequence(state=path)
    except (ModelError, UnsupportedError) as error:
        assert str(path) in str(error)
        raise


def _go_on(sequence, _):
    if sequence.tokens and sequence.tokens[-1] != VECTOR:  # or else a prompt is required
        sequence.generate([], greedy(2, repeat_penalty=1.1))


_STEPS = {
    "append": lambda sequence, _: sequence.append([5]),
    "append many": lambda sequence, _: sequence.append(IDS[:10]),
    "generate": lambda sequence, _: sequence.generate([5], greedy(2)),
    "continue": _go_on,
    "go back": lambda sequence, _: (sequence.remove(max([0, *sequence.positions])), sequence.append([5])),
    "remove": lambda sequence, _: (sequence.remove(1, 3), sequence.append([5])),
    "shift": lambda sequence, _: (sequence.shift(0, None, -sum(sequence.positions[:1])), sequence.append([5])),
    "save": lambda sequence, folder: sequence.save(folder / "again.state"),
}


def _renumber(random, draft):
    """Change tokens or positions. From some place on, positions move together, so that they stay in order."""
    if len(draft.tensors) == 1:
        return "nothing"
    tensor = draft.tensors[which := random.randrange(2)]
    values = np.frombuffer(tensor.data, np.int32).astype(np.int64)
    at = random.choice([0, len(values) - 1, random.randrange(len(values))])
    near = random.choice([1, -1, tiny.VOCABULARY, _CONTEXT, tiny.CONTEXT, 2**31 - 2 - _CONTEXT])
    new = random.choice([near - 1, near, damage.number(random, near) % 2**32])
    if random.random() < 0.3:
        values[at:] = new
    elif which:
        values[at:] += new - values[random.choice([at, -1])]
    else:
        values[at] = new
    draft.tensors[which] = replace(tensor, data=values.astype(np.int32).tobytes())
    return f"{tensor.name} = {values.tolist()}"


def _lengthen(random, draft):
    """Resize all tensors that have a row for each token."""
    old, new = draft.tensors[0].shape[0], random.choice([1, 2, tiny.WINDOW, 20, _CONTEXT - 1, _CONTEXT, _CONTEXT + 1])
    for at, tensor in enumerate(draft.tensors[:-1]):
        if tensor.name == "positions":
            draft.tensors[at] = replace(tensor, shape=(new,), data=np.arange(new, dtype=np.int32).tobytes())
        elif tensor.shape[0] == old:
            draft.tensors[at] = tensor.resized((new, *tensor.shape[1:]))
    return f"{new} tokens"


def _recount(random, draft):
    """Change the encoder's token count, or resize the tensors that do not have a row for every token."""
    new, length = random.randrange(1, tiny.WINDOW + 6), draft.tensors[0].shape[0]
    if random.random() < 0.5:
        draft.keys["gpullm.state.source"] = np.uint32(new)
        return f"{new} source tokens"
    for at, tensor in enumerate(draft.tensors[2:-1], start=2):
        if len(tensor.shape) < 3 or tensor.shape[0] != length:
            draft.tensors[at] = tensor.resized((new, *tensor.shape[1:]))
    return f"{new} recent rows"


def _recode(random, draft):
    dtype = random.choice(["F16", "BF16", "Q8_0", "Q4_0"])
    draft.tensors[2:-1] = [tensor.resized(tensor.shape, dtype) for tensor in draft.tensors[2:-1]]
    return f"a cache of {dtype}"


_OF_SOUND_FILES = _renumber, _lengthen, _recount, _recode  # which must come before any other damage


def _seal(draft):
    """Give it a right checksum, so that the checks behind that are reached. Version 1's leaves the header out."""
    if np.array_equal(draft.keys.get("gpullm.state.version"), 2):
        draft.keys["gpullm.state.version"] = np.uint32(1)
    checksum = functools.reduce(lambda crc, tensor: zlib.crc32(tensor.data, crc), draft.tensors[:-1], 0)
    draft.tensors[-1:] = [replace(last, data=checksum.to_bytes(4, "little")) for last in draft.tensors[-1:]]


@functools.cache
def loaded(folder, name, device):
    return LLM(original(folder, name), device=device, context_length=_CONTEXT, **OPTIONS)


@functools.cache
def _saved(folder, name, device, length):
    """Return a saved sequence as a draft, and the logits of its next token."""
    with loaded(folder, name, device).sequence() as sequence:
        if length:
            sequence.append(IDS[:length])
        sequence.save(path := folder / "whole.state")
        return Draft.read(path), sequence.append([5])
