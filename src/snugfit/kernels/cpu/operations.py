"""The operations of a native program, with the fields that csrc/program.h gives them and explains."""

import struct
from typing import Any, NamedTuple

from snugfit.spec import blocks

NONE, LOGITS = -1, -2  # as columns
NO_VECTOR = (0, 0)
_FUNCTIONS = ("identity", "swish", "sigmoid", "gelu", "relu", "squared_relu")

Vector = tuple[int, int]  # an address and a dtype


class Runs(NamedTuple):
    at: int
    width: int
    number: int = 1
    pitch: int = 0


class Keys(NamedTuple):
    layer: int
    kv_heads: int
    head_size: int
    ring: int


class Load(NamedTuple):
    to: int
    width: int


class Store(NamedTuple):
    source: int
    width: int


class Embed(NamedTuple):
    table: bytes
    to: int


class Normalize(NamedTuple):
    source: Runs
    to: int
    weight: Vector
    bias: Vector
    epsilon: float
    offset: float
    centred: bool = False


class Scale(NamedTuple):
    source: Runs
    to: int
    factor: float = 1.0
    limit: float = 0.0
    cap: float = 0.0
    growth: float = 0.0
    period: int = 0


class Round(NamedTuple):
    at: int
    width: int


class Add(NamedTuple):
    source: int
    to: int
    width: int
    gate: int = NONE
    factor: float = 1.0


class Activate(NamedTuple):
    gate: Runs
    up: int
    to: int
    activation: blocks.Activation


class Rotate(NamedTuple):
    heads: Runs
    table: int
    pairs: int
    interleaved: bool
    step: int
    shift: int


class Append(NamedTuple):
    cache: Keys
    key: int
    value: int


class Route(NamedTuple):
    source: int
    experts: int
    to: int
    top_k: int
    sigmoid: bool
    correction: Vector
    groups: tuple[int, int]
    normalized: bool
    epsilon: float
    factor: float


class Combine(NamedTuple):
    source: int
    choice: int
    top_k: int
    experts: int
    to: int
    width: int


class Projection(NamedTuple):
    weight: bytes
    bias: Vector
    source: int
    to: int
    adds: bool = False
    scale: float = 1.0


class Project(NamedTuple):
    number: int
    projections: tuple[Projection, ...]


class Attend(NamedTuple):
    cache: Keys
    query: int
    heads: int
    to: int
    window: int
    cap: float
    sinks: Vector


class Experts(NamedTuple):
    source: int
    choice: int
    top_k: int
    experts: int
    to: int
    spare: int
    weights: tuple[int, int]  # addresses of two lists of descriptions
    biases: tuple[Vector, Vector]
    activation: blocks.Activation
    cache: tuple[int, int]  # its address or 0, and the layer


class Prefetch(NamedTuple):
    choice: int
    top_k: int
    experts: int
    weights: tuple[int, int]
    cache: tuple[int, int]
    deferred: bool


class Convolve(NamedTuple):
    layer: int
    at: int
    width: int
    taps: int
    weight: Vector
    bias: Vector
    activation: blocks.Activation


class DeltaRule(NamedTuple):
    layer: int
    offset: int
    inputs: tuple[int, ...]  # query, key, value, strength, step
    to: int
    sizes: tuple[int, int, int, int]  # key heads, heads, key size, value size
    log_decay: Vector
    step_bias: Vector


class Select(NamedTuple):
    width: int


_KINDS = (
    *(Load, Store, Embed, Normalize, Scale, Round, Add, Activate, Rotate, Append, Route, Combine),
    *(Project, Attend, Experts, Prefetch, Convolve, DeltaRule, Select),
)


def encode(operation: Any, selected: bool = False) -> bytes:
    fields = _pack(operation)
    return struct.pack("3q", _KINDS.index(type(operation)), 24 + len(fields), selected) + fields


def _pack(value: Any, kind: object = None) -> bytes:
    """A number is packed as its field is annotated, since a config may give 1 for 1.0."""
    if isinstance(value, blocks.Activation):
        numbers = value.linear, value.cubic, value.limit, value.up_offset
        return struct.pack("q4dq", _FUNCTIONS.index(value.function), *numbers, 1 + value.interleaved)
    if isinstance(value, tuple):
        kinds = getattr(type(value), "__annotations__", {}).values() or [None] * len(value)
        return b"".join(map(_pack, value, kinds))
    return value if isinstance(value, bytes) else struct.pack("d" if kind is float else "q", value)
