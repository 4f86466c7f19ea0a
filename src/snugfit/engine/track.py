"""One sequence on its way through a model: tokens in, logits out, and tokens taken back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.kernels.cpu.block import Stack
from snugfit.modeling.block_spec import is_plain_stack
from snugfit.modeling.kv_cache import PreallocatedLayer, keep_prefix, record_past
from snugfit.modeling.probe import forward_options
from snugfit.runners.fused_block import FusedBlock, is_hooked
from snugfit.runners.guard import Guard
from snugfit.spec.settings import MAX_DRAFT_TOKENS


class Branch(NamedTuple):
    """Another token for one place of a pass."""

    place: int  # in the whole sequence
    token: int


class Track:
    """Owns the cache until `close`.

    A few tokens of a plain fused model skip transformers' forward, whose bookkeeping takes as long as a small model's
    arithmetic. The model is examined once, so it must not change meanwhile.
    """

    def __init__(self, guard: Guard, cache: Any) -> None:
        self._guard, self._cache, self.length = guard, record_past(cache), int(cache.get_seq_length())
        self._stack: Stack | None = None
        self._examined = False
        self._settled = 0  # a sliding layer cannot take back tokens before this one

    def branch_room(self) -> int:
        """How many tokens one pass may take if some are branches. 0 where only a plain run of them will do."""
        if self.length and not self._examined:
            self._stack, self._examined = _bind(self._guard, self._cache), True
        return min(1 + MAX_DRAFT_TOKENS, self._stack.capacity - self.length) if self._stack else 0

    def feed(self, tokens: list[int], positions: int = 1, branches: Sequence[Branch] = ()) -> Tensor:
        """Returns the logits of the last `positions` of them, and then of each branch."""
        model: Any = self._guard.model
        if len(tokens) + len(branches) <= self.branch_room() and self._stack:
            body, places = model.model, [branch.place for branch in branches]
            hidden = body.embed_tokens(torch.tensor([tokens + [branch.token for branch in branches]]))
            ids = torch.tensor([[*range(self.length, self.length + len(tokens)), *places]])
            cos, sin = body.rotary_emb(hidden, position_ids=ids)
            threads = min(self._guard.decode_threads, torch.get_num_threads()) if len(tokens) == 1 else 0
            hidden = self._stack.run(hidden, cos, sin, self.length, places, threads)
            logits: Tensor = model.lm_head(body.norm(hidden[0, len(tokens) - positions :]))
        else:
            assert not branches
            self._catch_up()
            logits = self._forward(tokens, positions)
        self.length += len(tokens)
        return logits

    def follow(self, index: int, branch: Branch) -> None:
        """Ends the sequence with that branch of the last pass."""
        assert self._stack is not None
        source, self.length = self.length + index, branch.place
        self._stack.move(source, branch.place)
        self.length += 1

    def rewind(self, length: int) -> bool:
        """Keeps only the first `length` tokens. False if the cache no longer can."""
        if not self.length:
            return True  # a sliding layer that has held nothing cannot be cropped
        if not self._stack and length >= self._settled:
            self._cache.crop(length - self.length)
        elif not self._stack and not keep_prefix(self._cache, length):
            return False
        self.length = self._settled = length
        return True

    def close(self) -> None:
        self._catch_up()
        record_past(self._cache, False)

    def _catch_up(self) -> None:
        """The stack writes to the layers' rooms without telling them."""
        for layer in self._cache.layers if self._stack else ():
            layer.resize(self.length)
        self._stack, self._examined = None, self._examined and not self._stack

    def _forward(self, tokens: list[int], positions: int) -> Tensor:
        model, chunk = self._guard.model, self._guard.plan.footprint.chunk
        for start in range(0, len(tokens), chunk):
            if start:
                self._cache.crop(0)  # sliding layers forget what is past their window
                self._settled = self.length + start
            ids = torch.tensor([tokens[start : start + chunk]], device=model.device)
            logits: Tensor = model(input_ids=ids, **forward_options(model, self._cache, positions)).logits
        return logits[0, -positions:]


def _bind(guard: Guard, cache: Any) -> Stack | None:
    model: Any = guard.model
    if not (guard.plan.fused and is_plain_stack(model) and getattr(model.config, "is_causal", True)):
        return None
    if any(is_hooked(part, guard) or not guard.wraps_alone(part) for part in (model, model.model)):
        return None
    fused = [getattr(vars(block).get("forward"), "__self__", None) for block in model.model.layers]
    blocks = [block for each in fused if isinstance(each, FusedBlock) and (block := each.whole())]
    rooms = [room for layer in cache.layers if isinstance(layer, PreallocatedLayer) and (room := layer.own_rooms())]
    if not len(blocks) == len(rooms) == len(fused) == model.config.num_hidden_layers or len(rooms[0][0]) != 1:
        return None
    assert isinstance(fused[0], FusedBlock)
    return Stack(blocks, rooms, fused[0].space) if len({block.shape for block in blocks}) == 1 else None
