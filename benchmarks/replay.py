"""Writes a model of Qwen3-30B-A3B's whole shape whose routers replay the Granite mixture's choices of experts.

Random weights would route without any locality. Here token t is a one in column t of the residual, the head answers it
with token t + 1, and each router has the trace's choices for step t in its column t. The experts add next to nothing.

Prefetching routes before attention, and must err as it does in the trace. So each token attends to itself, and
attention sets a second copy of its one in even blocks and clears it in odd ones. A router's second set of columns then
turns the trace's guesses into its choices.
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch
from routing import record
from shapes import SHAPES
from synthetic import Rows, write_stored
from torch import Tensor

from snugfit.spec.anatomy import Param

STEPS = 256
CONFIG = SHAPES["Qwen3-30B-A3B"].config(48)
HIDDEN, SIZE, GROUP = CONFIG.hidden_size, CONFIG.head_dim, CONFIG.num_attention_heads // CONFIG.num_key_value_heads


class Script:
    def __init__(self, folder: Path, method: str) -> None:
        trace = record(folder, method).sparser()
        self._chosen, self._guessed = trace.chosen[~trace.prompt], trace.guessed[~trace.prompt]
        self._names = torch.randn(SIZE, STEPS, generator=torch.Generator().manual_seed(0)).sign()  # as query and key

    def supply(self, param: Param) -> float | Tensor | Rows | None:
        if param.role in ("embedding", "head"):
            return lambda start, stop: _ones(start - (param.role == "head"), stop - start)
        layer = int(found[1]) if (found := re.search(r"layers\.(\d+)", param.name)) else 0
        values, steps = torch.zeros(param.shape[-2:]), torch.arange(STEPS)
        match param.name.split(".")[-2]:
            case "q_proj" | "k_proj":
                values[:, :STEPS] = self._names.repeat(len(values) // SIZE, 1)
            case "q_norm" | "k_norm":
                values += 2
            case "v_proj":  # the norm has made the residual's one or two ones larger
                values[steps, steps] = ((1 + layer % 2) / HIDDEN) ** 0.5
            case "o_proj":
                values[STEPS + steps, steps // SIZE * SIZE * GROUP + steps % SIZE] = -1 if layer % 2 else 1
            case "gate":
                before, after = (self._logits(ids, layer) for ids in (self._guessed, self._chosen))
                cleared, added = (after, before) if layer % 2 else (before, after)
                values[:, :STEPS], values[:, STEPS : 2 * STEPS] = cleared, added - cleared
            case _:
                return 1e-7 if param.name.endswith("down_proj") else None
        return values

    def _logits(self, ids: np.ndarray, layer: int) -> Tensor:
        """[experts, steps]. The second half of the layers has a later part of the trace."""
        lap, source = divmod(layer, ids.shape[1])
        best = torch.from_numpy(ids[lap * STEPS : (lap + 1) * STEPS, source])
        ranks = (1 - torch.arange(best.shape[1]) / 16).expand_as(best) / 16
        return torch.zeros(STEPS, CONFIG.num_experts).scatter(1, best, ranks).T


def _ones(first: int, count: int) -> Tensor:
    """The rows of tokens from `first` on."""
    rows = torch.zeros(count, HIDDEN)
    for token in range(max(first, 0), min(first + count, STEPS)):
        rows[token - first, token] = 1
    return rows


if __name__ == "__main__":
    target = Path(sys.argv[1])
    write_stored(CONFIG, target, Script(target.parent, sys.argv[2]).supply)
