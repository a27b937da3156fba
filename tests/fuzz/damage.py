"""Ways to damage any GGUF file. Each changes a `Draft`, and says what it did."""

import math
import re
import reprlib
from dataclasses import replace

import numpy as np

from gpullm import quant
from tests.fuzz.drafts import NUMBERS

EDGES = [0, 1, 2, 3, 4, 7, -1, -2, *(2**bits + step for bits in (5, 8, 12, 16, 31, 32, 63) for step in (-1, 0, 1))]
REALS = [0.0, -0.0, 0.5, 1.0, -1.0, 1e-45, 1e-30, 1e-320, 65520.0, 1e30, -1e30, 3e38, 1e308]
REALS += math.inf, -math.inf, math.nan
TEXTS = [
    *("", " ", "\0", "\udcff", "a\udc80", "▁", "Ġ", "🦙", "a b", "a  b", "a b c", "\\", "\\x", "{", "a" * 70_000),
    *("<0x00>", "<0xZZ>", "<s>", "</s>", "<|end|>", "<|return|>", "<|call|>", "<|im_end|>", "<mask>"),
    "{query}{document}",
    *("none", "linear", "yarn", "longrope", "first", "always", "gelu", "relu", "silu", "lora", "adapter", "state"),
    *("llama", "gpt2", "bert", "t5", "rwkv", "gemma4", "whitespace", "qwen2", "llama-bpe", "controlvector", "top_k;x"),
]
_STRUCTURAL_KEYS = {"general.alignment": np.uint32(32), "general.type": "model"}
_STRUCTURAL_KEYS |= {f"split.{name}": np.uint16(1) for name in ("no", "count", "tensors.count")}


