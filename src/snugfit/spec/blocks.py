"""Block specs: a decoder described as data, in parts that combine. Paths name modules within the block."""

from dataclasses import dataclass
from typing import Literal

from snugfit.spec.sizes import round_up

LANES, MAX_HEAD_SIZE, MAX_TAPS, MAX_GROUPS, KEY_TILE = 8, 512, 8, 64, 64  # as in kernels/cpu/csrc/kernel.h
STACKS = ("gate_up_proj", "down_proj")  # of a module of experts

# halves: column i pairs with i + width / 2. short: the same, from tables that hold each angle once.
# interleaved: neighbours pair, and the tables are as for halves. repeated: the tables are interleaved too.
Rotary = Literal["halves", "short", "interleaved", "repeated"]


@dataclass(frozen=True)
class Linear:
    path: str
    rows: int
    cols: int


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it is `centred`. It multiplies by `offset` plus the module's weight."""

    path: str
    size: int
    epsilon: float
    offset: float = 0.0
    centred: bool = False


@dataclass(frozen=True)
class Activation:
    """f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). swish is x * sigmoid(linear * x + cubic * x^3)."""

    function: Literal["identity", "swish", "sigmoid", "gelu", "relu", "squared_relu"]
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0  # 0 for none
    up_offset: float = 0.0
    interleaved: bool = False  # gates and ups alternate


@dataclass(frozen=True)
class Attention:
    path: str
    inputs: tuple[Linear, ...]  # query, key and value, apart or in one
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    scaling: float
    rotary: Rotary | None = "halves"
    norms: tuple[Norm, ...] = ()  # of the query and the key, by head or whole
    late_norms: bool = False  # they come after the rotation
    clip: float = 0.0  # of query, key and value
    cap: float = 0.0  # of the scores
    sinks: bool = False
    gated: bool = False  # each head's query is followed by a gate for its output
    growth: tuple[float, int] = (0.0, 0)  # queries grow by 1 + first * log(1 + position // second)

    @property
    def floats(self) -> int:
        return sum(each.rows for each in self.inputs) + (1 + self.gated) * self.output.cols


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet (arXiv 2412.06464)."""

    path: str
    inputs: tuple[Linear, ...]  # query, key and value; gate; strength; step. Or two, with those grouped by key head.
    output: Linear
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    activation: Activation  # after the convolution
    norm: Norm

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def floats(self) -> int:
        return sum(each.rows for each in self.inputs) * (2 if len(self.inputs) == 2 else 1) + self.output.cols

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class ShortConvolution:
    """C * convolve(B * x), as in LFM2."""

    path: str
    inputs: tuple[Linear, ...]  # B, C and x in one
    output: Linear
    taps: int

    @property
    def channels(self) -> int:
        return self.output.cols

    @property
    def floats(self) -> int:
        return 4 * self.channels

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels


@dataclass(frozen=True)
class MLP:
    inputs: tuple[Linear, ...]  # gate and up, apart or in one; or up alone
    output: Linear
    activation: Activation

    @property
    def floats(self) -> int:
        return sum(each.rows for each in self.inputs)


@dataclass(frozen=True)
class Experts:
    """A module with the two STACKS, and perhaps a bias for each."""

    path: str
    count: int
    hidden: int
    inner: int
    activation: Activation
    transposed: bool = False

    def floats(self, top_k: int) -> int:
        return top_k * (self.hidden + 2) + 2 * self.inner


@dataclass(frozen=True)
class Router:
    linear: Linear
    top_k: int
    normalized: bool = True  # the chosen experts' weights sum to 1
    sigmoid: bool = False  # or else softmax
    correction: str = ""  # the path of a vector that is added to the scores, only to choose by
    groups: tuple[int, int] = (1, 1)  # of experts, and how many of those a token may choose from
    epsilon: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Mixture:
    router: Router
    experts: Experts
    shared: MLP | None = None  # an expert that every token uses
    shared_gate: Linear | None = None

    @property
    def floats(self) -> int:
        shared = self.shared.floats + self.experts.hidden + 1 if self.shared else 0
        return 2 * self.experts.count + self.experts.floats(self.router.top_k) + shared


@dataclass(frozen=True)
class Opaque:
    """A feed-forward module with no native form. Python calls it, between the native steps."""

    path: str
    floats = 0


Mixer = Attention | DeltaNet | ShortConvolution
FeedForward = MLP | Mixture | Opaque


@dataclass(frozen=True)
class BlockSpec:
    """x += scale * after(mixer(before(x))), and then the same with the feed-forward part."""

    hidden: int
    mixer: Mixer
    feed_forward: FeedForward
    mixer_norms: tuple[Norm | None, Norm | None]  # before and after
    feed_forward_norms: tuple[Norm | None, Norm | None]
    parallel: bool = False  # both parts read the mixer's input
    scale: float = 1.0

    @property
    def floats(self) -> int:
        """In one token's row of the workspace: the residual, a part's input, its result, and the part's own."""
        return 3 * self.hidden + max(self.mixer.floats, self.feed_forward.floats)

    @property
    def fusable(self) -> bool:
        """Whether it can run inside transformers' forward, with that one's cache and masks."""
        return isinstance(self.mixer, Attention) and not self.mixer.growth[1]


@dataclass(frozen=True)
class ModelSpec:
    """Embedding, blocks, norm and head. Paths name modules within the model."""

    blocks: tuple[BlockSpec, ...]
    windows: tuple[int, ...]  # of each block's attention, or 0
    rotary_kinds: tuple[str | None, ...]  # for each block, what the rotary module takes after the positions
    norm: Norm
    head: Linear
    embedding_factor: float = 1.0
    logit_factor: float = 1.0
    logit_cap: float = 0.0

    @property
    def has_device_form(self) -> bool:
        return any(isinstance(block.mixer, Attention) for block in self.blocks)


def workspace_stride(floats: int) -> int:
    """An odd count of cache lines, so that tokens fall in different cache sets."""
    return round_up(floats, 32) + 16


def ring_tokens(window: int, step_tokens: int, context: int) -> int:
    """Room for a sliding layer's keys: its window, and what one step may add before the oldest are used.

    0 if the layer does not slide within the context.
    """
    return round_up(min(window + step_tokens, context), KEY_TILE) if 0 < window < context else 0
