"""Which matrices stay on disk when the weights do not all fit."""

from snugfit.spec.anatomy import Anatomy, Param


def choose_streamed(anatomy: Anatomy, room_bytes: int) -> frozenset[str]:
    """Names to stream so that the other matrices fit in `room_bytes`, and little is read per token.

    What a token reads least of leaves memory first: an untied embedding, then experts, then the rest.
    """
    tiers: list[list[Param]] = [[], [], []]
    for param in anatomy.matrices:
        tiers[2 if param.role == "embedding" else 1 if param.experts else 0].append(param)
    streamed = {param.name for param in anatomy.matrices}
    for tier in tiers:
        kept = _spread(tier, room_bytes)
        room_bytes -= sum(param.nbytes for param in kept)
        streamed -= {param.name for param in kept}
    return frozenset(streamed)


def _spread(params: list[Param], room_bytes: int) -> list[Param]:
    """As many as fit, spaced evenly in order of use, so that the disk reads ahead while they compute."""
    total = sum(param.nbytes for param in params)
    kept, passed = [], []
    seen = used = 0
    for param in params:
        seen += param.nbytes
        if (used + param.nbytes) * total <= room_bytes * seen:
            kept.append(param)
            used += param.nbytes
        else:
            passed.append(param)
    for param in sorted(passed, key=lambda param: -param.nbytes):
        if used + param.nbytes <= room_bytes:
            kept.append(param)
            used += param.nbytes
    return kept
