"""The table of ops: for each, the names of its inputs and the traits that passes ask about.

Builders and shape rules are in `graph/ops/`, and `backends/reference.py` defines what each op computes. A trait only
permits an optimization or picks a shared launcher, so an op that declares none is handled in the safest way.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True, slots=True)
class OpDefinition:
    """The named inputs and the traits of one op."""

    name: str
    inputs: tuple[str, ...] = ()
    _: KW_ONLY
    optional_inputs: tuple[str, ...] = ()  # they come last: in this order, or as the node's `extras` option lists them
    is_variadic: bool = False  # the first input may be repeated

    # Families, whose members share launchers and fusion patterns.
    is_elementwise: bool = False  # one strided kernel runs these on each device
    is_norm: bool = False
    is_matmul: bool = False  # by one constant matrix, or by a stack of them
    is_expert_matmul: bool = False
    is_attention: bool = False
    is_recurrent: bool = False
    is_collective: bool = False  # every rank takes part in it

    # Memory.
    is_persistent: bool = False  # a leaf whose buffer outlasts Programs
    is_view: bool = False  # no kernel runs for it
    is_alias: bool = False  # it lives in its first input's memory
    in_place: str | None = None  # the input that it may overwrite: no kernel reads a value of that after writing there
    repacked: str | None = None  # the constant input that a back end may keep in a layout of its own

    # How the result depends on the inputs.
    is_per_token: bool = False  # each entry of the first axis depends only on the same entry of the inputs
    is_per_row: bool = False  # each row depends only on the same row of the first input, whichever head it is of
    is_linear: bool = False  # in its first input, so it may be applied to each rank's term of a sum
    copies: tuple[str, ...] = ()  # the inputs that all of its values come from, unchanged
    returns_columns: bool = False  # its values are indexes into a row of its first input

    fuses: tuple[str, str] | None = None  # a producer and its consumer, whose other operand becomes the last input

    @property
    def unfused(self) -> str:
        """The name of the producer that this op extends, or else its own."""
        return self.fuses[0] if self.fuses else self.name

    def name_inputs(self, count: int, extras: tuple[str, ...] | None) -> tuple[str, ...]:
        """Return the name of each input of a node that has `count` of them and this `extras` option."""
        if self.is_variadic:
            names = self.inputs + (extras or ())
            return names[:1] * (count - len(names)) + names
        return (self.inputs + (self.optional_inputs if extras is None else extras))[:count]


def _elementwise(names: str, *inputs: str) -> list[OpDefinition]:
    return [
        OpDefinition(name, inputs, is_elementwise=True, is_per_token=True, in_place=inputs[0]) for name in names.split()
    ]


def _recurrent(name: str, *inputs: str, **traits: Any) -> OpDefinition:
    return OpDefinition(name, (*inputs, "states", "runs", "saves"), is_recurrent=True, **traits)


_view = partial(OpDefinition, inputs=("x",), is_view=True, is_alias=True)
_norm = partial(OpDefinition, is_norm=True, is_per_token=True, is_per_row=True, in_place="x")
_matmul = partial(OpDefinition, is_matmul=True, is_per_token=True, repacked="matrix")
_expert_matmul = partial(_matmul, is_expert_matmul=True)
_attention = partial(
    OpDefinition, inputs=("q", "keys", "values", "table", "spans"), optional_inputs=("sinks", "bias"), is_attention=True
)
_rope_and_store = partial(OpDefinition, optional_inputs=("q_weight", "k_weight"))
_SAMPLING_INPUTS = "logits", "settings", "adjustments", "bitmasks"

_DEFINITIONS = (
    # Leaves.
    OpDefinition("input"),
    OpDefinition("constant", is_persistent=True),
    OpDefinition("state", is_persistent=True),
    # Views and copies.
    _view("reshape", is_per_token=True, is_linear=True, copies=("x",)),
    _view("view", is_per_token=True, copies=("x",)),
    OpDefinition("cpy", ("x",), is_elementwise=True, is_per_token=True, in_place="x", copies=("x",)),
    OpDefinition("paste", ("part",), is_variadic=True, copies=("part",)),
    OpDefinition("encode", ("x",), is_per_row=True),
    OpDefinition("decode", ("x",), is_per_row=True),
    OpDefinition("get_rows", ("matrix", "indexes"), repacked="matrix"),
    OpDefinition("gather", ("source", "indexes"), copies=("source",)),
    OpDefinition("set_rows", ("target", "rows", "indexes"), is_alias=True, copies=("target", "rows")),
    OpDefinition("hash_ngrams", ("ngrams", "multipliers", "ranges"), is_per_token=True),
    # Element-wise ops.
    *_elementwise("abs neg sgn step floor sqr sqrt exp log sin cos tanh scale clamp", "x"),
    *_elementwise("relu leaky_relu elu sigmoid silu gelu gelu_erf gelu_quick hardsigmoid hardswish softplus", "x"),
    *_elementwise("add sub mul div equal", "x", "y"),
    *_elementwise("reglu swiglu swiglu_oai geglu geglu_erf geglu_quick situ", "gate", "up"),
    *_elementwise("hide", "x", "flags"),
    # Ops along the last axis.
    _norm("norm", ("x",)),
    _norm("rms_norm", ("x",)),
    _norm("l2_norm", ("x",)),
    OpDefinition("soft_max", ("x",), optional_inputs=("mask",), is_per_token=True, in_place="x"),
    OpDefinition("hadamard", ("x", "signs"), is_per_token=True, is_per_row=True),
    OpDefinition("sum_rows", ("x",)),
    OpDefinition("max_rows", ("x",)),
    OpDefinition("sort", ("x",), is_per_token=True, returns_columns=True),
    OpDefinition("sample", _SAMPLING_INPUTS, optional_inputs=("peaks",), returns_columns=True),
    # Linear algebra.
    _matmul("mul_mat", ("matrix", "x")),
    _expert_matmul("mul_mat_id", ("matrix", "x", "ids")),  # lowering may put a `route` in place of the ids
    _matmul("mul_mat_heads", ("matrix", "x")),  # which back ends lower to `mul_mat_id`
    OpDefinition("select_experts", ("scores",), optional_inputs=("bias",), is_per_token=True, returns_columns=True),
    OpDefinition("mix_experts", ("results", "scores", "ids"), is_per_token=True, is_linear=True),
    OpDefinition("mix_streams", ("x", "gates"), is_per_token=True),
    OpDefinition("add_to_streams", ("x", "y", "gates"), is_per_token=True, in_place="x"),
    OpDefinition("batched_product", ("matrices", "x", "choices")),
    OpDefinition("solve_tri", ("triangles", "right")),
    # Attention and recurrence.
    OpDefinition("rope", ("x", "positions", "frequencies"), is_per_token=True, is_per_row=True),
    _attention("flash_attn_ext"),
    OpDefinition("relative_bias", ("x", "table", "sinks", "positions"), is_per_token=True),
    OpDefinition("depth_attention", ("x", "blocks", "query"), is_per_token=True),
    OpDefinition("score_blocks", ("q", "keys", "table", "spans")),
    OpDefinition("select_blocks", ("scores", "table", "spans")),
    _recurrent("ssm_conv", "x", "taps"),
    _recurrent("ssm_scan", "x", "steps", "a", "b", "c"),
    _recurrent("ssd_scan", "xbc", "steps", "a", "d"),
    # CUDA's may also do the RMS norm and the SwiGLU that follow.
    _recurrent("gated_delta_net", "q", "k", "v", "decay", "rate", optional_inputs=("norm_weight", "gate")),
    _recurrent("rwkv_wkv6", "r", "k", "v", "bonus", "decay"),
    OpDefinition("saved_states", ("result", "states", "slots")),
    # Transfers between devices and ranks.
    OpDefinition("send", ("x",)),
    OpDefinition("receive"),
    OpDefinition("all_reduce", ("x",), is_collective=True, in_place="x"),
    OpDefinition("host_call", ("x",), is_variadic=True),  # its `run` option is called between two segments
    OpDefinition("merge_experts", ("hits", "places", "misses"), in_place="hits"),  # from a GPU and from the CPU
    OpDefinition("elsewhere", ("sent",), is_variadic=True),  # stands for another device's work while memory is planned
    # Fused ops, which `runtime/fusion.py` makes for a back end that supports them.
    _norm("norm_mul", ("x", "weight"), fuses=("norm", "mul")),
    _norm("rms_norm_mul", ("x", "weight"), fuses=("rms_norm", "mul")),
    _matmul("mul_mat_add", ("matrix", "x", "addend"), fuses=("mul_mat", "add"), in_place="addend"),
    # This addend has a row of biases for each expert.
    _expert_matmul("mul_mat_id_add", ("matrix", "x", "ids", "addend"), fuses=("mul_mat_id", "add")),
    OpDefinition(
        "mix_experts_add", ("results", "scores", "ids", "addend"), fuses=("mix_experts", "add"), in_place="addend"
    ),
    OpDefinition(
        "products",  # up to three matmuls of one input
        ("matrix", "x"),
        optional_inputs=("addend_0", "addend_1", "addend_2", "ids", "norm_weight", "next_norm_weight"),
        is_variadic=True,
        repacked="matrix",
    ),
    OpDefinition("formula", ("operand",), is_variadic=True, in_place="operand"),  # a fused element-wise chain
    _rope_and_store("rope_and_store", ("q", "positions", "frequencies", "k", "v", "keys", "values", "slots")),
    # Lowered ops, which a back end's `lower` makes.
    _view("part"),  # one result of a multi-output op
    OpDefinition("quantize", ("x",), optional_inputs=("norm_weight",)),
    OpDefinition("stage_halves", ("x",)),
    OpDefinition("route", ("ids",)),
    OpDefinition("strip_peaks", _SAMPLING_INPUTS),
    OpDefinition("rope_table", ("positions", "frequencies")),
    OpDefinition("rotate", ("x", "table"), in_place="x"),
    _rope_and_store("rotate_and_store", ("q", "table", "k", "v", "keys", "values", "slots")),
    _attention(  # CUDA's may also do the work of `rotate_and_store`
        "attention_splits", optional_inputs=("sinks", "bias", "angles", "k", "v", "slots", "q_weight", "k_weight")
    ),
    OpDefinition("attention_merge", ("partials",)),
    _recurrent("delta_inputs", "x", "taps", "steps", "a", "rates"),  # a convolution, and all else before a delta rule
    OpDefinition("delta_chunks", ("q", "k", "decay", "rate", "runs", "saves"), is_recurrent=True),
    _recurrent("delta_scan", "result", "q", "k", "scores", "updates", "fades", "v", "rate", is_alias=True),
)

OPS = {op.name: op for op in _DEFINITIONS}
"""Every op's definition, by the name that `Tensor.op` holds."""

FUSED_OPS = {op.fuses: op.name for op in _DEFINITIONS if op.fuses}
"""The name of each op that fuses a producer with its consumer, by the names of those two."""


def ops_where(predicate: Callable[[OpDefinition], bool]) -> list[str]:
    """Return the names of the ops whose definition satisfies `predicate`."""
    return [op.name for op in _DEFINITIONS if predicate(op)]
