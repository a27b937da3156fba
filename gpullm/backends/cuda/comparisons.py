"""The comparison of a model's own matmul, attention and delta rule launches with plain ones, on made-up inputs.

The launch is the very one that steps will make: the same kernel, grid and sizes, and for a matmul the same weights. It
works in its own part of the arena, which holds nothing between steps. No constant and no KV cache is written.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from gpullm.backends import reference
from gpullm.backends.cuda.attention_comparison import compare_attention
from gpullm.backends.cuda.delta_rule_comparison import compare_delta_rule
from gpullm.backends.cuda.operands import view_of
from gpullm.backends.cuda.trial import Trial, uploaded
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor
from kernels_cuda import matrix
from kernels_cuda.device import Device
from kernels_cuda.int8_matmul import PACKET
from kernels_cuda.launches import Launch
from kernels_cuda.layout import SLICE

# The activations are exact in int8 and in float16, so all that a matmul rounds is each weight, to float16. That moves a
# result by 3e-4 of its row's norm times the activations' size, as a standard deviation.
_MATMUL_TOLERANCE = 3e-3
_SUBNORMAL_ERROR = 2e-7  # of a weight that is too small for float16's full precision
_VECTORS = 8  # distinct activations, of which each token gets a multiple


def is_compared(node: Tensor) -> bool:
    """Return whether the self-check compares this node's launch."""
    is_matmul = node.definition.is_matmul or node.op == "products"
    return is_matmul or node.definition.is_attention or node.op == "delta_scan"


