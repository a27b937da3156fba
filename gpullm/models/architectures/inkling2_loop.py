"""Inkling 2 Mini's text model."""

from dataclasses import dataclass

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.models.architectures.inkling2 import Depth, Inkling2, Pass
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope

_TARGETS = "q", "k", "v", "ffn"
_MAX_VISITS = 4096  # of layers in a forward pass, which is also the most that a file may have


@dataclass(kw_only=True)
class LaterPass(Pass):
    """A pass through the core that reads messages from the one before: its streams that ended, and its last."""

    previous_depth: Depth
    previous_output: Tensor

    def steered(self, x: Tensor, layer: Layer, target: str) -> Tensor:
        messages = self.previous_depth.attend(self.previous_output, layer, "loop_msg_query", len(_TARGETS))
        message = messages[_TARGETS.index(target)]
        both = ops.concat([ops.rms_norm(one, epsilon=layer.epsilon) for one in (x, message)], axis=1)
        narrow = layer.linear(both, f"loop_{target}_ctrl_down", layer.settings.integer("loop.gate_rank"))
        gain, forget = (ops.tanh(layer.linear(narrow, f"loop_{target}_ctrl_{gate}")) for gate in ("gain", "forget"))
        return ops.scale(forget, -1, 1) * x + gain * message


class Inkling2Loop(Inkling2):
    """An Inkling 2 whose middle layers, the core, run several times with the same weights and separate caches.

    Every pass starts from the same input, and hears of the pass before only through gated messages.
    """

    def prepare(self) -> None:
        super().prepare()
        start = self.settings.integer("loop.start", maximum=self.layers - 1)
        self.core = range(start, self.settings.integer("loop.end", minimum=start + 1, maximum=self.layers))
        if start % self.group_size or self.core.stop % self.group_size:
            raise ModelError(f"the loop's ends must be multiples of {self.settings.name('attn_res.block_size')}")
        fewest = 1 if self.settings.flag("loop.varying", False) else 2
        self.passes = self.settings.integer("loop.count", minimum=fewest, maximum=_MAX_VISITS // len(self.core))
        if self.passes == 1:
            self.settings.integer("loop.gate_rank")
            self.weights.skip(*(f"blk.{index}.loop_" for index in self.core))

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        """Return the stream after each layer, which in the core is that of the last pass, and then the others."""
        before = self.run(x, top, range(self.core.start), visit := Pass())
        entry, earlier = visit.depth, list[Tensor]()
        core = self.run(before[-1], top, self.core, visit)
        for number in range(1, self.passes):
            ended, earlier = Depth(visit.depth.streams[len(entry.streams) + 1 :]), earlier + core
            visit = LaterPass(entry, f"pass{number}_", previous_depth=ended, previous_output=core[-1])
            core = self.run(before[-1], top, self.core, visit)
        states = before + core + self.run(core[-1], top, range(self.core.stop, self.layers), visit := Pass(visit.depth))
        return states + earlier + visit.depth.attend(states[-1], top, "output_res_query")


MODEL = Inkling2Loop
