"""Recognizes decoder blocks of the Llama shape by their parts and their code, whatever the family is called."""

import inspect
from functools import cache
from importlib import import_module
from typing import Any

from snugfit.kernels.cpu.block import BlockShape

# The kernel computes what these families' blocks do. Others qualify if their code is the same.
REFERENCES = ("Llama", "Mistral", "Qwen2", "Qwen3")
ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
BLOCK_NORMS, HEAD_NORMS = ("input_layernorm", "post_attention_layernorm"), ("q_norm", "k_norm")


def block_shape(block: Any) -> BlockShape | None:
    """None unless the compiled block can take this one's place."""
    if set(block._modules) != {"self_attn", "mlp", *BLOCK_NORMS}:
        return None
    attention, mlp = block.self_attn, block.mlp
    if set(attention._modules) - {*HEAD_NORMS} != {*ATTENTION_PROJECTIONS}:
        return None
    if set(mlp._modules) != {"act_fn", *MLP_PROJECTIONS} or type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
        return None
    norms = [getattr(block, name) for name in BLOCK_NORMS]
    head_norms = [getattr(attention, name) for name in HEAD_NORMS if name in attention._modules]
    parts = [("DecoderLayer", block), ("Attention", attention), ("MLP", mlp)]
    parts += [("RMSNorm", norm) for norm in (*norms, *head_norms)]
    if not all(_is_like(role, part.__class__) for role, part in parts) or not getattr(attention, "is_causal", True):
        return None
    (queries, hidden), keys, size = attention.q_proj.weight.shape, len(attention.k_proj.weight), attention.head_dim
    shape = BlockShape(hidden, len(mlp.up_proj.weight), queries // size, keys // size, size, attention.scaling)
    return shape if shape.supported and all(norm.weight.shape == (size,) for norm in head_norms) else None


def is_plain_stack(model: Any) -> bool:
    """Whether the model only embeds, runs its blocks under a causal mask, normalizes and applies its head."""
    body: Any = model._modules.get("model")
    if body is None or set(body._modules) != {"embed_tokens", "layers", "norm", "rotary_emb"}:
        return False
    return _is_like("ForCausalLM", model.__class__) and _is_like("Model", body.__class__)


@cache
def _is_like(role: str, kind: Any) -> bool:
    if any((kind.__module__, kind.__name__) == (_home(family), family + role) for family in REFERENCES):
        return True
    references = (getattr(import_module(_home(family)), family + role) for family in REFERENCES)
    return any(_code(reference.forward) == _code(kind.forward) for reference in references)


def _home(family: str) -> str:
    return f"transformers.models.{family.lower()}.modeling_{family.lower()}"


def _code(function: Any) -> tuple[object, ...]:
    """Its bytecode without the docstring, and that of the rotary functions which it calls."""
    function = inspect.unwrap(getattr(function, "forward", function))  # kernel hooks make modules of functions
    code = getattr(function, "__code__", None)
    if code is None:
        return (function,)
    called = [function.__globals__.get(name) for name in code.co_names if name.startswith(("apply_rot", "rotate_"))]
    constants = [None if value is function.__doc__ else value for value in code.co_consts]
    return code.co_code, code.co_names, constants, [_code(each) for each in called]
