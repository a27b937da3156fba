"""The CUDA launcher for the recurrent ops."""

from gpullm.backends.cuda import delta_net
from gpullm.backends.cuda.operands import length_of, outputs_of, view_of
from gpullm.backends.cuda.shared_buffers import SharedBuffers
from gpullm.backends.protocol import Call
from gpullm.graph import Tensor
from kernels_cuda import chunked_delta_rule, recurrence
from kernels_cuda.launches import Launch
from kernels_cuda.tuning import Target

fuse = delta_net.fuse


def supports(node: Tensor) -> bool:
    """Return whether there is a kernel for states of this op's shape."""
    return recurrence.fits(node.op, *node.input("states").shape[-2:])


def launch(target: Target, buffers: SharedBuffers, call: Call) -> Launch:
    """Return the launch of a recurrent op, or of a node that `delta_net.fuse` made."""
    node, outputs, run_count = call.output.tensor, outputs_of(call), length_of(call.input("runs"))
    named = dict(zip(node.input_names, map(view_of, call.inputs), strict=True))
    runs, saves = named.pop("runs"), named.pop("saves")
    if node.op == "delta_chunks":
        options = {name: node.options[name] for name in ("group", "longest")}
        return chunked_delta_rule.chunks(outputs, [*named.values()], runs, saves, run_count, **options)
    walk = recurrence.Walk(named.pop("states"), runs, saves, run_count)
    if node.op == "delta_scan":
        del named["result"]  # which is the output too
        return chunked_delta_rule.scan(target, outputs[0], walk, *named.values(), **node.options)
    if node.op == "delta_inputs":
        return recurrence.delta_inputs(target, outputs, walk, *named.values(), epsilon=node.options["epsilon"])
    if node.op == "gated_delta_net":
        norm = None
        if "gate" in named:
            norm = recurrence.GatedNorm(named.pop("norm_weight"), named.pop("gate"), node.options["epsilon"])
        options = {"group": node.options["group"], "longest": node.options.get("longest")}
        return recurrence.gated_delta_net(target, outputs[0], walk, *named.values(), norm=norm, **options)
    if node.op == "ssd_scan":
        return recurrence.ssd_scan(target, outputs[0], walk, *named.values(), **node.options)
    if node.op == "ssm_conv":
        return recurrence.convolution(target, outputs[0], walk, *named.values())
    return recurrence.scan(target, node.op, outputs[0], walk, *named.values())
