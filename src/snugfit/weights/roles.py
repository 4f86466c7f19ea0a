"""Decides what each tensor is from how the forward pass used it, never from its module's class."""

from collections.abc import Mapping, Set
from dataclasses import replace

from snugfit.spec.anatomy import Param, Role
from snugfit.spec.scheme import CHUNK_COLS, TILE_ROWS


def classify(params: list[Param], uses: Mapping[str, Set[str]], head: str | None, vocab_size: int) -> list[Param]:
    """`params` with their roles: matrices in order of use, then the rest.

    `uses` is in order of first use, and holds any of multiply, reversed, lookup and read.
    """
    experts = {p.unit: p.experts for p in params if p.experts and uses.get(p.name, set()) & {"multiply", "reversed"}}
    judged = {p.name: _judge(p, uses.get(p.name, set()), head, vocab_size, experts.get(p.unit)) for p in params}
    matrices = [judged[name] for name in uses if name in judged and judged[name].is_matrix]
    matrices.sort(key=lambda param: param.role == "head")  # a tied head is first used as the embedding
    return [*matrices, *(param for param in judged.values() if not param.is_matrix)]


def _judge(param: Param, uses: Set[str], head: str | None, vocab_size: int, experts: int | None) -> Param:
    oriented = replace(param, transposed=uses == {"reversed"})
    if len(param.shape) not in (2, 3) or "float" not in param.dtype:
        reason = "not a matrix"
    elif not uses:
        reason = "not used to predict text"
    elif "read" in uses:
        reason = "the model reads its values directly"
    elif oriented.rows < TILE_ROWS or oriented.cols < CHUNK_COLS:
        reason = "too small to gain"
    elif uses == {"lookup"} and oriented.rows < vocab_size and not param.name.endswith("tokens.weight"):
        reason = "a table of positions or types"
    elif not param.experts and oriented.rows == experts and _names_a_router(param.name):
        reason = "a router: small errors would change the experts chosen"
    else:
        role: Role = "head" if param.name == head else "embedding" if "lookup" in uses else "linear"
        return replace(oriented, role=role)
    return replace(param, reason=reason)


def _names_a_router(name: str) -> bool:
    return any(part == "gate" or "router" in part for part in name.split("."))
