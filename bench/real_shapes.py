"""The parts of well-known models that a Llama lacks, at their real sizes, as graphs to compile and not to run."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial

from bench.op_examples import zeros
from gpullm.graph import Tensor, ops, placeholder, state
from gpullm.graph.ops import recurrence, sparse, streams
from gpullm.graph.ops.attention import attend, depth_attention, relative_bias
from gpullm.graph.ops.elementwise import situ
from gpullm.graph.ops.hadamard import hadamard
from gpullm.graph.ops.indexing import stored_rows, write_rows
from gpullm.graph.ops.matmul import mul_mat_heads
from gpullm.graph.ops.rotary import rope_by
from gpullm.graph.ops.routing import Gating, mix_experts, select_experts
from gpullm.models.architectures.nemotron_h import squared_relu
from gpullm.models.architectures.qwen35 import delta_rule


@dataclass
class Attention:
    """One model's attention configuration."""

    size: int
    heads: int = 32
    kv_heads: int = 8
    cache_type: str = "F16"
    norms: int = 0  # of Q, K and V, in that order
    softcap: float = 0.0
    has_sinks: bool = False
    has_bias: bool = False

    def __call__(self, tokens: int) -> Tensor:
        """Build attention from Q, K and V, with their norms, RoPE and the writes to the KV cache."""
        parts = [_rows(tokens, count, self.size) for count in (self.heads, self.kv_heads, self.kv_heads)]
        for at in range(self.norms):
            parts[at] = ops.rms_norm(parts[at]) * zeros(self.size) if at < 2 else ops.rms_norm(parts[at])
        slots, spans = placeholder("I32", (tokens,)), placeholder("I32", (tokens, 2))
        frequencies = zeros(self.size // 2)
        q, k = (rope_by(x, slots, frequencies) for x in parts[:2])
        keys, values = (write_rows(state(self.cache_type, (64, *k.shape[1:])), x, slots) for x in (k, parts[2]))
        return attend(
            *(q, keys, values, slots, spans),
            scale=1,
            softcap=self.softcap,
            sinks=zeros(self.heads) if self.has_sinks else None,
            bias=_rows(tokens, self.heads, 64) if self.has_bias else None,
        )


@dataclass
class LatentAttention:
    """One model's MLA configuration, with a latent of 512 and a rotated part of 64."""

    heads: int
    cache_type: str = "F16"
    key_size: int = 128  # without the rotated part
    value_size: int = 128

    def __call__(self, tokens: int) -> Tensor:
        """Build attention with the matmuls by each head's matrices before and after it."""
        slots, spans = placeholder("I32", (tokens,)), placeholder("I32", (tokens, 2))
        keys, values = (
            zeros(self.heads, 512, self.key_size, dtype="Q8_0"),
            zeros(self.heads, self.value_size, 512, dtype="Q4_K"),
        )
        absorbed = mul_mat_heads(keys, _rows(tokens, self.heads, self.key_size))
        q = ops.concat([absorbed, _rows(tokens, self.heads, 64)], -1)
        latents = write_rows(state(self.cache_type, (64, 1, 576)), _rows(tokens, 1, 576), slots)
        return mul_mat_heads(values, attend(q, latents, latents, slots, spans, scale=1, latent_size=512))


@dataclass
class Mixture:
    """One model's MoE configuration. `size` is an expert's intermediate size."""

    dtype: str
    experts: int
    used: int
    hidden_size: int
    size: int
    is_biased: bool = False
    gating: Gating = "softmax"  # sigmoid comes with a selection bias
    groups: int = 1  # of which half are used
    shared_size: int = 0
    is_capped: bool = False

    def __call__(self, tokens: int) -> Tensor:
        """Build the MoE layer, from the residual stream and back to it."""
        dtype, experts, used, hidden_size, size, is_biased, gating, groups, shared_size, is_capped = astuple(self)
        residual = _rows(tokens, hidden_size)
        x = ops.rms_norm(residual) * zeros(hidden_size)
        scores = ops.mul_mat(zeros(experts, hidden_size), x)
        bias = zeros(experts) if gating == "sigmoid" else None
        ids = select_experts(scores, used, gating=gating, bias=bias, groups=groups, used_groups=-(-groups // 2))

        def linear(x: Tensor, rows: int) -> Tensor:
            y = ops.mul_mat_id(zeros(experts, rows, x.width, dtype=dtype), x, ids)
            return y + stored_rows(zeros(experts, rows), ids) if is_biased else y

        gate: Callable[..., Tensor] = ops.swiglu_oai if is_biased else ops.swiglu
        gate = partial(situ, gate_cap=4, up_cap=25) if is_capped else gate
        total = mix_experts(linear(gate(linear(x, size), linear(x, size)), hidden_size), scores, ids, gating=gating)
        if shared_size:
            inner = gate(*(ops.mul_mat(zeros(shared_size, hidden_size, dtype=dtype), x) for _ in range(2)))
            total += ops.mul_mat(zeros(hidden_size, shared_size, dtype=dtype), inner)
        return residual + total


def gated_delta_net(tokens: int, heads: int = 48, group: int = 1) -> Tensor:
    """Build a Gated DeltaNet, by default Qwen 3.5 27B's, from its input projections to its output projection."""
    channels, memory = (16 + 16 + heads) * 128, _states(tokens, heads, 128, 128)
    window = memory._replace(states=state("F32", (2, 3, channels)))
    qkv = recurrence.ssm_conv(_rows(tokens, channels), zeros(4, channels), window)
    decay, rate = ops.softplus(_rows(tokens, heads)) * zeros(heads), ops.sigmoid(_rows(tokens, heads))
    normed = ops.rms_norm(delta_rule(qkv, decay, rate, memory, 1e-6, group)) * zeros(128)
    return ops.swiglu(_rows(tokens, heads * 128), ops.reshape(normed, tokens, -1))


def flash_next(tokens: int) -> Tensor:
    """Build Qwen3.8-Flash-Next's n-gram rows, a hyper-connection, and its indexer with the attention that it steers."""
    heads, ngrams = 16, recurrence.ssm_conv(_rows(tokens, 3), zeros(3, 3), _states(tokens, 2, 3))
    rows = sparse.hash_ngrams(ngrams, placeholder("I32", (heads, 3, 2)), placeholder("I32", (heads, 2)), boundary=0)
    x = recurrence.ssm_conv(_rows(tokens, 4 * 2560), zeros(10, 4 * 2560), _states(tokens, 9, 4 * 2560))
    x = ops.reshape(x, tokens, 4, 2560) + ops.reshape(ops.get_rows(zeros(64, 160, dtype="Q8_0"), rows), tokens, 1, -1)
    x = streams.add_to_streams(x, streams.mix_streams(x, _rows(*x.shape)), _rows(tokens, 4))
    table, spans = placeholder("I32", (64,)), placeholder("I32", (tokens, 2))
    q, keys = ops.reshape(x[:, 0, :512], tokens, 4, 128), state("F16", (64, 1, 128))
    selected, cache = (
        sparse.select_blocks(q, keys, table, spans, sparse.Sparsity(4, 512), 32768),
        state("F16", (64, 2, 256)),
    )
    return attend(_rows(tokens, 24, 256), cache, cache, selected, spans, scale=1, is_decode_batch=True)


def scan(tokens: int) -> Tensor:
    """Build Mamba's convolution and selective scan."""
    x, mixing = recurrence.ssm_conv(_rows(tokens, 4096), zeros(4, 4096), _states(tokens, 3, 4096)), _rows(tokens, 16)
    return recurrence.ssm_scan(x, x, zeros(16, 4096), mixing, mixing, _states(tokens, 16, 4096))


@dataclass
class Mamba2:
    """One model's Mamba-2 configuration. `size` is that of the state."""

    heads: int
    head_size: int
    groups: int
    size: int = 128

    def __call__(self, tokens: int) -> Tensor:
        """Build the scan and the gated norm after it."""
        heads, head_size, groups, size = astuple(self)
        xbc, memory = _rows(tokens, heads * head_size + 2 * groups * size), _states(tokens, heads, size, head_size)
        y = recurrence.ssd_scan(xbc, _rows(tokens, heads), zeros(heads), zeros(heads), memory)
        gated = ops.reshape(ops.swiglu(_rows(*y.shape), y), tokens, groups, -1)
        return ops.rms_norm(gated) * zeros(groups, gated.width)


def latent_mixture(tokens: int) -> Tensor:
    """Build Nemotron 3 Super's routed experts, which have no gate, within their latent space."""
    x, scores = _rows(tokens, 1024), _rows(tokens, 512)
    ids = select_experts(scores, 22, gating="sigmoid", bias=zeros(512))
    inner = squared_relu(ops.mul_mat_id(zeros(512, 2688, 1024, dtype="Q4_K"), x, ids))
    return mix_experts(ops.mul_mat_id(zeros(512, 1024, 2688, dtype="Q5_0"), inner, ids), scores, ids, gating="sigmoid")


def short_convolution(tokens: int) -> Tensor:
    """Build LFM2's convolution between its two gates."""
    b, c, x = (_rows(tokens, 2048) for _ in range(3))
    return c * recurrence.ssm_conv(b * x, zeros(3, 2048), _states(tokens, 2, 2048))


def wkv(tokens: int) -> Tensor:
    """Build RWKV 6's WKV recurrence."""
    x = _rows(tokens, 64, 64)
    return recurrence.rwkv_wkv6(x, x, x, zeros(64, 64), x, _states(tokens, 64, 64, 64))


def layer_norm(tokens: int) -> Tensor:
    """Build MiniLM's residual addition and layer norm."""
    return ops.norm(_rows(tokens, 384) + _rows(tokens, 384)) * zeros(384) + zeros(384)


def inkling(tokens: int) -> Tensor:
    """Build Inkling 2 Small's attention over depth, and its bias by distance."""
    x = depth_attention(_rows(tokens, 4608), _rows(tokens, 8, 4608), zeros(4608), epsilon=1e-6)
    states = ops.reshape(x[:, : 48 * 16], tokens, 48, 16)
    return relative_bias(states, zeros(16, 1025), _rows(tokens, 48), placeholder("I32", (tokens,)))


def rotation(tokens: int) -> Tensor:
    """Build the Hadamard transform before Ternary Bonsai 2's down projection."""
    return hadamard(_rows(tokens, 17408), zeros(17408), 1024)


def _rows(*shape: int) -> Tensor:
    return placeholder("F32", shape)


def _states(tokens: int, *shape: int) -> recurrence.Recurrence:
    runs, saves = placeholder("I32", (min(tokens, 32), 3)), placeholder("I32", (tokens,))
    return recurrence.Recurrence(state("F32", (2, *shape)), runs, saves)


MODELS: dict[str, list[Callable[[int], Tensor]]] = {
    "minilm": [Attention(32, 12, 12, "F32"), layer_norm],
    "t5": [Attention(64, 12, 12, "F32", has_bias=True), Attention(64, 12, 12, has_bias=True)],
    "gpt-oss": [Attention(64, 64, 8, has_sinks=True), Mixture("MXFP4", 32, 4, 2880, 2880, is_biased=True)],
    "phi": [Attention(80, 32, 32), Attention(96, 32, 32)],
    "qwen2": [Attention(128, 28, 4)],
    "qwen3moe": [Attention(128, 32, 4, norms=2), Mixture("Q4_K", 128, 8, 2048, 768)],
    "qwen35moe": [Attention(256, 16, 2, norms=2), Mixture("Q4_K", 256, 8, 2048, 512), gated_delta_net],
    "glm4moe": [
        Attention(128, 96, 8, norms=2),
        Mixture("Q4_K", 160, 8, 5120, 1536, gating="sigmoid", shared_size=1536),
    ],
    "minimax-m2": [Attention(128, 48, 8), Mixture("Q4_K", 256, 8, 3072, 1536, gating="sigmoid")],
    "llama4": [Attention(128, 40, 8, norms=2), Mixture("Q4_K", 16, 1, 5120, 8192, gating="none", shared_size=8192)],
    "qwen3next": [Mixture("Q4_K", 512, 10, 2048, 512), partial(gated_delta_net, heads=32, group=2)],
    "qwen4exp": [Attention(256, 24, 2, norms=2), flash_next],
    "gemma2": [Attention(256, 16, 8, softcap=50)],
    "gemma4": [Attention(512, 16, 2, norms=3)],
    "muse-glimmer": [Attention(128, 32, 2, norms=2)],
    "inkling2": [
        *(Attention(128, heads, 8, has_sinks=True, has_bias=True) for heads in (24, 48)),
        Mixture("Q4_K", 384, 8, 4608, 256, gating="sigmoid", is_capped=True),  # at their real size they take 7 GB
        inkling,
    ],
    "bonsai": [rotation],
    "deepseek2": [  # V2-Lite, GLM-4.7-Flash, Kimi K2 and V3
        *(LatentAttention(16), LatentAttention(20, "F16", 192, 256), LatentAttention(64), LatentAttention(128)),
        *(LatentAttention(16, "Q4_0"), LatentAttention(128, "Q8_0"), LatentAttention(128, "BF16")),
    ],
    "embeddinggemma": [Attention(256, 3, 1, "F32", norms=2)],
    "modern-bert": [Attention(64, 12, 12, "F32")],
    "granite": [Attention(64, 24, 8), Mixture("Q4_K", 40, 8, 1536, 512)],
    "glm4": [Attention(128, 48, 2)],
    "mamba": [scan],
    "nemotron_h": [Mamba2(128, 80, 8), Mamba2(256, 64, 8, size=256)],
    "nemotron_h_moe": [Attention(128, 32, 2), Mamba2(64, 64, 8), latent_mixture],
    "granitehybrid": [Attention(128, 12, 4), Mamba2(48, 64, 1), Mixture("Q4_K", 72, 10, 4096, 768, shared_size=1536)],
    "lfm2moe": [Attention(64, norms=2), short_convolution, Mixture("Q4_K", 32, 4, 2048, 1792, gating="sigmoid")],
    "rwkv6": [wkv],
}
"""Each model's graph builders, which take a number of tokens."""
