"""A seeded tiny model for each architecture, and for each variant of one that real files have.

`path(name)` gives a row's file.
"""

import atexit
import math
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from bench.shapes import Qwen35, Shape
from bench.synthetic import UNQUANTIZED, VALUE_RANGES, finish, random_matrix, random_table, start_writer
from gpullm.files import GgufFile
from gpullm.quant import TYPE_CODES, decode
from tests.collecting import collected
from tests.models import rows
from tests.models.rows import CONTEXT, HIDDEN_SIZE, VOCABULARY, WINDOW, Row, sized  # noqa: F401
from tests.models.rows.qwen import hybrid

_VALUE_RANGES = VALUE_RANGES | {
    r"time_mix_decay\.": (-4, 0),  # so that some states last for many tokens
    r"token_types|time_mix_first": (-0.3, 0.3),
    r"gate_inp_shexp": (-0.1, 0.1),
    r"_lerp_": (0, 1),
    r"attn_sinks|attn_rel_b": (-3, 3),
    r"rope_f": (1, 8),
    r"attn_(q|rel)_clip": (0.5, 1.5),
}
_UNQUANTIZED = rf"{UNQUANTIZED}|time_mix_(decay_)?w[12]"


ROWS = collected(rows, "ROWS")
DEEP_ROWS = collected(rows, "DEEP_ROWS")
# Mixes of cache groups that llama.cpp does not run. Qwen 3.5's even layers are recurrent here.
MIXED_ROWS = {
    "two-windows": Row(sized(Shape, 3), {"attention.sliding_window": [WINDOW, 0, 3]}),
    "chunks": Row(ROWS["llama4"].shape, {"attention.sliding_window": WINDOW, "attention.temperature_length": 5}),
    "every-cache": Row(hybrid(Qwen35, 6, period=2), {"attention.sliding_window": [0, 3, 0, 0, 0, WINDOW]}),
}
EVERY_ROW = ROWS | DEEP_ROWS


def write_model(path, shape, dtype, *, seed=0, metadata=None, tensors=None):
    """Write a small model of any shape with seeded weights, which llama.cpp also loads, and return its path.

    `dtype` is the matrices' format, or a function from a tensor's name to its format. `metadata` and `tensors`
    (float32) add or replace entries, and a value of None leaves one out.
    """
    random = np.random.default_rng(seed)
    file = start_writer(path, {**shape.metadata(), **(metadata or {})})
    for name, dimensions in shape.tensors().items():
        if name in (tensors or {}):
            continue
        if (table := random_table(random, name, dimensions, _VALUE_RANGES)) is not None:
            file.add_tensor(name, table * np.float32(shape.gain(name)))
        else:
            chosen = "F32" if re.search(_UNQUANTIZED, name) else dtype if isinstance(dtype, str) else dtype(name)
            *others, columns = dimensions
            matrix = random_matrix(random, chosen, math.prod(others), columns, shape.gain(name) * columns**-0.5)
            # Given uint8, the writer would look up the type's sizes, and it does not know every type.
            file.add_tensor(name, matrix.view(np.int8), dimensions, TYPE_CODES[chosen])
    for name, array in (tensors or {}).items():
        if array is not None:
            file.add_tensor(name, array)
    finish(file)
    return path


def write(destination, name, *, shape=None, dtype="F32", keys=None, tensors=None):
    """Write a row's file with changes. `keys` are as in a row, and `tensors` as for `write_model`."""
    row, random, extras = (EVERY_ROW | MIXED_ROWS)[name], np.random.default_rng(1), {}
    for extra, sizes in row.extras.items():
        table = random_table(random, extra, sizes, _VALUE_RANGES)
        extras[extra] = random.normal(0, sizes[-1] ** -0.5, sizes).astype(np.float32) if table is None else table
    row = row._replace(shape=shape or row.shape)
    metadata = row.metadata(row.keys | (keys or {}))
    return write_model(destination, row.shape, dtype, metadata=metadata, tensors=extras | (tensors or {}))


@cache
def path(name):
    """Return the path of a row's file, which is written once per process."""
    return write(Path(_folder(), f"{name}.gguf"), name)


def weights(name):
    """Return copies of a row's tensors, to be changed and written again."""
    file = GgufFile(path(name))
    return {key: decode(file.data(key), "F32").reshape(entry.shape).copy() for key, entry in file.tensors.items()}


@cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="tiny-models-"))
    return folder
