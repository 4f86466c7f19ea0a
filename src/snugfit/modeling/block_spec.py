"""Reads the specs of a model's blocks from its modules, with the tables of known_parts.py. No weights are needed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from transformers import DynamicCache

from snugfit.modeling import known_parts as known
from snugfit.modeling.code_identity import recognize
from snugfit.spec.blocks import (
    LANES,
    MAX_GROUPS,
    MAX_HEAD_SIZE,
    MAX_TAPS,
    MLP,
    Activation,
    Attention,
    BlockSpec,
    DeltaNet,
    Experts,
    FeedForward,
    Linear,
    Mixer,
    Mixture,
    ModelSpec,
    Norm,
    Opaque,
    Router,
    ShortConvolution,
)

T = TypeVar("T")

BODY, EMBEDDING, ROTARY, LAYERS = "model", "model.embed_tokens", "model.rotary_emb", "model.layers"
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv"}


class _NoNativeForm(Exception):
    """Its text completes "The model gets transformers' forward, since ..."."""


def model_spec(model: Any) -> ModelSpec | str:
    """Or why the native runner cannot run the model."""
    return _attempt(_model, _Part(model, ""))


def block_spec(block: nn.Module) -> BlockSpec | None:
    spec = _attempt(_block, _Part(block, ""))
    return None if isinstance(spec, str) else spec


def expert_specs(model: nn.Module) -> list[Experts]:
    """Of every module of experts that has a native form, whatever block it is in."""
    stacks = (_Part(module, path) for path, module in model.named_modules() if "gate_up_proj" in module._parameters)
    return [spec for part in stacks if not isinstance(spec := _attempt(_experts, part), str)]


class _Part:
    """A module and its path."""

    def __init__(self, module: Any, path: str) -> None:
        self.module, self.path = module, path

    def __getitem__(self, name: str) -> "_Part":
        return _Part(self.module.get_submodule(name), self.join(name))

    def join(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def is_in(self, table: Mapping[str, known.Entry]) -> bool:
        return recognize(self.module, table) is not None

    def fields(self, table: Mapping[str, known.Entry]) -> known.Fields:
        entry = recognize(self.module, table)
        self.require(entry is not None, "has no native form")
        return dict(entry(self.module) if callable(entry) else entry or {})

    def require(self, condition: object, otherwise: str = "has sizes that the kernel does not take") -> None:
        if not condition:
            raise _NoNativeForm(f"{type(self.module).__name__} {otherwise}")

    def linear(self, name: str) -> Linear:
        part = self[name]
        part.require(type(part.module) is nn.Linear, "has no native form")
        return Linear(part.path, *part.module.weight.shape)

    def activation(self, given: str | Activation) -> Activation:
        if isinstance(given, Activation):
            return given
        function = getattr(self.module, given)
        name = type(function).__name__ if isinstance(function, nn.Module) else function.__name__
        self.require(name in known.ACTIVATIONS, "has an activation with no native form")
        return known.ACTIVATIONS[name]


def _attempt(read: Callable[[_Part], T], part: _Part) -> T | str:
    try:
        return read(part)
    except _NoNativeForm as reason:
        return str(reason)
    except AttributeError as error:  # a part that is known by its name has changed
        return f"{type(part.module).__name__} is not built as expected ({error})"


def _norm(part: _Part, table: Mapping[str, known.Entry] = known.NORMS) -> Norm:
    module = part.module
    if type(module) is nn.LayerNorm:
        fields: known.Fields = {"centred": True, "epsilon": module.eps, "offset": float(module.weight is None)}
    else:
        fields = {"epsilon": getattr(module, "variance_epsilon", None)} | part.fields(table)
    shape = module.normalized_shape if getattr(module, "weight", None) is None else module.weight.shape
    part.require(len(shape) == 1 and shape[0] % LANES == 0)
    return Norm(part.path, shape[0], **fields)


def _attention(part: _Part) -> Attention:
    module, fields = part.module, part.fields(known.ATTENTIONS)
    inputs = tuple(map(part.linear, fields.pop("inputs", ("q_proj", "k_proj", "v_proj"))))
    output, size = part.linear(fields.pop("output", "o_proj")), module.head_dim
    norms = tuple(_norm(part[name]) for name in fields.pop("norms", ()))
    heads = output.cols // size
    kv_heads = (sum(each.rows for each in inputs) // size - heads * (1 + fields.get("gated", False))) // 2
    part.require(getattr(module, "is_causal", True), "is not causal")
    part.require(size % LANES == 0 and size <= MAX_HEAD_SIZE and kv_heads > 0 and heads % kv_heads == 0)
    part.require(all(norm.size in (size, count * size) for norm, count in zip(norms, (heads, kv_heads), strict=False)))
    return Attention(part.path, inputs, output, heads, kv_heads, size, module.scaling, norms=norms, **fields)


def _taps(part: _Part) -> int:
    (taps,), convolution = part.module.kernel_size, part.module
    part.require(2 <= taps <= MAX_TAPS and convolution.groups == convolution.out_channels)
    return int(taps)


def _delta_net(part: _Part) -> DeltaNet:
    m, inputs = part.module, tuple(map(part.linear, part.fields(known.DELTA_NETS)["inputs"]))
    sizes = m.num_k_heads, m.num_v_heads, m.head_k_dim, m.head_v_dim
    part.require(m.head_k_dim % LANES == 0 and m.num_v_heads % m.num_k_heads == 0)
    part.require({m.activation, m.norm.activation} <= {"silu", "swish"}, "has an activation with no native form")
    norm = _norm(part["norm"], known.GATED_NORMS)
    return DeltaNet(part.path, inputs, part.linear("out_proj"), *sizes, _taps(part["conv1d"]), known.SILU, norm)


def _mixer(part: _Part) -> Mixer:
    if part.is_in(known.ATTENTIONS):
        return _attention(part)
    if part.is_in(known.CONVOLUTIONS):
        return ShortConvolution(part.path, (part.linear("in_proj"),), part.linear("out_proj"), _taps(part["conv"]))
    return _delta_net(part)


def _mlp(part: _Part) -> MLP:
    fields = {"inputs": ("gate_proj", "up_proj"), "output": "down_proj", "activation": "act_fn"}
    usual: known.Fields = fields | part.fields(known.MLPS)
    inputs = tuple(map(part.linear, usual["inputs"]))
    return MLP(inputs, part.linear(usual["output"]), part.activation(usual["activation"]))


def _experts(part: _Part) -> Experts:
    fields, stack = part.fields(known.EXPERTS), part.module.down_proj
    activation = part.activation(fields.pop("activation", "act_fn"))
    count, hidden, inner = (stack.shape[index] for index in ((0, 2, 1) if fields.get("transposed") else (0, 1, 2)))
    part.require(len(part.module.gate_up_proj) == count)
    return Experts(part.path, count, hidden, inner, activation, **fields)


def _mixture(part: _Part) -> Mixture:
    fields, experts = part.fields(known.MIXTURES), _experts(part["experts"])
    gate = part[fields.get("router", "gate")]
    routing = gate.fields(known.ROUTERS)
    routing["correction"] = part.join(fields["correction"]) if "correction" in fields else ""
    router = Router(Linear(gate.path, *gate.module.weight.shape), gate.module.top_k, **routing)
    groups, kept = router.groups
    gate.require(router.linear.rows == experts.count and router.top_k <= experts.count // groups * kept)
    gate.require(kept == groups or (kept < groups <= min(MAX_GROUPS, experts.count // 2)))
    shared = _mlp(part[fields["shared"]]) if "shared" in fields else None
    part.require(shared is None or shared.output.cols)
    return Mixture(router, experts, shared, part.linear(fields["shared_gate"]) if "shared_gate" in fields else None)


def _feed_forward(part: _Part) -> FeedForward:
    spec = _attempt(_mlp, part) if part.is_in(known.MLPS) else _attempt(_mixture, part)
    return Opaque(part.path) if isinstance(spec, str) else spec


def _block(part: _Part) -> BlockSpec:
    fields = part.fields(known.BLOCKS)
    mixer = _mixer(part[fields.pop("mixer", "self_attn")])
    feed_forward = _feed_forward(part[path := fields.pop("feed_forward", "mlp")])
    if shared := fields.pop("shared", None):
        feed_forward = replace(_mixture(part[path]), shared=_mlp(part[shared]))
    for key, usual in (("mixer_norms", "input_layernorm"), ("feed_forward_norms", "post_attention_layernorm")):
        fields[key] = tuple(name and _norm(part[name]) for name in fields.get(key, (usual, None)))
    return BlockSpec(mixer.output.rows, mixer, feed_forward, **fields)


def _model(part: _Part) -> ModelSpec:
    fields, config = part.fields(known.HEADS), part.module.config
    body = part[BODY].fields(known.BODIES)
    blocks = tuple(_block(_Part(block, "")) for block in part[LAYERS].module)
    kinds = getattr(config, "layer_types", None) or ()
    windows = tuple(getattr(layer, "sliding_window", 0) for layer in DynamicCache(config=config).layers)
    window = (config.sliding_window or 0) if body.get("one_window") else 0
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    masked = _LAYER_TYPES.issuperset(kinds) and not getattr(config, "attention_chunk_size", None)
    part.require(
        causal and masked and (body.get("slides") or set(windows) == {window}), "has masks with no native form"
    )
    part.require(len(blocks) == len(windows) == config.num_hidden_layers, "does not cache each block once")
    embedding = part[EMBEDDING]
    embedding.require(
        type(embedding.module) is nn.Embedding or embedding.is_in(known.SCALED_EMBEDDINGS), "has no native form"
    )
    rotary_kinds = tuple(kinds) if body.get("rotary_kinds") else (None,) * len(blocks)
    norm, factor = _norm(part[BODY][body.get("norm", "norm")]), body.get("embedding_factor", 1.0)
    return ModelSpec(blocks, windows, rotary_kinds, norm, part.linear("lm_head"), factor, **fields)
