"""Small example graphs of the public ops, for inspecting and compiling rather than running."""

import inspect

import numpy as np

from gpullm import ops, quant
from gpullm.graph import Tensor


def zeros(*shape: int, dtype: str = "F32") -> Tensor:
    """Return a constant of any type whose bytes are all zero."""
    return ops.constant(np.zeros((*shape[:-1], quant.storage_bytes(dtype, shape[-1:])), np.uint8), dtype)


def examples() -> dict[str, Tensor]:
    """Return one use of each public op, by name."""
    x, cube, ids, pairs = zeros(8, 32), zeros(8, 2, 32), zeros(8, dtype="I32"), zeros(8, 2, dtype="I32")
    special: dict[str, tuple[object, ...]] = {
        "acc": (x, x, ...),
        "arange": (4,),
        "concat": ([x, x],),
        "cont": (x[:, ::2],),
        "conv_transpose_1d": (cube, x),
        "count_equal": (ids, ids),
        "cpy": (x, "F16"),
        "flash_attn_ext": (cube, cube, cube),
        "get_rows": (x, ids),
        "group_norm": (cube, 2),
        "im2col": (cube, 3),
        "mul_mat_id": (cube, x, pairs),
        "pad": (x, 1),
        "permute": (x, 1, 0),
        "pool_2d": (x, "max", 2),
        "repeat": (x, (8, 64)),
        "reshape": (x, -1),
        "rope": (cube, ids),
        "scale": (x, 2),
        "set_rows": (x, x, ops.constant(np.arange(8))),
        "solve_tri": (zeros(8, 8), x),
        "top_k": (x, 2),
        "view": (x, 1),
    }
    heads, halves, gates = zeros(1, 2, 128), zeros(1, 2, 64), zeros(1, 2)
    found = {
        "gated_delta_net": ops.gated_delta_net(heads, heads, heads, gates, gates)[0],
        "opt_step_adamw": ops.opt_step_adamw(x, x, x, x, step=1)[0],
        "rwkv_wkv6": ops.rwkv_wkv6(halves, halves, halves, halves[0], halves)[0],
        "ssm_conv": ops.ssm_conv(x, zeros(4, 32))[0],
        "ssm_scan": ops.ssm_scan(x, x, zeros(16, 32), zeros(8, 16), zeros(8, 16))[0],
    }
    for name in set(ops.__all__) - {"Tensor", "compute", "compute_all", "constant", *found}:
        parameters = inspect.signature(op := getattr(ops, name)).parameters.values()
        found[name] = op(*special.get(name, [x for parameter in parameters if parameter.default is parameter.empty]))
    return dict(sorted(found.items()))