class Comparer:
    """Compares the launches of one load, and multiplies each matrix with the plain kernel only once."""

    def __init__(self, device: Device, launch: Callable[[Call], Launch]) -> None:
        self._device, self._launch = device, launch
        self._plain: dict[Tensor, tuple[np.ndarray, np.ndarray]] = {}  # by matrix

    def wrong_share(self, call: Call, program: Sequence[Call]) -> float | None:
        """Return the share of a call's results that are out of tolerance. The call is one of the program's.

        None means that nothing was wrong, but that the weights could not have shown it, such as a LoRA's zeros.
        """
        trial = Trial(self._device, self._launch, call.output.tensor.shape[0])
        with np.errstate(all="ignore"):
            if call.output.tensor.definition.is_attention:
                parts = compare_attention(trial, call, program)
            elif call.output.tensor.op == "delta_scan":
                parts = compare_delta_rule(trial, call, program)
            else:
                parts = self._matmul(trial, call, program)
            # Where damaged weights leave no finite result to expect, no result is wrong.
            wrong = [
                ~(abs(actual - expected) <= slack) & np.isfinite(expected + slack) for actual, expected, slack in parts
            ]
        share = sum(map(np.count_nonzero, wrong)) / sum(part.size for part in wrong)
        return share if share or trial.is_telling else None

    def _matmul(self, trial: Trial, call: Call, program: Sequence[Call]) -> list[tuple[np.ndarray, ...]]:
        """Return each output, with what it should be and how far from that it may be."""
        node, random = call.output.tensor, trial.random
        sources = {operand.tensor.owner for operand in call.inputs}
        earlier = [one for one in program if one.output.tensor in sources and _prepares(one.output.tensor)]
        prepared = {one.output.tensor.op: one.inputs[0] for one in earlier}
        if node.op == "products":
            count = node.options["matrices"]
            matrices, (x, *others) = call.inputs[:count], call.inputs[count:]
            extras = dict(zip(node.options["extras"], others, strict=True))
            if node.options.get("method") == "int8":
                earlier.append(quantizing := _quantizing(x, trial.tokens, matrices[0], "epsilon" in node.options))
                x, *norm_weights = quantizing.inputs
                extras |= {"norm_weight": norm_weights[0]} if norm_weights else {}
        else:
            matrices, x = (call.input("matrix"),), prepared["stage_halves"]
            extras = {"addend_0": call.input("addend")} if "addend" in node.input_names else {}
        extras |= {"ids": prepared["route"]} if "route" in prepared else {}

        if fill := matrices[0].tensor.options.get("fill"):  # offloaded experts, which are not on the card as yet
            fill()
        columns = matrices[0].tensor.width
        choices = random.integers(_VECTORS, size=(trial.tokens, x.tensor.size // x.tensor.shape[0] // columns))
        factors = random.choice([-2, -1, -0.5, 0.5, 1, 2], choices.shape)[..., None]
        values = _vectors(columns)[choices] * factors
        if weight := extras.get("norm_weight"):  # x is such that the norm gives a multiple of those values
            values = values / trial.give(weight, random.uniform(0.5, 2, columns))
            factors = factors / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + node.options["epsilon"])
        trial.give(x, values)
        experts = np.zeros_like(choices)
        if ids := extras.get("ids"):
            orders = random.random((trial.tokens, matrices[0].tensor.shape[0])).argsort()
            experts = trial.give(ids, orders[:, : ids.tensor.width])

        expectations = []
        for at, weights in enumerate(matrices):
            products, norms = self._plain_matmul(weights)
            norms = np.where(norms < np.finfo(np.float16).max, norms, np.inf)  # such a row may overflow on any card
            trial.is_telling &= bool(((norms > 0) & (norms < np.inf)).any())
            expected = products[experts, choices] * factors.astype(np.float32)
            slack = (_MATMUL_TOLERANCE * norms + _SUBNORMAL_ERROR * columns**0.5)[experts] * np.float32(abs(factors))
            if addend := extras.get(f"addend_{at}"):
                added = trial.fill(addend).reshape(-1, expected.shape[-1])
                expected, slack = expected + (added[experts] if ids else added[:, None]), slack + 1e-5
            expectations.append((expected, slack))
        if gate := node.options.get("gate"):
            expectations = [_gated(gate, *expectations)]
        next_weight = trial.fill(extras["next_norm_weight"]) if "next_norm_weight" in extras else None
        outputs = trial.run([*earlier, call])
        packed = _packets(trial, outputs.pop(), *expectations[0], next_weight) if node.options.get("packs") else []
        return packed + [
            (trial.read(output).reshape(expected.shape), expected, slack)
            for output, (expected, slack) in zip(outputs, expectations, strict=False)  # any other output is scratch
        ]

    def _plain_matmul(self, weights: Operand) -> tuple[np.ndarray, np.ndarray]:
        """Return the matmul with `_vectors` as `[experts, vectors, rows]`, and the norms as `[experts, rows]`."""
        if weights.tensor not in self._plain:
            tiles, device = view_of(weights), self._device
            vectors = uploaded(device, _vectors(tiles.columns).T)
            output = device.allocate(4 * (_VECTORS + 1) * tiles.stored_rows)
            device.prepare(matrix.plain_matmul(output.view(torch.float32), tiles, vectors.view(torch.float32)))()
            with device.reading(output) as host:
                padded = host.view(np.float32).reshape(weights.tensor.rows // tiles.rows, -1, _VECTORS + 1)
                sums = padded[:, : tiles.rows].transpose(0, 2, 1).copy()
            self._plain[weights.tensor] = sums[:, :-1], np.sqrt(sums[:, -1])
        return self._plain[weights.tensor]


def _prepares(node: Tensor) -> bool:
    """Return whether a node only readies an operand for the tensor cores, and so is compared with its matmul."""
    return node.op in ("stage_halves", "route")


def _quantizing(packets: Operand, tokens: int, weights: Operand, is_normed: bool) -> Call:
    """Return a call that makes an int8 matmul's packets. In a step, the matmul before it may be what writes them."""
    *leading, width = tokens, *packets.tensor.shape[1:]
    columns = weights.tensor.width
    inputs = [Tensor("input", "F32", (*leading, columns)), Tensor("input", "F32", (columns,))][: 1 + is_normed]
    output = Tensor("quantize", "I8", (*leading, width), tuple(inputs))
    operands = tuple(packets._replace(tensor=tensor) for tensor in inputs)  # a trial gives inputs memory of their own
    return Call(packets._replace(tensor=output, memory=packets.memory[: output.nbytes]), operands)


def _packets(
    trial: Trial, output: Operand, expected: np.ndarray, slack: np.ndarray, norm_weight: np.ndarray | None
) -> list[tuple[np.ndarray, ...]]:
    """Return each part of the packets that a matmul has written, with what it should be and how far it may be off."""
    *leading, width = output.tensor.shape
    as_floats = output._replace(tensor=replace(output.tensor, dtype="F32", shape=(*leading, width // 4)))
    packets = trial.read(as_floats).view(PACKET).reshape(*expected.shape[:-1], -1)
    expected, slack = (values.reshape(*values.shape[:-1], -1, SLICE) for values in (expected, slack))
    codes, factors, squares = (
        packets[name].reshape(*expected.shape[:-2], 4 * packets.shape[-1], -1)[..., : expected.shape[-2], :]
        for name in ("codes", "factors", "squares")
    )
    scales, weight = factors[..., :1], 1 if norm_weight is None else norm_weight.reshape(-1, SLICE)
    rounding = np.max((abs(expected) + slack) * abs(weight), axis=-1, keepdims=True) / 250
    parts: list[tuple[np.ndarray, ...]] = [(codes * scales, expected * weight, slack * abs(weight) + rounding)]
    parts.append((factors[..., 1], codes.sum(axis=-1), 0 * rounding[..., 0]))
    if norm_weight is not None:
        parts.append((np.sqrt(squares[..., 0]), *(np.linalg.norm(values, axis=-1) for values in (expected, slack))))
    return parts


def _vectors(columns: int) -> np.ndarray:
    """Return activations of size 1 that quantizing to int8 leaves as they are, since each run of 16 has the peak."""
    codes = np.random.default_rng(columns).integers(-110, 111, (_VECTORS, columns))
    codes[:, ::16] = np.where(codes[:, ::16] < 0, -127, 127)
    return (codes / 64).astype(np.float32)


def _gated(gate: tuple[str, ...], *inputs: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the gate's result, and how far errors within the slack of its two inputs can move that."""
    (op, *options), ((first, first_slack), (second, second_slack)) = gate, inputs
    function = reference.ELEMENTWISE_FUNCTIONS[op]
    expected = function(first, second, *options)
    corners = [function(first + a * first_slack, second + b * second_slack, *options) for a in (-1, 1) for b in (-1, 1)]
    # The last term is for the approximate exponentials of the activation function.
    return expected, np.max(abs(np.array(corners) - expected), axis=0) + 1e-5 * (1 + abs(first)) * (1 + abs(second))
