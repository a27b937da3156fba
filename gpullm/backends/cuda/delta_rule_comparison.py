"""The comparison of the chunked delta rule with the kernel that takes a token at a time, for the self-check."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpullm.backends.cuda.trial import Trial
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor

_TOLERANCE = 1e-2  # of the results' deviation. Rounding to float16 gives up to a quarter of it.
_SLOTS = 3


def compare_delta_rule(trial: Trial, call: Call, program: Sequence[Call]) -> list[tuple[np.ndarray, ...]]:
    """Return the output and the states of a `delta_scan` and the two calls before it, each as `compare_attention` does.

    There are up to three runs. The first starts from a state and saves one on its way. Another is saved near the end.
    """
    sources = {call.input(name).tensor.owner for name in ("result", "scores")}
    earlier = [one for one in program if one.output.tensor in sources]
    rule = next(one for one in earlier if one.output.tensor.op == "gated_delta_net")
    q, k, v, decay, rate, states, runs, saves = rule.inputs
    random, tokens = trial.random, trial.tokens

    for heads in (q, k):
        # A common part makes the tokens of a chunk depend on each other.
        values = random.standard_normal((tokens, *heads.tensor.shape[1:])) + 0.5
        trial.give(heads, values / np.linalg.norm(values, axis=-1, keepdims=True))
    trial.fill(v)
    trial.give(decay, random.uniform(-0.05, 0, (tokens, decay.tensor.width)))
    trial.give(rate, random.uniform(0, 1, (tokens, rate.tensor.width)))
    # The table keeps its capacity, which the kernels are compiled for, and the other runs are empty.
    table = np.zeros(runs.tensor.shape, np.int32)
    firsts = sorted({0, tokens * 2 // 3, tokens - 1})[: len(table)]
    table[: len(firsts)] = [*zip(firsts, [*firsts[1:], tokens], [0, -1, -1], strict=False)]
    slots = np.full(tokens, -1)
    slots[tokens // 3], slots[max(0, tokens - 2)] = 1, 2
    trial.give(saves, slots)
    trial.give(own_runs := runs._replace(tensor=Tensor("input", "I32", table.shape)), table)
    start = random.standard_normal((_SLOTS, *states.tensor.shape[1:]), np.float32)

    def results(calls: Sequence[Call]) -> tuple[np.ndarray, np.ndarray]:
        own: dict[Tensor, Operand] = {runs.tensor: own_runs, states.tensor: trial.keep(states, start)}
        (output,) = trial.run([one._replace(inputs=tuple(own.get(x.tensor, x) for x in one.inputs)) for one in calls])
        return trial.read(output), trial.read(own[states.tensor])

    actual = results([*earlier, call])  # first, so that what it fails to write is not right already
    for_all_runs = replace(rule.output.tensor, options={**rule.output.tensor.options, "longest": None})
    expected = results([rule._replace(output=rule.output._replace(tensor=for_all_runs))])
    return [(x, y, _TOLERANCE * np.nan_to_num(y).std()) for x, y in zip(actual, expected, strict=True)]