def number(random, near=1):
    if random.random() < 0.5:
        return random.choice([near - 1, near + 1, near * 2, near // 2, -near, random.randrange(40)])
    return random.choice(EDGES)


def value(random, old):
    """Return a damaged value, mostly of the old one's type, since another type is refused at once."""
    if random.random() < 0.2:
        scalar = random.choice([*NUMBERS, *[np.dtype(np.float64)] * 3]).type(1)
        row = np.full(random.choice([0, 1, 2, 2, 3, 4, 6, 270]), old if isinstance(old, np.generic) else scalar)
        old = random.choice([*[scalar] * 6, "", "", row, row, ("a", "b"), (row, row[:1]), ((row,), ("a",))])
        if random.random() < 0.3:
            return old
    if isinstance(old, str):
        return random.choice([random.choice(TEXTS), random.choice(TEXTS), old[:-1], old + random.choice(TEXTS)])
    if isinstance(old, np.generic):
        return _scalar(random, old)
    items, at = list(old), random.randrange(len(old) + 1)
    if not items or random.random() < 0.25:
        items = random.choice([items[:at], items[at:], items + items[:1], items[:1] * len(items), items[::-1]])
    else:
        for at in random.choices(range(len(items)), k=random.choice([1, 1, 3, len(items)])):
            at %= random.choice([4, len(items)])  # the first tokens are the special ones
            new = _scalar(random, items[at]) if isinstance(old, np.ndarray) else random.choice([*TEXTS, *items[-9:]])
            items[at] = new if type(new) is type(items[at]) else items[at]
    return np.array(items, old.dtype) if isinstance(old, np.ndarray) else tuple(items)


def _scalar(random, old):
    with np.errstate(all="ignore"):
        if old.dtype.kind == "f":
            return old.dtype.type(random.choice(REALS))
        return ~old if old.dtype.kind == "b" else np.uint64(number(random, int(old)) % 2**64).astype(old.dtype)


def change_key(random, draft, samples=None):
    """Change one of the file's keys, or one of `samples`, which has a usual value for each."""
    key = random.choice(list(samples or draft.keys))
    draft.keys[key] = value(random, draft.keys[key] if key in draft.keys else samples[key])
    return f"{key} = {reprlib.repr(draft.keys[key])}"


def change_structural_key(random, draft):
    return change_key(random, draft, _STRUCTURAL_KEYS)


def drop_key(random, draft):
    del draft.keys[key := random.choice(list(draft.keys))]
    return f"no {key}"


def realign(random, draft):
    draft.alignment = random.choice([1, 2, 4, 8, 24, 64, 4096])
    draft.keys["general.alignment"] = np.uint32(draft.alignment)
    return f"aligned to {draft.alignment}"


def _of_a_tensor(change):
    """Apply `change` to a random tensor. It returns the replacements. A tensor that is already wrecked is dropped."""

    def damage(random, draft):
        if not draft.tensors:
            return "nothing"
        old = draft.tensors[at := random.randrange(len(draft.tensors))]
        has_shape = old.shape and all(0 < size < 4096 for size in old.shape)
        is_sound = has_shape and old.data and old.code in quant.TYPE_CODES.values()
        draft.tensors[at : at + 1] = new = change(random, old) if is_sound else []
        return f"{change.__name__} {old.name}: {[(one.name[:60], one.code, one.shape, one.shift) for one in new]}"

    return damage


@_of_a_tensor
def rename(random, tensor):
    stem = tensor.name.removesuffix(".weight")
    names = [re.sub(r"\d+", str(number(random)), tensor.name), stem, f"{stem}.bias", random.choice(TEXTS)]
    renamed = replace(tensor, name=random.choice(names))
    return random.choice([[], [], [renamed], [tensor, renamed]])


@_of_a_tensor
def accompany(random, tensor):
    suffix, shape = random.choice([("bias", tensor.shape[:-1]), ("scale", tensor.shape[:-2]), ("input_scale", ())])
    return [tensor, replace(tensor.resized(shape or (1,), "F32"), name=tensor.name.replace("weight", suffix))]


@_of_a_tensor
def reshape(random, tensor):
    shape, at = list(tensor.shape), random.randrange(len(tensor.shape))
    changed = [*shape[:at], number(random, shape[at]), *shape[at + 1 :]]
    shape = random.choice(
        [changed, changed, shape[::-1], [*shape[:at], 1, *shape[at:]], [*shape, 1], shape[1:], [2, *shape]]
    )
    can_fill = shape and min(shape) > 0 and math.prod(shape) < 1 << 20
    return [tensor.resized(shape) if can_fill else replace(tensor, shape=tuple(shape))]


@_of_a_tensor
def retype(random, tensor):
    """Change a tensor's type but keep its bytes, so that its scales are arbitrary."""
    if random.random() < 0.2:
        return [replace(tensor, code=number(random, tensor.code) % 2**32)]
    return [tensor.resized(tensor.shape, random.choice(list(quant.TYPE_CODES)))]


@_of_a_tensor
def move(random, tensor):
    return [replace(tensor, shift=number(random) * random.choice([1, 32]))]


@_of_a_tensor
def overwrite(random, tensor):
    """Overwrite all of a tensor, or a few of its values."""
    with np.errstate(all="ignore"):
        real = np.array(random.choice(REALS), np.float32 if tensor.dtype == "F32" else np.float16).tobytes()
    whole = (number(random) % 2**32).to_bytes(4, "little")
    pattern = random.choice([whole if tensor.dtype == "I32" else real] * 3 + [random.randbytes(64)])
    start = random.randrange(size := len(tensor.data)) // 4 * 4
    start, stop = random.choice([(0, size), (start, min(size, start + 4)), (start, min(size, start + 256))])
    new = (pattern * (size // 2 + 1))[: stop - start]
    return [replace(tensor, data=tensor.data[:start] + new + tensor.data[stop:])]


def written(random, draft, path, *, is_torn):
    """Write a draft. A file that `is_torn` has a wrong field in its header, or a few wrong bytes, or ends early."""
    fields, how = draft.fields(), random.choice(["field", "field", "bytes", "cut"]) if is_torn else None
    if how == "field":
        field = fields[at := random.randrange(len(fields))]
        size = min(len(field), 8)
        wrong = number(random, int.from_bytes(field[:size], "little")) % 256**size
        fields[at] = random.choice([wrong.to_bytes(size, "little") + field[size:]] * 4 + [b"", field * 2])
    data = bytearray(draft.joined(fields))
    reach = random.choice([min(len(data), sum(map(len, fields))), len(data)])
    if how == "bytes":
        for at in random.choices(range(reach), k=random.choice([1, 1, 4])):
            data[at] = random.choice([0, 1, 127, 255, data[at] ^ 1 << random.randrange(8)])
    path.unlink(missing_ok=True)  # an earlier case may still have it mapped
    path.write_bytes(data[: random.randrange(reach)] if how == "cut" else data)
    return [f"torn: {how}"] if how else []
