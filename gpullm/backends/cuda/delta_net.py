"""The fusion of a Gated DeltaNet's ops on CUDA, and the choice of its delta rule's method."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpullm.backends.multi_output import Result, multi_output, part
from gpullm.graph import Layout, Tensor, count_uses, rewrite
from gpullm.graph.ops.views import cont, reshape
from kernels_cuda import chunked_delta_rule, recurrence
from kernels_cuda.tuning import Settings, Target

_UNIT_HEADS = "scale", "rms_norm", "silu", "view"  # the ops that make q and k, from the last


def fuse(target: Target, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a lowered graph in which each delta rule has taken over what it can of the ops around it."""
    uses = count_uses(outputs)

    def joined(node: Tensor, original: Tensor) -> Tensor:
        if node.op == "gated_delta_net" and (inputs := _fused_inputs(node, uses)):
            node = replace(node, inputs=(*inputs, *node.inputs_named("states", "runs", "saves")))
            # Only here are q, k and the rate known to be small enough for float16.
            if (use := _settings(target, node))["method"] == "chunked" and node.width in chunked_delta_rule.SIZES:
                node = _chunked(node, use)
        elif node.op == "swiglu":
            node = _with_gated_norm(target, node, uses)
        uses[node] = uses[original]
        return node

    return rewrite(outputs, joined)


def _settings(target: Target, rule: Tensor) -> Settings:
    if target.deterministic:
        return {"method": "fused"}
    tokens, heads, size = rule.shape
    return target.choose("delta_rule", tokens=tokens, heads=heads, size=size)


def _chain(node: Tensor, uses: Counter[Tensor], *ops: str) -> list[Tensor]:
    """Return a node and those before it by first inputs, if they are these ops and each is read once. Else nothing."""
    chain = []
    for op in ops:
        if node.op != op or uses[node] != 1:
            return []
        chain.append(node)
        node = node.inputs[0]
    return chain


def _fused_inputs(rule: Tensor, uses: Counter[Tensor]) -> list[Tensor]:
    """Return the rule's five inputs as the results of one `delta_inputs`, or nothing if they are not a DeltaNet's."""
    inputs = rule.inputs_named("q", "k", "v", "decay", "rate")
    patterns = _UNIT_HEADS, _UNIT_HEADS, ("silu", "view"), ("mul", "softplus"), ("sigmoid",)
    q, k, v, decay, rate = chains = [_chain(x, uses, *ops) for x, ops in zip(inputs, patterns, strict=True)]
    if not all(chains):
        return []
    (_, heads, size), kv_heads, split = rule.shape, inputs[0].shape[1], v[-1].input("x")
    # Whatever else read the convolution would run it again, from the state that the first run left.
    if split.op != "reshape" or uses[split] != 3 or not _chain(convolution := split.input("x"), uses, "ssm_conv"):
        return []
    channels, a, steps = (2 * kv_heads + heads) * size, decay[0].input("y"), decay[1].input("x")
    layouts = [Layout(at * kv_heads * size, (channels, size, 1)) for at in range(3)]
    is_delta_net = (
        [(one[-1].input("x"), one[-1].view) for one in (q, k, v)] == [(split, layout) for layout in layouts]
        and convolution.shape == (rule.shape[0], channels)
        and convolution.inputs_named("runs", "saves") == rule.inputs_named("runs", "saves")
        and q[0].options == k[0].options == {"factor": size**-0.5, "bias": 0}
        and q[1].options == k[1].options
        and (a.shape, steps.shape) == ((heads,), inputs[3].shape)
    )
    if not is_delta_net or not recurrence.fuses_inputs(size, convolution.input("taps").shape[0]):
        return []
    x, taps, *walk = convolution.inputs
    sources = x, taps, *map(cont, (steps, a, rate[0].input("x"))), *walk
    options = {"epsilon": q[1].options["epsilon"] * size}  # of a sum of squares, and not of their mean
    whole = multi_output("delta_inputs", [Result("F32", one.shape) for one in inputs], sources, options, rule)
    return [part(whole, at) for at in range(len(inputs))]


def _chunked(rule: Tensor, use: Settings) -> Tensor:
    """Return the rule as three nodes: itself for the short runs, and two that write the long runs into its result."""
    q, k, v, decay, rate, states, runs, saves = rule.inputs
    options = {**rule.options, "longest": use["longest"]}
    halves = [Result("F16", shape) for shape in (q.shape, k.shape, (*rate.shape, use["chunk"]), v.shape)]
    results = *halves, Result("F32", decay.shape)
    chunks = multi_output("delta_chunks", results, (q, k, decay, rate, runs, saves), options, rule)
    solved = (part(chunks, at) for at in range(len(results)))
    inputs = replace(rule, options=options), *solved, v, rate, states, runs, saves
    return replace(rule, op="delta_scan", inputs=inputs, options={**options, "stages": use["stages"]})


def _with_gated_norm(target: Target, gated: Tensor, uses: Counter[Tensor]) -> Tensor:
    """Return a SwiGLU as part of the delta rule whose normed heads it gates, or else as it is."""
    if not (chain := _chain(gated.input("up"), uses, "reshape", "rms_norm_mul", "gated_delta_net")):
        return gated
    up, norm, rule = chain
    gate, weight = gated.input("gate"), norm.input("weight")
    fits = recurrence.fuses_norm(rule.width) and weight.shape == (rule.width,) and gate.shape == up.shape
    if not fits or _settings(target, rule)["method"] != "fused":
        return gated
    inputs, options = (*rule.inputs, cont(weight), cont(gate)), {**rule.options, **norm.options}
    return reshape(replace(rule, inputs=inputs, options=options), gated.shape)
