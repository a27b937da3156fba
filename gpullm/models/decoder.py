"""The frame of a decoder-only model. An architecture fills in its block."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from gpullm.files import GgufFile, Metadata, fingerprint
from gpullm.graph import Tensor, ops
from gpullm.graph.selection import select_rows
from gpullm.models.adapters import Adaptation
from gpullm.models.layers import Layer, Step, head_size
from gpullm.models.rope import Rope
from gpullm.models.weights import EMBEDDING, Weights


class Forward(NamedTuple):
    hidden_states: list[Tensor]  # the residual stream after each block
    logits: Tensor


class Decoder(ABC):
    """Turns metadata and weights into a graph. It knows no device, mask, cache layout or weight format."""

    def __init__(self, file: GgufFile, metadata: Metadata) -> None:
        self.metadata, self.weights, self.fingerprint = metadata, Weights(file), fingerprint(file, metadata)
        self.architecture = architecture = metadata.text("general.architecture")
        self.trained_context = metadata.integer(f"{architecture}.context_length")
        self.window = metadata.integer(f"{architecture}.attention.sliding_window", 0, minimum=0) or None
        self.width = metadata.integer(f"{architecture}.embedding_length")
        self.vocabulary = len(metadata.texts("tokenizer.ggml.tokens"))
        # The last blocks may be heads for predicting further tokens, which plain decoding does not run.
        blocks = metadata.integer(f"{architecture}.block_count", maximum=4096)
        self.layers = blocks - metadata.integer(
            f"{architecture}.nextn_predict_layers", 0, minimum=0, maximum=blocks - 1
        )
        self._skipped = tuple(f"blk.{index}." for index in range(self.layers, blocks))
        self.rope = Rope.read(metadata, architecture, self.weights, head_size(metadata, architecture, 0))

    @abstractmethod
    def block(self, x: Tensor, layer: Layer) -> Tensor:
        """The residual stream after one layer."""

    def forward(self, step: Step, adaptations: Sequence[Adaptation] = ()) -> Forward:
        """The graph of one step. Building it checks every tensor of the file against the metadata."""
        weights, last = self.weights.adapted(adaptations), self.layers
        is_tied = "output.weight" not in weights
        embedding = weights.get("token_embd.weight", self.vocabulary, self.width, layer=last if is_tied else EMBEDDING)
        if (x := step.vectors) is None:
            x = ops.get_rows(embedding, step.tokens)
            for adaptation in adaptations:
                x = adaptation.embedding(x, step.tokens, self.vocabulary)
        hidden_states = []
        for index in range(self.layers):
            layer = Layer(self.metadata, self.architecture, weights, step, index)
            x = self.block(x, layer)
            for adaptation in adaptations:
                x = adaptation.residual(x, index)
            hidden_states.append(x)
        x = ops.rms_norm(select_rows(x, step.output_rows), epsilon=layer.epsilon)
        x *= weights.get("output_norm.weight", self.width, layer=last)
        logits = ops.mul_mat(embedding, x) if is_tied else weights.linear(x, "output", self.vocabulary, layer=last)
        weights.refuse_unused(self._skipped)
        return Forward(hidden_states, logits)
